"""Hold kernels, forward and backward, to their ops' references."""

import argparse
import dataclasses
import faulthandler
import json
from contextlib import suppress
from typing import Any

from tqdm import tqdm

from ..core.audit import Flaw, faults_around, flaws_of
from ..core.dispatch import REFERENCE, loadable_backends
from ..core.op import ops
from ..testing.kit import Report, check_by_api
from .common import chosen_ops, with_progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("ops", nargs="*", metavar="OP", help="by default, every op")
    parser.add_argument("--backend", help="by default, the one that would run each op on the CPU")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> bool:
    """Check each op, going on past a failure."""
    with suppress(AttributeError, ValueError):  # Standard error may be no file.
        faulthandler.enable()  # A plugin's kernel can crash.
    flaws = _flaws(arguments.backend)
    if not arguments.json:
        for flaw in flaws:
            print(f"note  {flaw}")
    results = []
    for name in with_progress(chosen_ops(arguments.ops, arguments.backend)):
        results.append(_result(name, arguments.backend))
        if not arguments.json:
            tqdm.write(_line(results[-1]))
    failed = sum(not result["ok"] for result in results)
    if arguments.json:
        notes = list(map(str, flaws))
        print(json.dumps({"ok": not failed, "results": results, "notes": notes}, indent=2))
    else:
        print(f"{len(results) - failed} passed, {failed} failed")
    return not failed


def _flaws(backend: str | None) -> list[Flaw]:
    """List the kernels that have no op, and so that no check would reach."""
    chosen = loadable_backends([backend] if backend else None)
    return [flaw for found in chosen for flaw in flaws_of(found) if not flaw.has_op]


def _lacks_backward_kernel(name: str, report: Report) -> bool:
    has_gradient = ops.find(name)._definition.gradient is not None
    on_reference = report.backward == REFERENCE.name != report.backend
    return has_gradient and (report.backward is None or on_reference)


def _result(name: str, backend: str | None) -> dict[str, Any]:
    try:
        if backend is None and (fault := next(faults_around(name), None)):
            raise fault
        report, api = check_by_api(name, backend, seed=0)
    except Exception as error:  # A plugin's kernel can raise anything.
        message = f"{type(error).__name__}: {error}"
        return {"ok": False, "op": name, "backend": backend, "error": message}
    result = {"ok": True, **dataclasses.asdict(report), "op": name}
    result["forward_only"] = _lacks_backward_kernel(name, report)
    if api == 1:
        result["note"] = (
            "these are the trials of plugin API 1; a stricter kit exists, for an op and a "
            "back end that declare api=2 or later"
        )
    return result


def _line(result: dict[str, Any]) -> str:
    if not result["ok"]:
        return f"FAIL  {result['op']}: {result['error']}"
    backward = f", backward on {result['backward']}" if result["backward"] else ""
    declined = f", {result['declined']} declined" if result["declined"] else ""
    note = f"\nnote  {result['op']}: {result['note']}" if "note" in result else ""
    cases = f"{result['passed']} cases{declined}"
    if result["forward_only"]:
        lack = f"forward only, as it has no kernel for {result['op']}_backward"
        return f"part  {result['op']} on {result['backend']}: {cases}; {lack}{note}"
    return f"ok    {result['op']} on {result['backend']}{backward}: {cases}{note}"
