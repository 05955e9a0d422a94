"""Run ROI align, pooling and unpooling on a photograph, and draw the results."""

import argparse
import itertools
import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ..core.arrays import Array
from ..core.registry import registry
from ..cpu.builds import current_build
from ..cpu.threads import get_num_threads
from .common import median_time, print_table, timing_row

_SAMPLE_BOX = (160.0, 100.0, 370.0, 340.0)  # The face, in Matplotlib's portrait of Grace Hopper.
_BINS = 28
_ROTATED_BINS = 48
_BAND = 2**20  # Pixels in one call. A reference and its check take hundreds of bytes for each.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    # Otherwise argparse takes -10,-10,50,50 for an option, since it is not a single number.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    parser.add_argument("photo", nargs="?", type=Path, metavar="PHOTO", help="by default, a sample")
    parser.add_argument(
        "--box", type=_box, metavar="x1,y1,x2,y2", help="in pixels of the upright photograph"
    )
    parser.add_argument(
        "--output", type=Path, default=Path("opdeck-demo.png"), help="by default, %(default)s"
    )


def _box(text: str) -> tuple[float, ...]:
    try:
        left, top, right, bottom = box = tuple(map(float, text.split(",")))
        if all(map(math.isfinite, box)) and left < right and top < bottom:
            return box
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not x1,y1,x2,y2 with x1 < x2 and y1 < y2")


def run(arguments: argparse.Namespace) -> bool:
    """Run the ops, each checked against its reference, print the times and save the picture."""
    try:
        from . import picture
    except ImportError as error:
        raise ImportError(f"{error}; install opdeck's extra 'demo'") from error

    source, output = arguments.photo or picture.sample(), picture.destination(arguments.output)
    if output.exists() and output.samefile(source):
        raise ValueError(f"{output} is the photograph itself: choose another --output")
    photo = picture.load(source)
    height, width, _ = photo.shape
    middle = (width / 4, height / 4, 3 * width / 4, 3 * height / 4)
    box = arguments.box or (middle if arguments.photo else _SAMPLE_BOX)
    if box[0] >= width or box[1] >= height or min(box[2:]) <= 0:
        raise ValueError(f"the box misses the photograph, which is {width} wide and {height} high")

    print(
        f"A {width}x{height} photograph; the {current_build()} build; threads: {get_num_threads()}",
        flush=True,
    )
    trials = _Trials()
    results = _align(trials, photo, box) | _pool(trials, photo)
    rotated = np.array([picture.rotated(box)])
    results["roi_align_rotated"] = _align_rotated(trials, *picture.overview(photo), rotated)
    rows = [timing_row(name, *seconds) for name, seconds in trials.seconds.items()]
    print_table([["op", "kernel", "reference", "speed-up"], *rows], align=">")
    print("Every result matches its NumPy reference.", flush=True)
    picture.draw(photo, box, results, output)
    print(f"Wrote {output}")
    return True


class _Trials:
    """Runs kernels against their references, and adds up the time that each op's two take."""

    def __init__(self) -> None:
        self.seconds: dict[str, Array] = {}

    def run(self, name: str, *arrays: Array, **options: Any) -> Any:
        """Return the kernel's result."""
        kernel, reference = (
            registry.get(f"opdeck.{name}", backend=b) for b in ("cython", "reference")
        )
        with registry.verifying():
            result = kernel(*arrays, **options)
        times = [median_time(partial(op, *arrays, **options)) for op in (kernel, reference)]
        self.seconds[name] = self.seconds.get(name, 0) + np.array(times)
        return result


def _bands(label: str, rows: int, pixels_in_row: float) -> Iterator[tuple[int, int]]:
    """Yield each band's first row and its end, with a progress bar if there are several."""
    step = max(int(_BAND / max(pixels_in_row, 1)), 1)
    with tqdm(range(0, rows, step), label, unit="band", leave=False, disable=rows <= step) as bar:
        yield from ((start, min(start + step, rows)) for start in bar)


def _as_batch(image: Array) -> Array:
    return np.ascontiguousarray(image.transpose(2, 0, 1)[None])


def _as_image(batch: Array) -> Array:
    return batch[0].transpose(1, 2, 0)


def _align(trials: _Trials, photo: Array, box: tuple[float, ...]) -> dict[str, Array]:
    """Return the box's bins as images. A band is some rows of bins, with the pixels they sample."""
    left, top, right, bottom = box
    height, width, _ = photo.shape
    edges = np.linspace(top, bottom, _BINS + 1)
    images = {n: np.empty((_BINS, _BINS, 3)) for n in ("roi_average_align", "roi_max_align")}
    for start, stop in _bands("align", _BINS, min((bottom - top) / _BINS, height) * width):
        first = min(max(math.floor(edges[start]) - 1, 0), height - 1)
        band = photo[first : max(math.ceil(edges[stop]), first) + 1]
        part = np.array([[left, edges[start] - first, right, edges[stop] - first]])
        # In a box far larger than the photograph, even one row of bins is too much at once.
        colours = [np.s_[:]] if len(band) * width <= 2 * _BAND else np.s_[:1, 1:2, 2:]
        for colour, name in itertools.product(colours, images):
            x = _as_batch(band[..., colour])
            bins = trials.run(name, x, part, output_size=(stop - start, _BINS), aligned=True)
            images[name][start:stop, :, colour] = _as_image(bins)
    return images


def _align_rotated(trials: _Trials, overview: Array, shrink: int, box: Array) -> Array:
    """Return a rotated box's bins as an image. The overview is so many times the smaller."""
    options = {"output_size": _ROTATED_BINS, "spatial_scale": 1 / shrink, "sampling_ratio": 2}
    return _as_image(trials.run("roi_align_rotated", _as_batch(overview), box, **options))


def _pool(trials: _Trials, photo: Array) -> dict[str, Array]:
    """Return the pooled photograph and both its unpoolings. A band is some rows of windows."""
    pooled = np.empty_like(photo[::2, ::2])
    scattered, spread = np.empty_like(photo), np.empty_like(photo)
    for start, stop in _bands("pooling", len(pooled), 2 * photo.shape[1]):
        rows = slice(2 * start, 2 * stop)
        x = _as_batch(photo[rows])
        y, indices = trials.run("max_pool", x, kernel_size=2, ceil_mode=True, return_indices=True)
        pooled[start:stop] = _as_image(y)
        scattered[rows] = _as_image(trials.run("max_unpool", y, indices, output_size=x.shape[2:]))
        spread[rows] = _as_image(trials.run("unpool", y, kernel_size=2, output_size=x.shape[2:]))
    return {"max_pool": pooled, "max_unpool": scattered, "unpool": spread}
