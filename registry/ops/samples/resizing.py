"""Inputs for resizing and adaptive pooling."""

from collections.abc import Iterator

from ...core.definition import Arguments, Generator
from .common import in_both_layouts, with_extremes

_SMOOTH_CUBIC: Arguments = {"mode": "cubic", "antialias": True}


def resize(rng: Generator) -> Iterator[Arguments]:
    """Each mode and convention; short, long and scattered runs of taps; and weights of 0."""
    cases: list[tuple[tuple[int, ...], Arguments]] = [
        ((2, 3, 5, 9), {"scale": 2}),
        ((1, 35, 3, 2), {"output_size": (2, 3), "coordinates": "align_corners"}),
        ((1, 2, 11, 43), {"output_size": (3, 10), **_SMOOTH_CUBIC}),
        ((2, 1, 4, 7), {"scale": (1.7, 0.6), "mode": "nearest", "coordinates": "asymmetric"}),
        ((1, 2, 3, 4, 5), {"output_size": (4, 3, 6)}),
        ((1, 1, 5, 3, 4), {"scale": (0.5, 1, 2.3), "mode": "cubic", "cubic_a": -0.6}),
        ((1, 3, 300), {"output_size": 2, "antialias": True}),
        ((1, 1, 2, 2), {"output_size": (1, 150), "coordinates": "asymmetric"}),
        ((1, 2, 70), {"output_size": 3, "mode": "nearest"}),
        ((1, 1, 19), {"scale": 0.3, "antialias": True}),
        ((1, 2, 3, 4), {"scale": 1}),
        ((0, 2, 3, 4), {"output_size": 2}),
        ((1, 2, 3, 4), {"scale": (0.2, 1)}),
    ]
    samples = [{"x": rng.standard_normal(shape), **options} for shape, options in cases]
    spoilt = with_extremes(rng.standard_normal((1, 3, 2, 12)), rng)
    samples.append({"x": spoilt, "output_size": (6, 4), **_SMOOTH_CUBIC})
    return in_both_layouts(samples)


def adaptive_average_pool(rng: Generator) -> Iterator[Arguments]:
    """Bins that overlap, that tile, that are the whole plane, and that outnumber the pixels."""
    cases = [
        ((2, 3, 7, 19), (3, 4)),
        ((2, 9, 7, 7), 1),
        ((1, 2, 4, 3, 5), (2, 5, 1)),
        ((1, 2, 90, 3), (2, 3)),
        ((2, 0, 5), 2),
    ]
    return in_both_layouts(
        {"x": rng.standard_normal(shape), "output_size": size} for shape, size in cases
    )


def pyramid_level(rng: Generator) -> Arguments:
    """A level of a feature pyramid, doubled."""
    return {"x": rng.standard_normal((1, 64, 50, 68)), "scale": 2}


def pooling_pyramid(rng: Generator) -> Arguments:
    """The finest level of PSPNet's pooling pyramid."""
    return {"x": rng.standard_normal((1, 128, 65, 65)), "output_size": 6}
