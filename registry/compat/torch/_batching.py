"""The operators under `torch.vmap`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...core.definition import Definition
from ._calls import Call


def in_front(tensors: Sequence[Any], axes: Sequence[int | None], count: int) -> list[Any]:
    """View each tensor with the mapped axis first, repeating those that have none."""
    return [
        tensor.expand(count, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        for tensor, axis in zip(tensors, axes, strict=True)
    ]


def one_by_one(name: str, run: Callable[[list[Any]], list[Any]], tensors: list[Any]) -> list[Any]:
    """Run an operator on each item along the tensors' first axis, and stack the results."""
    count = tensors[0].shape[0]
    if count == 0:
        return [y[None][:0] for y in run([tensor.sum(0, dtype=tensor.dtype) for tensor in tensors])]
    results = [run([tensor[item] for tensor in tensors]) for item in range(count)]
    columns = list(zip(*results, strict=True))
    if any(y.shape != column[0].shape for column in columns for y in column):
        raise ValueError(f"{name}: the items' results differ in size, so vmap cannot stack them")
    return [torch.stack(column) for column in columns]


def mapped(
    definition: Definition,
    call: Call,
    run: Callable[[list[Any]], list[Any]],
    tensors: list[Any],
    axes: Sequence[int | None],
    count: int,
) -> list[Any]:
    """Map an op along `axes`: in one call, if they can join its batch, and else one by one."""
    moved = in_front(tensors, axes, count)
    samples = call.among(moved, definition.per_sample)
    in_batch = [name in definition.per_sample for name in call.owners]
    joins = (
        not (definition.per_region or call.state or call.has_constants)
        and all(axis is None or joined for axis, joined in zip(axes, in_batch, strict=True))
        and all(t.ndim > 1 and t.shape[1] == samples[0].shape[1] for t in samples)
        and not (definition.elementwise and any(t.ndim != samples[0].ndim for t in samples))
    )
    if not joins:
        return one_by_one(definition.name, run, moved)
    triples = zip(tensors, moved, in_batch, strict=True)
    results = run([front.flatten(0, 1) if joined else own for own, front, joined in triples])
    return [y.unflatten(0, samples[0].shape[:2]) for y in results]
