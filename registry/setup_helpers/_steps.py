"""Runs commands on every core, but only those whose result is missing or out of date."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from setuptools.errors import CompileError

from ..core.headers import get_include

_CORES = os.cpu_count() or 1


class Step(NamedTuple):
    """A command that writes one file, and beside it a list of the files that it read.

    Attributes:
        output: The file.
        command: The program and its arguments.
        tool: Tells versions of the program apart, since its path does not.
        inputs: Files that it depends on, but does not list.
    """

    output: Path
    command: Sequence[str]
    tool: str
    inputs: Sequence[Path] = ()


def dependency_file(output: Path) -> Path:
    """Return where a step lists what it read, as a rule for make. Cython always uses this name."""
    return output.with_name(f"{output.name}.dep")


def write_if_changed(path: Path, text: str) -> Path:
    """Write a file, unless it holds that text already and can keep its date."""
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return path


def run_steps(steps: Iterable[Step]) -> None:
    """Bring every step's output up to date. No step may depend on another."""
    with ThreadPoolExecutor(_CORES) as threads:
        list(threads.map(lambda step: _run(step.command, [step]), _outdated(steps)))


def run_steps_in_batches(steps: Iterable[Step], runner: Sequence[str]) -> None:
    """Do the same with one process for each core. `runner` gets each step's arguments as one."""

    def run(batch: list[Step]) -> None:
        _run([*runner, *(shlex.join(step.command[1:]) for step in batch)], batch)

    outdated = _outdated(steps)
    with ThreadPoolExecutor(_CORES) as threads:
        list(threads.map(run, filter(None, (outdated[core::_CORES] for core in range(_CORES)))))


def _outdated(steps: Iterable[Step]) -> list[Step]:
    return [step for step in steps if not _is_current(step)]


def _record(step: Step) -> tuple[Path, str]:
    """Return the file that says how a step's output was made, and what it should say."""
    path = step.output.with_name(f"{step.output.name}.command")
    return path, shlex.join([step.tool, *step.command[1:]])


def _own_inputs(step: Step) -> list[Path]:
    rule = dependency_file(step.output).read_text().replace("\\\n", " ")
    names = re.split(r"(?<!\\)\s+", rule.partition(": ")[2].strip())
    listed = (Path(name.replace("\\ ", " ")).resolve() for name in names)
    return [*step.inputs, *filter(_is_own, listed)]


def _is_own(path: Path) -> bool:
    """Leave out other packages' files, whose dates are new in every environment."""
    in_project = path.is_relative_to(Path.cwd()) and "site-packages" not in path.parts
    return in_project or path.is_relative_to(get_include())


def _is_current(step: Step) -> bool:
    record, expected = _record(step)
    try:
        made = step.output.stat().st_mtime
        newest = max(path.stat().st_mtime for path in _own_inputs(step))
        return newest <= made and record.read_text() == expected
    except FileNotFoundError:
        return False


def _run(command: Sequence[str], steps: list[Step]) -> None:
    records = dict(map(_record, steps))
    for record in records:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.unlink(missing_ok=True)
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        shown = shlex.join(command) if len(steps) == 1 else ""
        raise CompileError(f"{shown}\n{done.stdout}{done.stderr}")
    sys.stderr.write(done.stderr)
    for record, text in records.items():
        record.write_text(text)
