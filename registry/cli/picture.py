"""The demo's photograph in, and its picture out. Needs the extra "demo"."""

from pathlib import Path

import numpy as np
from matplotlib import cbook, rcParams
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image, ImageOps

from ..core.arrays import Array
from ..ops import average_pool

_DETAIL = 56  # Pixels across the close-up: few enough to see each one.
_DEGREES = 30  # By which the rotated box is turned.
_OVERVIEW = 1200  # The most pixels along the whole photograph's panel: twice what it can show.


def sample() -> Path:
    """Return the path of Matplotlib's public-domain photograph."""
    return Path(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))


def destination(path: Path) -> Path:
    """Return the file that `--output` means, which has a suffix. Refuse one that cannot be made."""
    if not path.suffix.lstrip("."):
        path = Path(f"{str(path).rstrip('.')}.{rcParams['savefig.format']}")
    formats = FigureCanvasBase.get_supported_filetypes()
    if _format_of(path) not in formats:
        raise ValueError(f"{path} must end in one of {', '.join(formats)}")
    if not path.parent.is_dir():
        raise ValueError(f"{path} cannot be written: there is no folder {path.parent}")
    return path


def _format_of(path: Path) -> str:
    return path.name.rpartition(".")[2].lower()


def load(source: Path) -> Array:
    """Return a photograph, upright as RGB from 0 to 1."""
    try:
        with Image.open(source) as stored:
            image = ImageOps.exif_transpose(stored)
    except Image.DecompressionBombError as error:
        raise ValueError(f"{source} is too large: {error}") from None
    if image.mode.startswith(("I", "F")):  # Deep greys, which Pillow would clip at 255.
        grey = np.nan_to_num(np.asarray(image, np.float32))
        return np.repeat(grey[..., None] / (grey.max() or 1), 3, axis=2).clip(0, 1)
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(on_white.convert("RGB"), np.float32) / 255


def overview(photo: Array) -> tuple[Array, int]:
    """Return a photograph of a size that is quick to work on, and how many times it was shrunk."""
    shrink = -(-max(photo.shape[:2]) // _OVERVIEW)
    (small,) = average_pool(photo[None], kernel_size=shrink, ceil_mode=True, channels_last=True)
    return small, shrink


def rotated(box: tuple[float, ...]) -> tuple[float, ...]:
    """Return a box turned about its centre, as that centre, its sides and the angle."""
    left, top, right, bottom = box
    return (left + right) / 2, (top + bottom) / 2, right - left, bottom - top, _DEGREES


def draw(photo: Array, box: tuple[float, ...], results: dict[str, Array], path: Path) -> None:
    """Save the photograph beside the box's aligned bins and a close-up of the pooling."""
    left, top, right, bottom = box
    height, width, _ = photo.shape
    # A third of the way into the box, and even, so that it starts where a pooling window does.
    row, column = (
        int(np.clip((2 * start + end) / 3 - _DETAIL / 2, 0, max(size - _DETAIL, 0))) // 2 * 2
        for start, end, size in ((top, bottom, height), (left, right, width))
    )
    close = np.s_[row : row + _DETAIL, column : column + _DETAIL]
    halved = np.s_[row // 2 : (row + _DETAIL) // 2, column // 2 : (column + _DETAIL) // 2]
    bins = "{} x {} bins of the box".format(*results["roi_max_align"].shape)
    panels = {
        # Matplotlib would make several copies of all that it is given.
        "P": (overview(photo)[0], "The photograph\nbox yellow, rotated box green, close-up blue"),
        "a": (results["roi_average_align"], f"roi_average_align\n{bins}"),
        "b": (results["roi_max_align"], f"roi_max_align\n{bins}"),
        "r": (results["roi_align_rotated"], f"roi_align_rotated\nthe box turned by {_DEGREES}°"),
        "c": (photo[close], "The close-up\nbefore pooling"),
        "d": (results["max_pool"][halved], "max_pool\nthe largest of each 2 x 2"),
        "e": (results["max_unpool"][close], "max_unpool\neach back at its index"),
        "f": (results["unpool"][close], "unpool\neach over its whole window"),
    }
    figure = Figure(figsize=(13, 6.6), layout="constrained")
    axes = figure.subplot_mosaic(
        "Paaaabbbbrrrr\nPcccdddeeefff", width_ratios=[6.5] + [1] * 12, height_ratios=[4, 3]
    )
    for key, (image, title) in panels.items():
        extent = (0, width, height, 0) if key == "P" else (0, image.shape[1], image.shape[0], 0)
        smoothing = "antialiased" if key == "P" else "nearest"
        axes[key].imshow(image.clip(0, 1), extent=extent, interpolation=smoothing)
        axes[key].set_title(title, fontsize=10)
        axes[key].set(xticks=[], yticks=[], autoscale_on=False)
    upright = (left, top), right - left, bottom - top
    outlines = {
        "gold": Rectangle(*upright),
        # The picture's y runs downwards, which turns Matplotlib's angles round.
        "lime": Rectangle(*upright, angle=-_DEGREES, rotation_point="center"),
        "deepskyblue": Rectangle((column, row), *photo[close].shape[1::-1]),
    }
    for colour, outline in outlines.items():
        outline.set(fill=False, color=colour, linewidth=2)
        axes["P"].add_patch(outline)
    figure.savefig(path, dpi=100, format=_format_of(path))  # Told that, it adds no suffix.
