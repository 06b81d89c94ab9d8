"""The sweep: one pass of routing without the votes, and the backends that compute it."""

from capsule_zoo.kernels.backends import choose_backend as choose_backend
from capsule_zoo.kernels.backends import require_backend as require_backend
from capsule_zoo.kernels.sweep import Sweep as Sweep
