"""Align for rotated boxes."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.arrays import Array, Spec
from ...core.definition import Arguments
from ...core.op import op
from ..common.boxes import Bin, Ratios, check_box_values
from ..common.checks import Sizes
from ..common.layout import from_layout, to_layout
from ..samples import roi as samples
from .bins import blend
from .regions import SUM_TOLERANCE, check_image, per_box


def _check(x: Spec, boxes: Spec, batch_indices: Spec | None, **given: Any) -> Arguments:
    return check_image(x, boxes, batch_indices, 5, given)


def _check_values(x: Array, boxes: Array, batch_indices: Array, spatial_scale: float) -> None:
    check_box_values(boxes, batch_indices, len(x), (*[spatial_scale] * 4, 0.0))


def _cosine_and_sine(degrees: float) -> tuple[float, float]:
    """Sum Taylor's series about the nearest right angle, which is therefore exact.

    Libraries round these functions differently, which would move samples on or off the map.
    """
    degrees = math.fmod(degrees, 360)
    quarters = round(degrees / 90)
    radians = (degrees - 90 * quarters) * (math.pi / 180)
    cosine = sine = 1.0
    for n in range(18, 0, -2):
        cosine = 1 - radians * radians * (1 / (n * (n - 1))) * cosine
        sine = 1 - radians * radians * (1 / (n * (n + 1))) * sine
    sine *= radians
    return [(cosine, sine), (-sine, cosine), (-cosine, -sine), (sine, -cosine)][quarters % 4]


def _offsets(length: float, bins: int, ratio: int | None, near: Array) -> list[Bin]:
    """Divide a side into bins, whose positions are measured from the box's centre.

    A huge box has millions of cells, so those far outside the range of `near` are left out.
    """
    width = length / bins
    cells = max(math.ceil(width), 0) if ratio is None else ratio

    def sample(number: int) -> Bin:
        start, first, stop = -length / 2 + number * width, 0, cells
        if width > 1:
            first = max(math.floor((near.min() - start) / width * cells) - 1, 0)
            stop = min(math.ceil((near.max() - start) / width * cells) + 1, cells)
        return Bin(start + (np.arange(first, stop) + 0.5) * (width / max(cells, 1)), cells)

    return [sample(number) for number in range(bins)]


def _each_bin(
    x: Array, boxes: Array, batch_indices: Array, options: Arguments
) -> Iterator[tuple[tuple[Any, ...], int, Bin, Bin]]:
    """Yield each bin that has samples on the map: its place, its image, and their y and their x."""
    height, width = x.shape[2:]
    (down, across), ratios = options["output_size"], options["sampling_ratio"]
    for number, box in enumerate(boxes.astype(np.float64) if height and width else ()):
        image = 0 if batch_indices is None else int(batch_indices[number])
        cx, cy, w, h = box[:4] * options["spatial_scale"] - (0.5, 0.5, 0, 0)
        cosine, sine = _cosine_and_sine(box[4])
        corners_x, corners_y = np.meshgrid([-1 - cx, width - cx], [-1 - cy, height - cy])
        columns = _offsets(w, across, ratios[1], corners_x * cosine - corners_y * sine)
        for i, row in enumerate(
            _offsets(h, down, ratios[0], corners_x * sine + corners_y * cosine)
        ):
            for j, column in enumerate(columns):
                u, v = column.positions, row.positions[:, None]
                xs, ys = (cx + v * sine) + u * cosine, (cy + v * cosine) - u * sine
                inside = (xs >= -1) & (xs <= width) & (ys >= -1) & (ys <= height)
                if inside.any():
                    yield (
                        (number, slice(None), i, j),
                        image,
                        Bin(np.clip(ys[inside], 0, height - 1), row.divisor),
                        Bin(np.clip(xs[inside], 0, width - 1), column.divisor),
                    )


def _corners(ys: Bin, xs: Bin) -> tuple[Any, ...]:
    """Index an image for each sample's four pixels, as `(C, 2, 2, samples)`."""
    return np.s_[:, ys.neighbours[0][:, None], xs.neighbours[0]]


@op(
    check=_check,
    check_values=_check_values,
    outputs=per_box,
    roles={"boxes": "float", "batch_indices": "index"},
    layout="x",
    per_sample="x",
    per_region=("batch_indices", "boxes"),
    tolerance=SUM_TOLERANCE,
    error_scale="absolute",
    samples=samples.rotated,
    workload=samples.rotated_box_head,
)
def roi_align_rotated(
    x: Array,
    boxes: Array,
    batch_indices: Array = None,
    *,
    output_size: Sizes,
    spatial_scale: float = 1.0,
    sampling_ratio: Ratios = None,
    channels_last: bool = False,
) -> Array:
    """Divide each rotated box into bins, and average the interpolated samples of each.

    A box is turned anticlockwise as the image is seen: the point `(u, v)` from its centre lies at
    `x = cx + u cos + v sin`, `y = cy - u sin + v cos`. Pixel centres are at halves, and at 0
    degrees this is `roi_average_align` with `aligned=True`, whose rules for edges it shares.

    Args:
        x: The feature map, `(N, C, H, W)`.
        boxes: `(K, 5)`: each box's `cx, cy, w, h` and angle in degrees.
        batch_indices: `(K,)`: each box's image. May be left out when `N` is 1.
        output_size: The number of bins along the box's height and its width.
        spatial_scale: Multiplies the centres and sides, to bring them from the image's scale to
            the map's.
        sampling_ratio: Samples per bin along the height and the width, up to 1024. None, also
            within a pair, means `ceil(side / output_size)`.
        channels_last: Whether the channel axis is the last one.

    Returns:
        `(K, C, *output_size)`.

    Example:
        >>> roi_align_rotated([[[[1.0, 2.0], [3.0, 4.0]]]], [[1, 1, 2, 2, 90]], output_size=2)
        array([[[[3., 1.],
                 [4., 2.]]]])
    """
    options, x = dict(locals()), from_layout(x, channels_last)
    y = np.zeros((len(boxes), x.shape[1], *options["output_size"]))
    for place, image, ys, xs in _each_bin(x, boxes, batch_indices, options):
        pixels = x[image][_corners(ys, xs)]
        lines = blend(pixels[:, :, 0], pixels[:, :, 1], xs.neighbours[1])
        total = blend(lines[:, 0], lines[:, 1], ys.neighbours[1]).sum(axis=1)
        y[place] = total / (ys.divisor * xs.divisor)
    return to_layout(y, channels_last)


@roi_align_rotated.backward(
    wrt="x", roles={"x": "shape"}, tolerance=SUM_TOLERANCE, error_scale="absolute"
)
def roi_align_rotated_backward(
    dy: Array, x: Array, boxes: Array, batch_indices: Array, **options: Any
) -> Array:
    """Share `dy` out over the pixels of each bin's samples."""
    dy, x = from_layout(dy, options["channels_last"]), from_layout(x, options["channels_last"])
    dx = np.zeros(x.shape)
    for place, image, ys, xs in _each_bin(x, boxes, batch_indices, options):
        weights = ys.neighbours[1][:, None] * xs.neighbours[1] / (ys.divisor * xs.divisor)
        shares = np.where(weights, weights * dy[place][:, None, None, None], 0)
        np.add.at(dx[image], _corners(ys, xs), shares)
    return to_layout(dx, options["channels_last"])
