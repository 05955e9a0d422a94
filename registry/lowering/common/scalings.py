"""The geometry of resizing on one axis, as the structs of cuda/formulas/resizing.h."""

import math
from typing import Any, TypeAlias

from .declarations import Enum, Struct

Scaling: TypeAlias = Any
"""The struct that places an axis's results among its pixels, and names their filter."""

Table: TypeAlias = Any
"""The struct that describes some rows of a `Scaling`'s matrix, or of its transpose."""

_HEADER = "formulas/resizing.h"
_SCALING, _TABLE = Struct(_HEADER, "Scaling"), Struct(_HEADER, "Table")
_FILTERS = Enum(_HEADER, "Filter")
_EXACT_IN_FLOAT64 = 2**48
_SECTION_BYTES = 8 << 20  # Of one table. A long signal's would be several times its own size.


def _placing(n: int, m: int, scale: float | None, coordinates: str) -> dict[str, Any]:
    shift = 0.5 * (coordinates == "half_pixel")
    if coordinates == "align_corners":
        stride, start, parts = (n - 1, 0, m - 1) if m > 1 else (0, 0, 1)
    elif scale is None:
        stride, start, parts = 2 * n, n - m if shift else 0, 2 * m
    else:
        stride, parts = (2 * term for term in (1 / scale).as_integer_ratio())
        start = (stride - parts) // 2 if shift else 0
        if (m + 1) * (stride + parts) > _EXACT_IN_FLOAT64:  # Otherwise the two ways agree.
            unused = {"stride": 0, "start": 0}
            return {"exact": 0, **unused, "parts": 1, "step": 1 / scale, "shift": shift}
    ratio = {"stride": stride, "start": start, "parts": parts}
    return {"exact": 1, **ratio, "step": stride / parts, "shift": shift}


def interpolation(
    n: int, m: int, scale: float | None, mode: str, coordinates: str, antialias: bool, a: float
) -> Scaling:
    """Return `resize`'s scaling of `n` pixels to `m` results."""
    fields = _placing(n, m, scale, coordinates)
    width = parts = fields["parts"]
    if antialias:
        width = max(parts * n / m if scale is None else parts * (1 / scale), parts)
    if mode != "nearest":
        kind = mode.upper()
        behind = ahead = (2 if mode == "cubic" else 1) * width / parts
    elif coordinates == "asymmetric":
        kind, behind, ahead = "ROUND_DOWN", 1, 0
    else:
        kind, behind, ahead = "ROUND_HALF_UP", 0.5, 0.5
    fields |= {"filter": _FILTERS[kind], "width": width, "behind": behind, "ahead": ahead}
    return _SCALING(pixels=n, results=m, normalised=int(antialias), cubic_a=a, **fields)


def bins(n: int, m: int) -> Scaling:
    """Return `adaptive_average_pool`'s scaling of `n` pixels to `m` bins."""
    starts = interpolation(n, m, None, "nearest", "asymmetric", False, 0)
    return starts._replace(filter=_FILTERS["BINS"], ahead=n / m)


def is_identity(scaling: Scaling) -> bool:
    """Tell whether each result is the pixel of the same number."""
    return bool(
        scaling.pixels == scaling.results
        and (scaling.pixels == 1 or (scaling.step == 1 and scaling.width == scaling.parts))
    )


def pixels_for(scaling: Scaling, results: range) -> range:
    """Return a window of pixels that holds every tap of these results, and at most a few more."""
    first, last = (
        (i + scaling.shift) * scaling.step - scaling.shift for i in (results[0], results[-1])
    )
    start, stop = math.floor(first - scaling.behind), math.ceil(last + scaling.ahead) + 1
    return range(max(start, 0), min(stop, scaling.pixels))


def spacing_of(table: Table) -> float:
    """Return about how far the run of one row lies from that of the next."""
    scaling = table.scaling
    return float(scaling.results / scaling.pixels if table.adjoint else scaling.step)


def _longest_run(scaling: Scaling, adjoint: bool) -> int:
    """Return a bound on the taps in any row. It has one to spare where rounding could add one."""
    most = scaling.results if adjoint else scaling.pixels
    if adjoint and not scaling.step:
        return int(most)
    extent = scaling.behind + scaling.ahead
    if scaling.exact and scaling.width.is_integer():
        taps = -(-round(extent * scaling.parts) // (scaling.stride if adjoint else scaling.parts))
    elif adjoint:
        taps = math.ceil(extent / scaling.step) + 1
    else:
        taps = math.ceil(extent) + (scaling.width != scaling.parts)
    return int(min(taps, most))


def table_bytes(rows: int, pitch: int) -> int:
    """Return the most memory that a table takes: two indices and `pitch` weights for each row."""
    return 8 * rows * (2 + pitch)


def sections(scaling: Scaling, adjoint: bool, source: range, target: range) -> tuple[Table, ...]:
    """Return the tables that make the window `target` from the window `source`: usually one."""
    pitch = _longest_run(scaling, adjoint)
    most_rows = max(_SECTION_BYTES // table_bytes(1, pitch), 1)
    shared = {"scaling": scaling, "adjoint": int(adjoint), "pitch": pitch}
    shared |= {"source_start": source.start, "source_size": len(source)}
    return tuple(
        _TABLE(first_row=row, rows=min(most_rows, target.stop - row), **shared)
        for row in target[::most_rows]
    )
