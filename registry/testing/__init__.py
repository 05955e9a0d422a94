"""The conformance kit, which holds any kernel to its op's NumPy reference."""

from .kit import Report, check
from .suite import conformance_tests

__all__ = ["Report", "check", "conformance_tests"]
