"""Write a plugin that works as it stands: an op with a CPU kernel, a CUDA kernel and tests."""

import argparse
import keyword
import re
import symtable
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from string import Template

from ..core.backend import backends
from ..core.names import BACKWARD
from ..core.op import ops

_TEMPLATE = Path(__file__).with_name("template")
# It is also part of a distribution's name, which must end in a letter or a digit.
_NAME = re.compile(r"[A-Za-z](\w*[A-Za-z0-9])?", re.ASCII)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("name", metavar="NAME", help="of the op, and of the folder to write")


def run(arguments: argparse.Namespace) -> bool:
    """Write the folder, unless any file of it is there already."""
    name = arguments.name
    _check_name(name)
    files = {Path(name, path): text for path, text in _files(name)}
    for path in files:
        blocked = [part for part in path.parents if _is_there(part) and not part.is_dir()]
        if taken := [path] * _is_there(path) + blocked:
            raise FileExistsError(f"{taken[0]} exists already, so nothing was written")
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
        print(path)
    print(
        "\nTo build and test it:\n"
        '  pip install "cython>=3.1" "setuptools>=77" pytest\n'
        f"  pip install --no-build-isolation ./{name}\n"
        f"  pytest {name}/tests\n"
        f"  opdeck check {name}"
    )
    return True


def _is_there(path: Path) -> bool:
    return path.exists() or path.is_symlink()


def _files(name: str) -> Iterator[tuple[str, str]]:
    """Yield each file's path and text. A template's own path has NAME, and its text `$name`."""
    for template in sorted(_TEMPLATE.rglob("*.in")):
        path = template.relative_to(_TEMPLATE).with_suffix("").as_posix().replace("NAME", name)
        yield path, Template(template.read_text(encoding="utf-8")).substitute(name=name)


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name) or keyword.iskeyword(name):
        raise ValueError(
            f"{name!r} cannot name an op: use a Python identifier in ASCII that is no keyword, "
            "with no underscore at either end"
        )
    if name.endswith(BACKWARD):
        raise ValueError(f"{name!r} ends in {BACKWARD}, which is kept for an op's gradient")
    if name in ops.names():
        raise ValueError(f"{name!r} is taken by an op from {ops.origin(name)}")
    if find_spec(f"opdeck_{name}"):
        raise ValueError(f"{name!r} is taken, as there is a package opdeck_{name}")
    if taken := {f"{name}-cpu", f"{name}-cuda"}.intersection(backends.names()):
        raise ValueError(f"{name!r} is taken, as there is a back end {min(taken)}")
    source = dict(_files("NAME"))["src/opdeck_NAME/ops.py"]
    if name in {*_globals(symtable.symtable(source, "ops.py", "exec"))} - {"NAME"}:
        raise ValueError(f"{name!r} is taken, as the plugin's own code needs it for something else")


def _globals(scope: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global())
    for inner in scope.get_children():
        yield from _globals(inner)
