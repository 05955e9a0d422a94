"""The conformance kit, which holds any kernel to its op's NumPy reference."""

from .kit import Report, check

__all__ = ["Report", "check"]
