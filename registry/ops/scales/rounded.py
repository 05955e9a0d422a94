"""Arithmetic that keeps track of its own rounding errors, for an error scale that has no formula.

Errors add as independent ones do, in squares. Over a long recurrence, a sum of their sizes would
grow without bound, and excuse any fault.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.arrays import Array
from .common import logistic


@dataclass(frozen=True)
class Rounded:
    """An array, and the square of each element's error scale."""

    value: Array
    variance: Array

    @staticmethod
    def exact(value: Array) -> "Rounded":
        """Return an input."""
        return Rounded(value, np.zeros_like(value))

    @staticmethod
    def joined(parts: list["Rounded"]) -> "Rounded":
        """Put matrices side by side."""
        return Rounded(np.hstack([p.value for p in parts]), np.hstack([p.variance for p in parts]))

    @property
    def scale(self) -> Array:
        """The error scale."""
        return np.sqrt(self.variance)

    def __getitem__(self, key: Any) -> "Rounded":
        return Rounded(self.value[key], self.variance[key])

    def __add__(self, other: "Rounded") -> "Rounded":
        value = self.value + other.value
        return Rounded(value, self.variance + other.variance + value**2)

    def __mul__(self, other: "Rounded") -> "Rounded":
        value = self.value * other.value
        carried = self.variance * other.value**2 + self.value**2 * other.variance
        return Rounded(value, carried + value**2)

    def __matmul__(self, other: "Rounded") -> "Rounded":
        a, b = self.value, other.value
        carried = self.variance @ b**2 + a**2 @ other.variance
        return Rounded(a @ b, carried + (np.abs(a) @ np.abs(b)) ** 2)

    def transpose(self) -> "Rounded":
        """Return a matrix's transpose."""
        return Rounded(self.value.T, self.variance.T)

    def complement(self) -> "Rounded":
        """Return 1 less this."""
        return Rounded(1 - self.value, self.variance + (1 - self.value) ** 2)

    def sigmoid(self) -> "Rounded":
        """Return its sigmoid."""
        value = logistic(self.value)
        return Rounded(value, self.variance * (value * (1 - value)) ** 2 + value**2)

    def tanh(self) -> "Rounded":
        """Return its tanh."""
        value = np.tanh(self.value)
        return Rounded(value, self.variance * (1 - value**2) ** 2 + value**2)

    def where(self, condition: Array, other: "Rounded") -> "Rounded":
        """Return this where `condition` holds, and `other` elsewhere."""
        return Rounded(
            np.where(condition, self.value, other.value),
            np.where(condition, self.variance, other.variance),
        )
