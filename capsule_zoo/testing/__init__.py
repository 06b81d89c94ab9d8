"""For authors of components: conformance checks, and a package to start from."""

from capsule_zoo.testing.conformance import CheckResult, ConformanceError, check_component
from capsule_zoo.testing.scaffold import new_plugin

__all__ = ["CheckResult", "ConformanceError", "check_component", "new_plugin"]
