"""Run ROI align, pooling and unpooling on a photograph, and draw the results."""

import argparse
import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.registry import registry
from ..cpu.builds import current_build
from ..cpu.threads import get_num_threads
from .common import median_time, print_table, timing_row

_SAMPLE_BOX = (160.0, 100.0, 370.0, 340.0)  # The face, in Matplotlib's portrait of Grace Hopper.
_BINS = 28


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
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

    output = arguments.output
    if arguments.photo and output.exists() and output.samefile(arguments.photo):
        raise ValueError(f"{output} is the photograph itself: choose another --output")
    photo = picture.load(arguments.photo)
    height, width, _ = photo.shape
    middle = (width / 4, height / 4, 3 * width / 4, 3 * height / 4)
    box = arguments.box or (middle if arguments.photo else _SAMPLE_BOX)
    if box[0] >= width or box[1] >= height or min(box[2:]) <= 0:
        raise ValueError(f"the box misses the photograph, which is {width} wide and {height} high")

    rows = [["op", "kernel", "reference", "speed-up"]]
    results = _run_ops(np.ascontiguousarray(photo.transpose(2, 0, 1)[None]), box, rows)
    print(
        f"A {width}x{height} photograph; the {current_build()} build; threads: {get_num_threads()}"
    )
    print_table(rows, align=">")
    print("Every result matches its NumPy reference.")
    picture.draw(photo, box, results, output)
    print(f"Wrote {output}")
    return True


def _run_ops(x: Array, box: tuple[float, ...], rows: list[list[str]]) -> dict[str, Array]:
    """Return each op's result as an image, and add its timing to `rows`."""
    images = {}

    def run_op(name: str, *arrays: Array, **options: Any) -> Any:
        kernel, reference = (registry.get(name, backend=b) for b in ("cython", "reference"))
        with registry.verifying():
            result = kernel(*arrays, **options)
        times = (median_time(partial(op, *arrays, **options)) for op in (kernel, reference))
        rows.append(timing_row(name, *times))
        images[name] = (result[0] if name == "max_pool" else result)[0].transpose(1, 2, 0)
        return result

    for name in ("roi_average_align", "roi_max_align"):
        run_op(name, x, np.array([box]), output_size=_BINS, aligned=True)
    pooled, indices = run_op("max_pool", x, kernel_size=2, ceil_mode=True, return_indices=True)
    run_op("max_unpool", pooled, indices, output_size=x.shape[2:])
    run_op("unpool", pooled, kernel_size=2, output_size=x.shape[2:])
    return images
