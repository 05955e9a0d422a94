"""Rotated align and align on volumes, composed from PyTorch's `grid_sample`.

Each takes one image, and a fixed number of samples to a bin. Pixel centres are at halves.
"""

from typing import Any

import torch
from torch.nn import functional


def _cell_centres(count: int, like: Any) -> Any:
    return (torch.arange(count, dtype=like.dtype, device=like.device) + 0.5) / count


def _align(x: Any, points: Any, pool: Any, ratio: int) -> Any:
    """Sample `x` at `(K, *cells, axes)` points in pixels, x first, and pool each bin's."""
    sizes = points.new_tensor(x.shape[:1:-1])
    # On the CPU, PyTorch shares out only the batch among its threads.
    parts = 1 if x.is_cuda or x.shape[1] % torch.get_num_threads() else torch.get_num_threads()
    grid = (2 * points / sizes - 1).flatten(0, 1).expand(parts, *[-1] * (points.ndim - 1))
    maps = x.reshape(parts, -1, *x.shape[2:])
    inside = ((points >= -0.5) & (points <= sizes + 0.5)).all(-1).flatten(0, 1)
    samples = functional.grid_sample(maps, grid, padding_mode="border", align_corners=False)
    y = pool(samples if inside.all() else samples.mul_(inside), ratio)
    return y.reshape(x.shape[1], len(points), -1, *y.shape[3:]).transpose(0, 1).contiguous()


def rotated(x: Any, boxes: Any, bins: int, scale: float, ratio: int) -> Any:
    """Compose `roi_align_rotated`."""
    cx, cy, width, height = (boxes[:, :4, None, None] * scale).unbind(1)
    radians, steps = boxes[:, 4, None, None].deg2rad(), _cell_centres(bins * ratio, boxes) - 0.5
    u, v, cos, sin = width * steps, height * steps[:, None], radians.cos(), radians.sin()
    points = torch.stack([cx + u * cos + v * sin, cy - u * sin + v * cos], -1)
    return _align(x, points, functional.avg_pool2d, ratio)


def volumes(x: Any, boxes: Any, bins: int, ratio: int, maximum: bool) -> Any:
    """Compose `roi_average_align` or `roi_max_align`, for boxes within a volume."""
    steps = _cell_centres(bins * ratio, boxes)
    cells = torch.stack(torch.meshgrid(steps, steps, steps, indexing="ij")[::-1], -1)
    starts, ends = boxes[:, None, None, None].split(3, -1)
    pool = functional.max_pool3d if maximum else functional.avg_pool3d
    return _align(x, starts + (ends - starts) * cells, pool, ratio)
