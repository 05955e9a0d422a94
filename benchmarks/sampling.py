"""Grid sampling of features, a frame and a volume; and Deformable DETR's attention."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from opdeck import ops
from opdeck.ops.samples.sampling import near_affine_grid

from . import device
from .device import place, random
from .harness import Call, Case, Group
from .peers import exported, onnx_operator, pytorch, runtimes, torch_backward

MAPS = [(2, 128, 96, 128), (1, 3, 720, 1280), (1, 4, 96, 96, 96)]
LEVELS = ((100, 136), (50, 68), (25, 34), (13, 17))
PIXELS = sum(height * width for height, width in LEVELS)
QUERIES = {"a query at each pixel": PIXELS, "300 queries": 300}
HEADS, DEPTH, POINTS = 8, 32, 4

_TOLERANCE = 1e-3  # The peers work out positions in float32.
_torch_grid_sample = partial(functional.grid_sample, align_corners=False)


def _off_the_kinks(locations: Any, sizes: Any) -> Any:
    """Keep points a hundredth of a pixel from where slopes jump, and rounding picks the side."""
    cells, fractions = np.divmod(locations * sizes - 0.5, 1)
    return (cells + fractions.clip(0.01, 0.99) + 0.5) / sizes


def _warps(
    maps: list[tuple[int, ...]], channels_last: bool = False, crowded: bool = False
) -> Iterator[tuple[str, Any, Any]]:
    for shape in maps:
        grid = near_affine_grid(np.random.default_rng(1), shape[0], shape[2:])
        locations = np.full(grid.shape, 0.4321) if crowded else (grid + 1) / 2
        grid = 2 * _off_the_kinks(locations, np.array(shape[:1:-1])) - 1
        yield "x".join(map(str, shape)), random(shape, channels_last), place(np.float32(grid))


def _grid_forward(maps: list[tuple[int, ...]], **kinds: bool) -> Iterator[Case]:
    for title, x, grid in _warps(maps, **kinds):
        peers = pytorch(_torch_grid_sample, x, grid)
        if x.ndim == 4:
            peers |= onnx_operator("GridSample", x, grid, opset=16)
        else:  # OpenVINO takes no volumes.
            peers |= onnx_operator("GridSample", x, grid, opset=20, only=["ONNX Runtime"])
        ours = partial(ops.grid_sample, x, grid)
        yield Case(title, ours, peers, [x, grid], tolerance=_TOLERANCE)


def _grid_backward(maps: list[tuple[int, ...]], **kinds: bool) -> Iterator[Case]:
    for title, x, grid in _warps(maps, **kinds):
        y, pullback = ops.grid_sample.vjp(x, grid)
        dy = random(y.shape, kinds.get("channels_last", False), seed=2)
        peers = {"PyTorch": torch_backward(_torch_grid_sample, [x, grid], dy)}
        yield Case(title, partial(pullback, dy), peers, [x, grid, dy], tolerance=_TOLERANCE)


class _FromGridSample(torch.nn.Module):
    """Deformable attention as models run it where their own extension is not compiled."""

    def forward(self, value: Any, locations: Any, weights: Any) -> Any:
        levels = value[0].permute(1, 2, 0).split([h * w for h, w in LEVELS], dim=2)
        grids, shares = (2 * locations[0] - 1).transpose(0, 1), weights[0].transpose(0, 1)
        total = 0
        for n, level in enumerate(levels):
            sampled = _torch_grid_sample(level.reshape(HEADS, DEPTH, *LEVELS[n]), grids[:, :, n])
            total = total + (sampled * shares[:, None, :, n]).sum(-1)
        return total.flatten(0, 1).T[None].contiguous()


def _attention_arrays(queries: int) -> list[Any]:
    """An encoder's points lie a few pixels from their query's own, and a decoder's anywhere."""
    rng, each = np.random.default_rng(1), (1, queries, HEADS, len(LEVELS), POINTS)
    sizes = np.array(LEVELS)[:, None, ::-1]
    if queries == PIXELS:
        own = [(np.indices(s).reshape(2, -1).T + 0.5) / s for s in LEVELS]
        centres = np.concatenate(own)[:, None, None, None, ::-1]
        locations = centres + 3 * rng.standard_normal((*each, 2)) / sizes
    else:
        locations = rng.random((*each, 2))
    locations = np.float32(_off_the_kinks(locations, sizes))
    weights = rng.random(each, np.float32) / 8
    return [random((1, PIXELS, HEADS, DEPTH)), place(locations), place(weights)]


def _attention_forward() -> Iterator[Case]:
    for title, queries in QUERIES.items():
        arrays = _attention_arrays(queries)
        peers: dict[str, Call] = pytorch(_FromGridSample(), *arrays)
        if not device.on_gpu:
            peers |= runtimes(exported(_FromGridSample(), *arrays), arrays)
        ours = partial(ops.deformable_attention, *arrays, shapes=LEVELS)
        yield Case(title, ours, peers, arrays, tolerance=_TOLERANCE)


def _attention_backward() -> Iterator[Case]:
    for title, queries in QUERIES.items():
        arrays = _attention_arrays(queries)
        y, pullback = ops.deformable_attention.vjp(*arrays, shapes=LEVELS)
        dy = random(y.shape, seed=2)
        peers = {"PyTorch": torch_backward(_FromGridSample(), arrays, dy)}
        yield Case(title, partial(pullback, dy), peers, [*arrays, dy], tolerance=_TOLERANCE)


GROUPS = [
    Group("grid_sample", partial(_grid_forward, MAPS)),
    Group("grid_sample, backward", partial(_grid_backward, MAPS)),
    Group("grid_sample, channels-last", partial(_grid_forward, MAPS[:2], channels_last=True)),
    Group(
        "grid_sample, channels-last, backward",
        partial(_grid_backward, MAPS[:2], channels_last=True),
    ),
    Group("grid_sample, one pixel", partial(_grid_forward, MAPS[1:2], crowded=True), main=False),
    Group(
        "grid_sample, one pixel, backward",
        partial(_grid_backward, MAPS[1:2], crowded=True),
        main=False,
    ),
    Group("deformable_attention", _attention_forward),
    Group("deformable_attention, backward", _attention_backward),
]
