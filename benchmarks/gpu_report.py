"""Runs the conformance kit and the benchmarks on a GPU, into one Markdown file."""

import argparse
import contextlib
import io
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import opdeck
from opdeck import cli, testing
from opdeck.core.arrays import array_module, require_gpu
from opdeck.cpu.cores import usable_cores
from opdeck.lowering import FAMILIES

from .workers import Failure, Outcome, Step, run_steps

_PARTS = ("kit", "memory", "calls", "kernels")
_BYTES_PER_WORKER = 4e9
_COLUMNS = "| Op | Workload | opdeck | Floor | Peers | Ratio |"
_RULE = "|---|---|--:|--:|---|--:|"
_CALLS = f"\n## Time for the call, in us\n\n{_COLUMNS}\n{_RULE}"
_KERNELS = f"\n## Time in the kernels, in us\n\n{_COLUMNS} opdeck's kernels |\n{_RULE}---|"


class Report:
    """A file that gets each line as it comes. Failures are kept for its end, whole."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.failures: list[Failure] = []

    def add(self, outcome: Outcome) -> None:
        """Write a line, or keep a failure. Either is printed at once."""
        if isinstance(outcome, Failure):
            self.failures.append(outcome)
            print(f"{outcome.title} failed:\n{outcome.details}", flush=True)
        else:
            print(outcome, file=self._file, flush=True)
            print(outcome, flush=True)

    def finish(self) -> None:
        """Write the failures."""
        for title, details in self.failures:
            print(f"\n## Failed: {title}\n\n```text\n{details.strip()}\n```", file=self._file)


def _say(text: str) -> Step:
    return Step("a heading", partial(list, [text]))


def _doctor() -> Iterator[Outcome]:
    with contextlib.redirect_stdout(io.StringIO()) as text:
        cli.main(["doctor"])
    yield f"```text\n{text.getvalue()}```\n"


def _check(name: str) -> Iterator[Outcome]:
    start, passed = time.monotonic(), testing.check(getattr(opdeck.ops, name), "cupy").passed
    yield f"- {name}: {passed} cases pass ({time.monotonic() - start:.0f} s)"


def _each_case(family: str, act: Callable[..., Iterator[str]]) -> Iterator[Outcome]:
    """Run `act` on a family's workloads, going on past any that fails."""
    from . import device
    from .families import FAMILIES as GROUPS

    device.use_gpu()
    for group in GROUPS.get(family, ()):
        try:
            for case in group.cases():
                try:
                    yield from act(group.title, case)
                except Exception:
                    yield Failure.caught(f"{group.title}, {case.workload}")
        except Exception:
            yield Failure.caught(group.title)


def _compare(title: str, case: Any) -> Iterator[str]:
    from . import device, harness

    with device.without_tf32():
        harness.compare(case)
    yield f"- {title}, {case.workload}: the results agree"


def _call_row(title: str, case: Any) -> Iterator[str]:
    from . import gpu_timing, report

    yield report.row(title, *report.cells(gpu_timing.time_calls(case), 1e6))


def _kernel_row(title: str, case: Any) -> Iterator[str]:
    from . import gpu_timing, report

    timing, kernels = gpu_timing.time_kernels(case)
    longest = ", ".join(f"{name} {1e6 * seconds:.1f}" for name, seconds in kernels.most_common(6))
    yield report.row(title, *report.cells(timing, 1e6), longest)


def _backward_memory() -> Iterator[Outcome]:
    from . import device, roi

    device.use_gpu()
    ours, theirs = roi.repeatable_backward_memory()
    yield (
        f"- The box head, forward and backward, takes {ours / 1e6:.0f} MB, and torchvision's "
        f"deterministic version {theirs / 1e6:.0f} MB."
    )


def _ops_of(family: str) -> list[str]:
    module = f"{opdeck.ops.__name__}.{family}"
    return [n for n in opdeck.ops.__all__ if getattr(opdeck.ops, n).__module__.startswith(module)]


def _checks(families: Sequence[str], parts: Sequence[str]) -> Iterator[Step]:
    """Yield what can run side by side. It also compiles the kernels that the timings need."""
    yield Step("opdeck doctor", _doctor)
    if "memory" in parts and "roi" in families:
        yield Step("the memory of a repeatable backward pass", _backward_memory)
    if "calls" in parts or "kernels" in parts:
        for family in families:
            yield Step(f"{family} beside its peers", partial(_each_case, family, _compare))
    if "kit" in parts:
        for family in families:
            yield from (Step(name, partial(_check, name)) for name in _ops_of(family))


def _timings(families: Sequence[str], parts: Sequence[str]) -> Iterator[Step]:
    for part, heading, act in (("calls", _CALLS, _call_row), ("kernels", _KERNELS, _kernel_row)):
        if part in parts:
            yield _say(heading)
            yield from (Step(f"{f}'s {part}", partial(_each_case, f, act)) for f in families)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--seconds", type=float, default=420, help="when to stop (default: 420)")
    return parser.parse_args()


def main() -> None:
    """Write the report, and exit with 1 if any part of it failed."""
    arguments = _arguments()
    try:
        require_gpu()
    except opdeck.DispatchError as error:
        sys.exit(str(error))
    free, _ = array_module("cuda").cuda.runtime.memGetInfo()
    workers = max(min(usable_cores(), int(free / _BYTES_PER_WORKER)), 1)
    chosen, seconds, start = (arguments.families, arguments.parts), arguments.seconds, time.time()
    with arguments.path.open("w") as file:
        report = Report(file)
        report.add("# opdeck on a GPU\n")
        try:
            run_steps(_checks(*chosen), report.add, workers, 0.6 * seconds)
            report.add(f"\nThe checks took {time.time() - start:.0f} s.")
            run_steps(_timings(*chosen), report.add, 1, start + seconds - time.time())
        finally:
            report.finish()
    failures = len(report.failures)
    print(f"\nWrote {arguments.path} in {time.time() - start:.0f} s, with {failures} failures.")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
