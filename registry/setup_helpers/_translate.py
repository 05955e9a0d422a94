"""Runs Cython once for each argument, which holds a whole command line.

Starting Cython takes several times as long as translating a file, so one process takes many.
"""

import shlex
import sys

from Cython.Compiler import CmdLine, Main

if __name__ == "__main__":
    for line in sys.argv[1:]:
        options, sources = CmdLine.parse_command_line(shlex.split(line))
        if Main.compile(sources, options).num_errors:
            sys.exit(f"cython {line} failed")
