"""List the ops against the back ends, and where each comes from."""

import argparse
import json
import sys
from contextlib import suppress

from ..core.backend import backends
from ..core.dispatch import loadable_backends
from ..core.errors import PluginError
from ..core.op import ops
from .common import backends_of, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> bool:
    """Print the list. A broken plugin is mentioned, but the listing still succeeds."""
    problems = [str(problem) for problem in (*ops.problems(), *backends.problems())]
    kernels = {}
    for name in ops.names():
        with suppress(PluginError):
            kernels[name] = backends_of(ops.find(name))
    columns = loadable_backends()

    if arguments.json:
        listing = {
            "ops": [
                {"name": n, "origin": ops.origin(n), "backends": k} for n, k in kernels.items()
            ],
            "backends": [
                {"name": b.name, "origin": backends.origin(b.name), "device": b.device}
                for b in columns
            ],
            "problems": problems,
        }
        print(json.dumps(listing, indent=2))
        return True
    rows = [
        [name, *("yes" if b.name in found else "-" for b in columns), ops.origin(name)]
        for name, found in kernels.items()
    ]
    print_table([["op", *(b.name for b in columns), "from"], *rows])
    print()
    rows = [[b.name, b.device, backends.origin(b.name)] for b in columns]
    print_table([["back end", "device", "from"], *rows])
    for problem in problems:
        print(f"warning: {problem}", file=sys.stderr)
    return True
