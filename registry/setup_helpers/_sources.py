"""A file of kernels, and the dtypes for which it is compiled."""

import re
from pathlib import Path
from typing import NamedTuple

from ..core.dtypes import FLOAT_TYPES
from ._entry_points import EntryPoint, find_entry_points

_SET_BY_THE_MODULE = re.compile(r"^cdef [^(:=#\n]*?(\w+) *=", re.M)


class Variant(NamedTuple):
    """One compilation of a file: its name, and the macros that select it."""

    name: str
    flags: tuple[str, ...]


class Source:
    """A `.pyx` file, which is compiled for every dtype unless a line in it says otherwise.

    `# dtypes: float64` names the only ones whose libraries need it. `# dtypes: arithmetic` says
    that it never reads or writes an array's elements, so the 16-bit types can share float32's code.

    Args:
        path: Relative to the project.
        root: The folder in which its cimports and includes are found.
        module: Its name, if it is a Python module and not a file of kernels.
    """

    def __init__(self, path: Path, root: Path, module: str | None = None) -> None:
        text = path.read_text(encoding="utf-8")
        named = re.search(r"^# dtypes: (.*)", text, re.M)
        if module is None and (variable := _SET_BY_THE_MODULE.search(text)):
            raise ValueError(
                f"{path} sets {variable[1]} outside a function, which would never happen, as a "
                "file of kernels is not imported: use an enum, or a function that returns the value"
            )
        self.path, self.root = path, root
        self.module = module or ".".join(path.relative_to(root).with_suffix("").parts)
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
