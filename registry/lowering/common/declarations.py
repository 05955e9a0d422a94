"""The structs and enums that Python shares with kernels, read from their declarations in cuda/.

The C source is the only list of a struct's fields, so adding or moving one cannot leave Python
filling the wrong bytes. A file is read when one of its declarations is first used.
"""

import collections
import functools
import re
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parents[2]
_SHIPPED = _PACKAGE / "gpu" / "sources"
SOURCES = _SHIPPED if _SHIPPED.is_dir() else _PACKAGE.resolve().parent / "cuda"
"""opdeck's own kernels: in the package once it is a wheel, and at the top of a checkout."""


@functools.cache
def code_of(file: str) -> str:
    """Return the text of a file in cuda/, without its comments."""
    return re.sub(r"(?s)//[^\n]*|/\*.*?\*/", "", (SOURCES / file).read_text(encoding="utf-8"))


def _body_of(file: str, keyword: str, name: str) -> str:
    """Return a declaration from its opening brace to the next brace or member function."""
    found = re.search(rf"\b{keyword} {name}\b[^;{{(]*{{([^{{}}(]*)", code_of(file))
    if not found:
        raise LookupError(f"{file} declares no {keyword} {name}")
    return found[1]


class Struct:
    """A struct of `long long`, `double`, other such structs and arrays of them, declared first.

    Calling it with each field by keyword returns a named tuple in the declared order, which kernels
    on either device take as the struct. An array is given as a tuple.

    Args:
        file: Where it is declared, relative to cuda/.
        name: Its tag, as in `struct name {`.
    """

    def __init__(self, file: str, name: str) -> None:
        self._file, self._name = file, name

    def __call__(self, **values: Any) -> Any:
        """Return the struct with these values, or raise TypeError unless they are its fields."""
        record, doubles = self._layout
        try:
            for field in doubles:  # An int would be packed as one, and read as a tiny double.
                values[field] = float(values[field])
            return record(**values)
        except (KeyError, TypeError):
            faults = [f"needs {field}" for field in record._fields if field not in values]
            faults += [f"has no {field}" for field in values if field not in record._fields]
            if not faults:
                raise
            raise TypeError(f"struct {self._name} of {self._file} {' and '.join(faults)}") from None

    @functools.cached_property
    def _layout(self) -> tuple[Any, list[str]]:
        """The named tuple's class, and the fields that are single doubles."""
        fields, doubles = [], []
        for statement in _body_of(self._file, "struct", self._name).split(";")[:-1]:
            for field, length in re.findall(r"(\w+)\s*(\[\w+\])?\s*(?:,|$)", statement):
                fields.append(field)
                if statement.split()[0] == "double" and not length:
                    doubles.append(field)
        return collections.namedtuple(self._name, fields), doubles


class Enum(dict[str, int]):
    """The number of each name in `enum name { ... }`, which counts from 0."""

    def __init__(self, file: str, name: str) -> None:
        self._file, self._name = file, name

    def __missing__(self, member: str) -> int:
        members = re.findall(r"\w+", _body_of(self._file, "enum", self._name))
        if member not in members:
            raise KeyError(f"enum {self._name} of {self._file} has no {member}")
        self[member] = members.index(member)
        return self[member]
