"""A file of kernels, and the dtypes for which it is compiled."""

import re
from pathlib import Path
from typing import NamedTuple

from ..core.dtypes import FLOAT_TYPES
from ._entry_points import EntryPoint, check_public, find_entry_points

# What Cython accepts, but a file of kernels cannot have, since it is never imported.
_MISTAKES = {
    r"^cdef(?: |:\n(?: .*\n|\n)*? )[^(:=\n]*?(\w+) *=": (
        "sets {} outside a function, which would never happen: use an enum, or write it in place"
    ),
    r"^cdef [^(:=]*?(\w+)\([^:]*\)(?![^:]*noexcept)[\w\s]*:": (
        "must mark {} as `noexcept nogil`, or each call would wait for the GIL"
    ),
    r"\b(with gil|assert|raise)\b": "has `{}`, but a kernel can use no Python",
}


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
        self.path, self.root = path, root
        self.module = module or ".".join(path.relative_to(root).with_suffix("").parts)
        self._code = re.sub(r'(?s:""".*?""")|#.*', "", text)
        try:
            self.entry_points: list[EntryPoint] = find_entry_points(text)
        except ValueError as error:
            raise ValueError(f"in {path}, {error}") from None
        self._dtypes = named[1].split() if named else list(FLOAT_TYPES)
        if self._dtypes != ["arithmetic"] and not FLOAT_TYPES.keys() >= set(self._dtypes):
            raise ValueError(f"{path} names the dtypes {self._dtypes}, but some are unknown")

    def check(self) -> None:
        """Refuse a plugin's file if it would build, and then be wrong, be slow or crash."""
        for pattern, message in _MISTAKES.items():
            if found := re.search(pattern, self._code, re.M):
                raise ValueError(f"{self.path} {message.format(found[1])}")
        for entry in self.entry_points:
            check_public(entry)

    def variant_for(self, dtype: str) -> Variant | None:
        """Return how it is compiled for a dtype's library, or None if that has no use for it."""
        row = FLOAT_TYPES[dtype]
        real = f"-DOPDECK_REAL_BITS={row.arithmetic.removeprefix('float')}"
        if self._dtypes == ["arithmetic"]:
            return Variant(row.arithmetic, (real,))
        flags = (real, f"-DOPDECK_STORED={row.storage}", f"-DOPDECK_{dtype.upper()}")
        return Variant(dtype, flags) if dtype in self._dtypes else None
