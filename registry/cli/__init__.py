"""The `opdeck` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from .. import __version__
from ..core.errors import DispatchError, MismatchError, PluginError
from . import bench, check, demo, doctor, info, listing, new

_COMMANDS = {
    "list": listing,
    "info": info,
    "check": check,
    "bench": bench,
    "doctor": doctor,
    "demo": demo,
    "new": new,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="opdeck", description="Neural-network operators for NumPy and CuPy arrays."
    )
    parser.add_argument("--version", action="version", version=f"opdeck {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    arguments = parser.parse_args(argv)
    try:
        succeeded = _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has left, as `head` does; spare it Python's last flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    except (DispatchError, ImportError, MismatchError, OSError, PluginError, ValueError) as error:
        print(f"opdeck {arguments.command}: {error}", file=sys.stderr)
        return 1
    return 0 if succeeded else 1
