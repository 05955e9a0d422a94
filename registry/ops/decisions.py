"""Negative sampling and the hierarchical softmax in one form, which both devices' kernels take."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array, array_module, device_of
from ..core.backend import Backend
from .common.index_checks import other_than
from .divisors import divisor_of


class Decisions(NamedTuple):
    """Item `i` is scored against the table's `rows[firsts[i]:firsts[i] + counts[i]]`.

    Attributes:
        rows: As the caller gave them, so a kernel must bound them.
        signs: Beside `rows`, as int8; None if each item's first is +1, and its others -1.
        firsts: int64. With `counts`, it stays within `rows` whatever the caller's arrays hold.
        counts: int64.
        divisor: What the summed loss is divided by: a number, or a scalar on the device.
    """

    rows: Array
    signs: Array
    firsts: Array
    counts: Array
    divisor: Any


def _among_samples(samples: Array, ignore_index: int | None, reduction: str) -> Decisions:
    batch, each = samples.shape
    kept = other_than(samples[:, 0], ignore_index).astype(np.int64)
    firsts = array_module(device_of(samples)).arange(0, batch * each, each, np.int64)
    divisor = divisor_of(samples[:, 0], None, ignore_index, reduction)
    return Decisions(samples, None, firsts, kept * each, divisor)


def _along_paths(labels: Array, tree: tuple[Array, ...], reduction: str) -> Decisions:
    paths, codes, begins = tree
    classes = len(begins) - 1
    starts = labels.astype(np.int64).clip(0, classes)
    firsts, lasts = (
        begins[at].astype(np.int64).clip(0, len(paths))
        for at in (starts, (starts + 1).clip(0, classes))
    )
    signs, counts = codes.astype(np.int8, copy=False), (lasts - firsts).clip(0, len(paths))
    return Decisions(paths, signs, firsts, counts, len(labels) if reduction == "mean" else 1)


def bind_decisions(
    backend: Backend,
    loss: Callable[[Array, Array, Decisions, Array], None],
    gradients: Callable[[Array, Array, Array, Decisions, Any], None],
) -> None:
    """Give a back end both ops, from its two kernels for decisions.

    Args:
        backend: Where to register them.
        loss: Called as `loss(x, weight, decisions, out)`.
        gradients: Called as `gradients(dy, x, weight, decisions, out)`.
    """

    @backend.kernel("negative_sampling")
    def sampling(x: Array, samples: Array, weight: Array, *, out: Array, **options: Any) -> None:
        loss(x, weight, _among_samples(samples, **options), out)

    @backend.kernel("negative_sampling_backward")
    def sampling_backward(
        dy: Array, x: Array, samples: Array, weight: Array, *, out: Any, wrt: Any, **options: Any
    ) -> None:
        gradients(dy, x, weight, _among_samples(samples, **options), out)

    @backend.kernel("hierarchical_softmax")
    def hierarchy(
        x: Array, labels: Array, weight: Array, *tree: Array, out: Array, reduction: str
    ) -> None:
        loss(x, weight, _along_paths(labels, tree, reduction), out)

    @backend.kernel("hierarchical_softmax_backward")
    def hierarchy_backward(
        dy: Array, x: Array, labels: Array, weight: Array, *tree: Array, out: Any, **options: Any
    ) -> None:
        gradients(dy, x, weight, _along_paths(labels, tree, options["reduction"]), out)
