"""Matrix products of strided operands, described by their axes so that nothing need be copied."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from ...core.arrays import Array, Spec

Layout: TypeAlias = tuple[tuple[int, ...], tuple[int, ...] | None]
"""An array's shape, and its strides in elements unless it is C-contiguous."""


class Axis(NamedTuple):
    """An axis of a product: its size, and its step in each operand, which is 0 if that lacks it."""

    size: int
    a: int
    b: int


class Contraction(NamedTuple):
    """A product whose result is a C-contiguous `(*batch, rows, columns)`, summed over `depth`."""

    batch: tuple[Axis, ...]
    rows: Axis
    columns: Axis
    depth: tuple[Axis, ...]


def layout_of(array: Array) -> Layout:
    """Describe an array, or the Spec that stands in for a C-contiguous one while it is traced."""
    if isinstance(array, Spec) or array.flags.c_contiguous:
        return array.shape, None
    return array.shape, tuple(stride // array.itemsize for stride in array.strides)


def steps_of(layout: Layout) -> list[int]:
    """List the step along each axis, with 0 where its size is 1, as broadcasting wants."""
    shape, given = layout
    steps, dense = [], 1
    for axis, size in reversed(list(enumerate(shape))):
        steps.append(0 if size == 1 else given[axis] if given else dense)
        dense *= size
    return steps[::-1]


def contraction(
    batch: Sequence[Axis], rows: Axis, columns: Axis, depth: Sequence[Axis]
) -> Contraction:
    """Describe a product with the fewest axes. A batch that shares one `b` becomes more rows."""
    outer = _merged([*batch, rows])
    rows = outer.pop() if outer and not outer[-1].b else Axis(1, 0, 0)
    return Contraction(tuple(outer), rows, columns, tuple(_merged(depth)) or (Axis(1, 1, 1),))


def _merged(axes: Iterable[Axis]) -> list[Axis]:
    """Drop the axes of size 1, and join the neighbours that act as one."""
    kept: list[Axis] = []
    for axis in axes:
        if kept and kept[-1][1:] == (axis.size * axis.a, axis.size * axis.b):
            kept[-1] = axis._replace(size=kept[-1].size * axis.size)
        elif axis.size != 1:
            kept.append(axis)
    return kept
