"""Negative sampling and the hierarchical softmax.

Both are sums of logistic losses. A term has an item, a row of `weight`, and the sign that their
product should have.
"""

from typing import Any

import numpy as np

from ...core.arrays import Array, Spec
from ...core.definition import Arguments
from ...core.op import op
from ..common.checks import check_shape, counted
from ..common.index_checks import Fault, ignored_index, other_than, outside, refuse
from ..common.reductions import check_reduction, reduced_spec
from ..samples import sampled_loss as examples
from ..scales import sampled_loss as scales
from .terms import along_paths, among_samples

# Checks and shapes


def _check_table(x: Spec, weight: Spec, reduction: Any) -> Arguments:
    check_shape("x", x, "B", "D")
    check_shape("weight", weight, "V", x.shape[1])
    return {"reduction": check_reduction(reduction)}


def _check_sampling(
    x: Spec, samples: Spec, weight: Spec, ignore_index: Any, reduction: Any
) -> Arguments:
    options = _check_table(x, weight, reduction)
    check_shape("samples", samples, x.shape[0], "1 + k")
    if samples.shape[1] == 0:
        raise ValueError(f"samples has shape {samples.shape}, but needs a column of true ids")
    return options | {"ignore_index": ignored_index(ignore_index)}


def _check_samples(samples: Array, weight: Array, ignore_index: int | None) -> None:
    wrong = outside(samples, len(weight)) & other_than(samples[:, :1], ignore_index)
    refuse(Fault("samples", samples, wrong, f"weight has {counted(len(weight), 'row')}"))


def _check_hierarchy(
    x: Spec, labels: Spec, weight: Spec, paths: Spec, codes: Spec, begins: Spec, reduction: Any
) -> Arguments:
    options = _check_table(x, weight, reduction)
    check_shape("labels", labels, x.shape[0])
    check_shape("paths", paths, "P")
    check_shape("codes", codes, paths.size)
    if begins.ndim != 1 or begins.size == 0:
        raise ValueError(f"begins has shape {begins.shape}, but must be (classes + 1,)")
    return options


def _check_tree(labels: Array, weight: Array, paths: Array, codes: Array, begins: Array) -> None:
    classes = len(begins) - 1
    rows, nodes = counted(len(weight), "row"), counted(len(paths), "node")
    falling = np.zeros_like(begins, bool)
    falling[1:] = begins[1:] < begins[:-1]
    refuse(
        Fault("labels", labels, outside(labels, classes), f"must be a class below {classes}"),
        Fault("paths", paths, outside(paths, len(weight)), f"weight has {rows}"),
        Fault("codes", codes, abs(codes) != 1, "must be +1 or -1", ValueError),
        Fault("begins", begins, outside(begins, len(paths) + 1), f"paths has {nodes}"),
        Fault("begins", begins, falling, "must not be less than the one before", ValueError),
    )


def _loss_spec(x: Spec, reduction: str) -> Spec:
    return reduced_spec(x.shape[:1], x.dtype, reduction)


# The ops


@op(
    check=_check_sampling,
    check_values=_check_samples,
    outputs=_loss_spec,
    roles={"samples": "index"},
    error_scale=scales.negative_sampling,
    samples=examples.negative_sampling,
    workload=examples.sampled_words,
)
def negative_sampling(
    x: Array,
    samples: Array,
    weight: Array,
    *,
    ignore_index: int | None = -1,
    reduction: str = "sum",
) -> Array:
    """Tell true ids from sampled ones: `softplus(-x.w_true) + sum(softplus(x.w_other))` a row.

    Args:
        x: `(B, D)`.
        samples: `(B, 1 + k)`: rows of `weight`, the true one first. The caller draws the others.
        weight: `(V, D)`.
        ignore_index: A true id whose rows are not read, and have a loss and a gradient of 0.
        reduction: "none", "sum", or "mean" over the rows not ignored.

    Returns:
        A scalar array, or for "none" `(B,)`.

    Example:
        >>> negative_sampling([[1.0]], [[0, 1]], [[0.0], [50.0]])
        array(50.69314718)
    """
    return among_samples(samples, ignore_index).loss(x, weight, reduction)


@negative_sampling.backward(wrt=("x", "weight"), error_scale=scales.negative_sampling_backward)
def negative_sampling_backward(
    dy: Array,
    x: Array,
    samples: Array,
    weight: Array,
    *,
    ignore_index: int | None,
    reduction: str,
    wrt: tuple[str, ...],
) -> tuple[Array, Array]:
    """Add each product's slope, times one of its factors, to the gradient of the other."""
    return among_samples(samples, ignore_index).gradients(dy, x, weight, reduction)


@op(
    check=_check_hierarchy,
    check_values=_check_tree,
    outputs=_loss_spec,
    roles={"labels": "index", "paths": "index", "codes": "any", "begins": "index"},
    error_scale=scales.hierarchical_softmax,
    samples=examples.hierarchical_softmax,
    workload=examples.coded_words,
)
def hierarchical_softmax(
    x: Array,
    labels: Array,
    weight: Array,
    paths: Array,
    codes: Array,
    begins: Array,
    *,
    reduction: str = "sum",
) -> Array:
    """Score labels by the turns that lead to them in a tree: `sum(softplus(-code * x.w_node))`.

    `opdeck.huffman_tree(counts)` makes `(paths, codes, begins)` from the classes' frequencies, with
    `len(counts) - 1` inner nodes. On a GPU the backward pass waits once for the paths' total
    length, even under `registry.unchecked`, so it cannot be captured in a CUDA graph.

    Args:
        x: `(B, D)`.
        labels: `(B,)`.
        weight: `(V, D)`: a row for each inner node.
        paths: `(P,)`: label `t` passes the nodes `paths[begins[t]:begins[t + 1]]`.
        codes: `(P,)`: the turn taken at each, +1 or -1, in any dtype.
        begins: `(classes + 1,)`, never falling.
        reduction: "none", "sum" or "mean".

    Returns:
        A scalar array, or for "none" `(B,)`.

    Example:
        >>> tree = [0, 0, 1, 0, 1], [1, -1, 1, -1, -1], [0, 1, 3, 5]
        >>> hierarchical_softmax([[0.0]] * 2, [0, 2], [[1.0], [1.0]], *tree, reduction="none")
        array([0.69314718, 1.38629436])
    """
    return along_paths(labels, paths, codes, begins).loss(x, weight, reduction)


@hierarchical_softmax.backward(
    wrt=("x", "weight"), error_scale=scales.hierarchical_softmax_backward
)
def hierarchical_softmax_backward(
    dy: Array,
    x: Array,
    labels: Array,
    weight: Array,
    paths: Array,
    codes: Array,
    begins: Array,
    *,
    reduction: str,
    wrt: tuple[str, ...],
) -> tuple[Array, Array]:
    """Add each product's slope, times one of its factors, to the gradient of the other."""
    return along_paths(labels, paths, codes, begins).gradients(dy, x, weight, reduction)
