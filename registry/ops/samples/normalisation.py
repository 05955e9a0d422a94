"""Inputs for normalisation."""

from collections.abc import Iterator

import numpy as np

from ...core.definition import Arguments, Generator
from .common import in_both_layouts

_SHAPES = [(2, 6, 3, 19), (3, 38, 5), (70, 4), (1, 2, 3, 7, 53), (0, 4, 3), (2, 0, 3), (2, 4, 0)]
_LAYER = (4, 64, 56, 56)


def _scaled(rng: Generator, shape: tuple[int, ...]) -> Arguments:
    gamma, beta = rng.standard_normal((2, shape[1]))
    return {"x": 1 + 2 * rng.standard_normal(shape), "gamma": gamma, "beta": beta}


def _tracked(rng: Generator, shape: tuple[int, ...]) -> Arguments:
    mean, variance = rng.standard_normal(shape[1]), rng.uniform(0.5, 9, shape[1])
    return _scaled(rng, shape) | {"running_mean": mean, "running_var": variance}


def _spoilt(sample: Arguments) -> Arguments:
    """Return `sample` with an infinity at the start of one channel, and NaN in another."""
    x = sample["x"].copy()
    x[0, 0, 0, 0], x[-1, -1, 1, 2] = np.inf, np.nan
    return sample | {"x": x}


def group_norm(rng: Generator) -> Iterator[Arguments]:
    """One group, a group for each channel, and some between."""
    groups = [3, 1, 1, 2, 2, 1, 2]
    samples = [_scaled(rng, s) | {"groups": n} for s, n in zip(_SHAPES, groups, strict=True)]
    return in_both_layouts([*samples, samples[1] | {"groups": 2, "eps": 0.5}, _spoilt(samples[0])])


def batch_norm(rng: Generator) -> Iterator[Arguments]:
    """Training and inference."""
    samples = [_tracked(rng, s) | {"training": mode} for s in _SHAPES for mode in (True, False)]
    samples.append(samples[0] | {"decay": 0.3, "unbiased": False, "eps": 0.5})
    return in_both_layouts([*samples, _spoilt(samples[0]), _spoilt(samples[1])])


def bare_group_norm(rng: Generator) -> Iterator[Arguments]:
    """Layers without `gamma`, `beta` or either."""
    layer = _scaled(rng, _SHAPES[0]) | {"groups": 3}
    absent = [("gamma",), ("beta",), ("gamma", "beta")]
    return in_both_layouts(layer | dict.fromkeys(names) for names in absent)


def bare_batch_norm(rng: Generator) -> Iterator[Arguments]:
    """Layers without `gamma`, `beta` or the running statistics."""
    untracked = {"running_mean": None, "running_var": None, "training": True}
    changes: list[Arguments] = [
        {"gamma": None},
        {"beta": None, "training": True},
        untracked,
        untracked | {"gamma": None, "beta": None},
    ]
    return in_both_layouts(_tracked(rng, _SHAPES[0]) | change for change in changes)


def _vectors_and_parts(rng: Generator) -> Iterator[Arguments]:
    """Rows that are whole vectors, long and short, and more pixels than one block sums."""
    yield from (_scaled(rng, shape) for shape in [(3, 3, 4, 5), (2, 3, 4)])
    tall = _scaled(rng, (1, 18, 520))
    yield tall | {"x": tall["x"].swapaxes(1, 2).copy(), "channels_last": True}


def tiled_group_norm(rng: Generator) -> Iterator[Arguments]:
    """Shapes that a GPU shares out in different ways."""
    return (sample | {"groups": 3} for sample in _vectors_and_parts(rng))


def tiled_batch_norm(rng: Generator) -> Iterator[Arguments]:
    """Shapes that a GPU shares out in different ways."""
    untracked = {"running_mean": None, "running_var": None, "training": True}
    return (sample | untracked for sample in _vectors_and_parts(rng))


def batch_renorm(rng: Generator) -> Iterator[Arguments]:
    """Limits that clip some channels' corrections and not others'."""
    samples = [_tracked(rng, shape) | {"rmax": 1.3, "dmax": 0.5} for shape in _SHAPES]
    return in_both_layouts([*samples, samples[0] | {"update_statistics": False, "eps": 0.5}])


def local_response_norm(rng: Generator) -> Iterator[Arguments]:
    """Windows that are odd, even, and wider than the channels."""
    samples = [
        {"x": rng.standard_normal(shape), "size": size, "k": 1.5, "alpha": 0.3}
        for shape, size in zip(_SHAPES, [3, 4, 1, 10**9, 5, 5, 5], strict=True)
    ]
    samples.append({"x": 30 * rng.standard_normal((2, 7, 67)), "beta": 0.6})
    return in_both_layouts([*samples, _spoilt(samples[0])])


def grouped_layer(rng: Generator) -> Arguments:
    """A ResNet's first stage, in 32 groups."""
    return _scaled(rng, _LAYER) | {"groups": 32}


def training_layer(rng: Generator) -> Arguments:
    """A ResNet's first stage, in training."""
    return _tracked(rng, _LAYER) | {"training": True}


def renormalised_layer(rng: Generator) -> Arguments:
    """A ResNet's first stage, with the limits that the paper ends on."""
    return _tracked(rng, _LAYER) | {"rmax": 3, "dmax": 5}


def alexnet_layer(rng: Generator) -> Arguments:
    """AlexNet's first layer."""
    return {"x": rng.standard_normal((2, 96, 55, 55))}


def long_response_window(rng: Generator) -> Iterator[Arguments]:
    """Channels that are whole vectors, and a window of over a thousand on each side."""
    yield {"x": rng.standard_normal((2, 3, 20)), "alpha": 0.3, "channels_last": True}
    yield {"x": rng.standard_normal((1, 1031, 2)), "size": 2059, "alpha": 0.01}


def _rows(rng: Generator, shape: tuple[int, ...], axis: int = -1) -> Arguments:
    gamma, beta = rng.standard_normal((2, *shape[axis:]))
    return {"x": 1 + 2 * rng.standard_normal(shape), "gamma": gamma, "beta": beta, "axis": axis}


def _without_beta(sample: Arguments) -> Arguments:
    return {name: value for name, value in sample.items() if name != "beta"}


def layer_norm(rng: Generator) -> Iterator[Arguments]:
    """Rows that are ragged, whole vectors, and longer than a partial sum or a team's tiles."""
    ragged = _rows(rng, (2, 3, 19))
    yield ragged
    yield _rows(rng, (2, 4, 17), axis=1) | {"eps": 0.5}
    yield _rows(rng, (3, 2741), axis=0)
    yield ragged | {"x": ragged["x"] + [[9], [-1], [50]]}  # Means that the variance could cancel.
    yield ragged | {"gamma": None}
    yield ragged | {"beta": None}
    spoilt = ragged["x"].copy()
    spoilt[0, 0, 0], spoilt[0, 1, 18], spoilt[1, 2, 5] = np.inf, -np.inf, np.nan
    yield ragged | {"x": spoilt}
    yield from (_rows(rng, shape) for shape in [(0, 3), (2, 0)])


def rms_norm(rng: Generator) -> Iterator[Arguments]:
    """Layer normalisation's rows."""
    return map(_without_beta, layer_norm(rng))


def tokens(rng: Generator) -> Arguments:
    """One image's tokens in ViT-B/16."""
    return _rows(rng, (197, 768))


def unshifted_tokens(rng: Generator) -> Arguments:
    """The same, with no `beta`."""
    return _without_beta(tokens(rng))
