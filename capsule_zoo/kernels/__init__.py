"""The sweep: one pass of routing without the votes, and the backends that compute it."""

from capsule_zoo.kernels.backends import choose_backend, require_backend
from capsule_zoo.kernels.sweep import Sweep

__all__ = ["Sweep", "choose_backend", "require_backend"]
