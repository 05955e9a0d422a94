"""The op `cosine_similarity` and its gradient, in NumPy."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import opdeck


def check(a: opdeck.Spec, b: opdeck.Spec, eps: float) -> dict[str, Any]:
    """Refuse bad shapes, and normalise the options. opdeck puts the op's name in the error."""
    if a.ndim != 2 or a.shape != b.shape:
        raise ValueError(f"a and b have shapes {a.shape} and {b.shape}, but must be like matrices")
    return {"eps": float(eps)}


def samples(rng: np.random.Generator) -> Iterator[dict[str, Any]]:
    """Yield inputs for the conformance kit, with sizes that differ and fit no vector."""
    for shape in [(3, 37), (11, 301), (2, 0)]:
        yield {"a": rng.standard_normal(shape), "b": rng.standard_normal(shape)}
    yield {"a": np.zeros((2, 5)), "b": rng.standard_normal((2, 5)), "eps": 0.5}


def workload(rng: np.random.Generator) -> dict[str, Any]:
    """Return pairs of embeddings, for `opdeck bench`."""
    return {"a": rng.standard_normal((4096, 384)), "b": rng.standard_normal((4096, 384))}


def length(rows: Any, eps: float) -> Any:
    """Return each row's length, as a column."""
    return np.sqrt(np.sum(rows * rows, axis=1, keepdims=True) + eps)


@opdeck.op(
    outputs=lambda a: opdeck.Spec(a.shape[:1], a.dtype),
    check=check,
    samples=samples,
    workload=workload,
    per_sample=("a", "b"),
    error_scale="absolute",
    api=4,
)
def cosine_similarity(a: Any, b: Any, *, eps: float = 1e-8) -> Any:
    """Return the cosine between each pair of rows. `eps` is added to their squared lengths."""
    return np.sum(a / length(a, eps) * b / length(b, eps), axis=1)


def gradient_terms(dy: Any, a: Any, b: Any, eps: float) -> tuple[Any, Any]:
    """Return the two terms whose difference is the gradient of `a`."""
    unit_a, unit_b = a / length(a, eps), b / length(b, eps)
    factor = dy[:, None] / length(a, eps)
    return factor * unit_b, factor * unit_a * np.sum(unit_a * unit_b, axis=1, keepdims=True)


def sizes_of_terms(dy: Any, a: Any, b: Any, eps: float) -> tuple[Any, Any]:
    """Those terms can cancel, so a kernel's errors are judged by their sizes."""
    dy, a, b = abs(dy), abs(a), abs(b)
    return np.add(*gradient_terms(dy, a, b, eps)), np.add(*gradient_terms(dy, b, a, eps))


@cosine_similarity.backward(wrt=("a", "b"), error_scale=sizes_of_terms)
def cosine_similarity_backward(dy: Any, a: Any, b: Any, *, eps: float) -> tuple[Any, Any]:
    """Return the gradients of `a` and `b`."""
    return np.subtract(*gradient_terms(dy, a, b, eps)), np.subtract(*gradient_terms(dy, b, a, eps))
