"""The files of kernels in pyx/, and the dtypes for which each is compiled."""

import re
import runpy
from pathlib import Path
from typing import Any, NamedTuple

from .entry_points import EntryPoint, find_entry_points

FLOAT_TYPES: dict[str, Any] = runpy.run_path("registry/core/dtypes.py")["FLOAT_TYPES"]
RUNTIME = Path("pyx/runtime/opdeck_runtime.pyx")


class Variant(NamedTuple):
    """One compilation of a file: its name, and the macros that select it."""

    name: str
    flags: tuple[str, ...]


class Source:
    """A `.pyx` file, which is compiled for every dtype unless a line in it says otherwise.

    `# dtypes: float64` names the only ones whose libraries need it. `# dtypes: arithmetic` says
    that it never reads or writes an array's elements, so the 16-bit types can share float32's code.
    """

    def __init__(self, path: Path) -> None:
        text = path.read_text(encoding="utf-8")
        named = re.search(r"^# dtypes: (.*)", text, re.M)
        self.path = path
        self.entry_points: list[EntryPoint] = find_entry_points(text)
        self._dtypes = named[1].split() if named else list(FLOAT_TYPES)
        if self._dtypes != ["arithmetic"] and not FLOAT_TYPES.keys() >= set(self._dtypes):
            raise ValueError(f"{path} names the dtypes {self._dtypes}, but some are unknown")

    def variant_for(self, dtype: str) -> Variant | None:
        """Return how it is compiled for a dtype's library, or None if that has no use for it."""
        row = FLOAT_TYPES[dtype]
        real = f"-DOPDECK_REAL_BITS={row.arithmetic.removeprefix('float')}"
        if self._dtypes == ["arithmetic"]:
            return Variant(row.arithmetic, (real,))
        flags = (real, f"-DOPDECK_STORED={row.storage}", f"-DOPDECK_{dtype.upper()}")
        return Variant(dtype, flags) if dtype in self._dtypes else None


def kernel_sources() -> list[Source]:
    """List every file but the run-time."""
    return [Source(path) for path in sorted(Path("pyx").rglob("*.pyx")) if path != RUNTIME]
