"""Hold kernels, forward and backward, to their ops' references."""

import argparse
import dataclasses
import json
from typing import Any

from tqdm import tqdm

from ..testing.kit import check_by_api
from .common import chosen_ops, with_progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("ops", nargs="*", metavar="OP", help="by default, every op")
    parser.add_argument("--backend", help="by default, the one that would run each op on the CPU")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> bool:
    """Check each op, going on past a failure."""
    results = []
    for name in with_progress(chosen_ops(arguments.ops, arguments.backend)):
        results.append(_result(name, arguments.backend))
        if not arguments.json:
            tqdm.write(_line(results[-1]))
    failed = sum(not result["ok"] for result in results)
    if arguments.json:
        print(json.dumps({"ok": not failed, "results": results}, indent=2))
    else:
        print(f"{len(results) - failed} passed, {failed} failed")
    return not failed


def _result(name: str, backend: str | None) -> dict[str, Any]:
    try:
        report, api = check_by_api(name, backend, seed=0)
    except Exception as error:  # A plugin's kernel can raise anything.
        message = f"{type(error).__name__}: {error}"
        return {"ok": False, "op": name, "backend": backend, "error": message}
    result = {"ok": True, **dataclasses.asdict(report), "op": name}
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
    return f"ok    {result['op']} on {result['backend']}{backward}: {cases}{note}"
