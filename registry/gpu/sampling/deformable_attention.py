"""The GPU's primitives for `deformable_attention`."""

from typing import Any

from ...core.arrays import Array
from ...lowering.common.declarations import SOURCES, Struct
from ...lowering.sampling.deformable_attention import DeformableAttention, Shapes
from ..common.division import denominator
from ..common.launching import backend, float_number, index_dtype, scratch_limit
from ..common.vectors import VECTOR, vector_width
from ..module import CudaModule
from .scatter import Scatter, level_table
from .teams import teams_for, widest_teams

_module = CudaModule(SOURCES / "sampling/deformable_attention.cu")
_ATTENTION = Struct("sampling/deformable_attention.cu", "Attention")


def _job(value: Array, locations: Array) -> Any:
    _, queries, heads, levels, points, _ = locations.shape
    return _ATTENTION(
        location_type=float_number(locations.dtype),
        pixels=value.shape[1],
        depth=value.shape[3],
        queries=denominator(queries),
        heads=denominator(heads),
        row_points=denominator(levels * points),
        level_points=denominator(points),
    )


def _template(value: Array, weights: Array, y: Array) -> tuple[Any, ...]:
    packed = vector_width(value.shape[3], value, y) == VECTOR
    return value.dtype, index_dtype(value.size, weights.size, y.size), packed


class _DeformableAttention(DeformableAttention):
    def attend(
        self, value: Array, locations: Array, weights: Array, y: Array, shapes: Shapes
    ) -> None:
        job = _job(value, locations)
        teams, blocks = widest_teams(y.size // job.depth, job.depth)
        arguments = value, locations, weights, level_table(shapes, value), y, job, teams
        _module.launch("attend", *arguments, template=_template(value, weights, y), blocks=blocks)

    def attend_backward(
        self, dy: Array, value: Array, locations: Array, weights: Array, out: Any, shapes: Shapes
    ) -> None:
        dvalue, dlocations, dweights = out
        job, levels = _job(value, locations), level_table(shapes, value)

        def line_up(*arguments: Any, template: tuple[Any, ...], blocks: int) -> None:
            arguments, template = (
                (locations, weights, levels, job, *arguments),
                (*template, dy.dtype),
            )
            _module.launch("line_up_locations", *arguments, template=template, blocks=blocks)

        if dlocations is not None or dweights is not None:
            teams, blocks = teams_for(weights.size, job.depth, channels_last=True, sums=True)
            _module.launch(
                "attention_gradients",
                *(dy, value, locations, weights, levels, dlocations, dweights, job, teams),
                template=_template(value, weights, dy),
                blocks=blocks,
            )
        if dvalue is not None:
            heads, limit = value.shape[2], scratch_limit(dy, value, locations, weights, *out)
            scatter = Scatter(shapes, job.depth, groups=heads, channels_last=True, levels=levels)
            scatter.run(line_up, weights.size, dy, 1, dvalue, limit=limit)


_DeformableAttention().bind(backend)
