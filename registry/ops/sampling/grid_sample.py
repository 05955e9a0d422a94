"""Sampling images and volumes at a grid of points."""

from typing import Any, Literal

from ...core.arrays import Array, Spec
from ...core.definition import Arguments, same_in_both_layouts
from ...core.op import op
from ..common.checks import check_shape, choice, flag
from ..common.grids import sample_grids, sample_grids_backward
from ..common.interpolation import check_pixels
from ..common.layout import resized, split_shape
from ..samples import sampling as samples
from ..scales import sampling as scales


def _check(
    x: Spec, grid: Spec, mode: Any, padding_mode: Any, align_corners: Any, channels_last: Any
) -> Arguments:
    last = flag("channels_last", channels_last)
    if x.ndim not in (4, 5):
        forms = "(N, H, W, C) or (N, D, H, W, C)" if last else "(N, C, H, W) or (N, C, D, H, W)"
        raise ValueError(f"x has shape {x.shape}, but must be {forms}")
    images, _, sizes = split_shape(x.shape, last)
    check_pixels("x", sizes)
    check_shape("grid", grid, images, *("D_out", "H_out", "W_out")[-len(sizes) :], len(sizes))
    if choice("mode", mode, "nearest", "linear", "cubic") == "cubic" and len(sizes) == 3:
        raise ValueError(f"mode is 'cubic', which is for two axes, but x has shape {x.shape}")
    choice("padding_mode", padding_mode, "zeros", "border", "reflection")
    return {"align_corners": flag("align_corners", align_corners), "channels_last": last}


@op(
    check=_check,
    outputs=lambda x, grid, channels_last: resized(x, grid.shape[1:-1], channels_last),
    roles={"grid": "float"},
    layout="x",
    per_sample=("x", "grid"),
    error_scale=scales.grid_sample,
    samples=samples.grid_sample,
    workload=samples.warped_features,
)
@same_in_both_layouts("grid")
def grid_sample(
    x: Array,
    grid: Array,
    *,
    mode: Literal["nearest", "linear", "cubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = False,
    channels_last: bool = False,
) -> Array:
    """Interpolate each image or volume at the points of its grid, as PyTorch does.

    Positions are worked out in float64. A huge coordinate follows `padding_mode` like any other.
    One that is not finite gives NaN in the result and in its point's gradient, and sends `x` no
    gradient.

    Args:
        x: `(N, C, H, W)` or `(N, C, D, H, W)`.
        grid: `(N, *out, axes)` in either layout: each point's x, y and perhaps z, from -1 to 1
            across the map. It keeps its own dtype, and so does its gradient.
        mode: `"nearest"` rounds halves to even. `"cubic"` is Keys' filter with `a = -0.75`, and is
            for two axes.
        padding_mode: What lies beyond the map: zeros, the nearest pixel, or its mirror image
            about -1 and 1.
        align_corners: Put -1 and 1 at the centres of the outermost pixels, and not at their edges.
        channels_last: Whether the channel axis is the last one.

    Returns:
        `(N, C, *out)`.

    Example:
        >>> points = [[[[-0.5, 0.0], [0.0, 0.0], [1.0, 0.0]]]]
        >>> grid_sample([[[[2.0, 4.0]]]], points)
        array([[[[2., 3., 2.]]]])
    """
    return sample_grids(**locals())


@grid_sample.backward(wrt=("x", "grid"), error_scale=scales.grid_sample_backward)
def grid_sample_backward(
    dy: Array,
    x: Array,
    grid: Array,
    *,
    mode: str,
    padding_mode: str,
    align_corners: bool,
    channels_last: bool,
    wrt: tuple[str, ...],
) -> tuple[Array, ...]:
    """Share `dy` out over each point's pixels, and multiply it by the map's slopes there."""
    options: Arguments = {"mode": mode, "padding_mode": padding_mode}
    return sample_grids_backward(
        dy, x, grid, align_corners=align_corners, channels_last=channels_last, **options
    )
