"""The first release's public names, parameters and commands: there may be more, but never less."""

import json
import re

import numpy as np
import pytest

import opdeck
import opdeck.testing
from opdeck import registry

from ..conftest import python
from .conftest import assert_surface_kept, surface

MODULES = [
    "opdeck",
    "opdeck.ops",
    "opdeck.testing",
    "opdeck.compat.brainstorm",
    "opdeck.compat.chainer",
]

# The switches, the flags that take a value, and the positional arguments.
COMMANDS = {
    "list": (["--json"], [], ""),
    "info": ([], [], "OP"),
    "check": (["--json"], ["--backend"], "[OP ...]"),
    "bench": ([], ["--backend"], "[OP ...]"),
    "doctor": (["--json"], [], ""),
    "demo": ([], ["--box", "--output"], "[PHOTO]"),
}


@pytest.mark.parametrize("module", MODULES)
def test_names_keep_their_parameters_order_and_defaults(module):
    assert_surface_kept(module)


def test_the_registry_finds_each_op_by_its_name():
    names = surface("opdeck.ops")
    assert len(names) == 58
    assert set(names) <= set(registry.names())
    for name in names:
        assert registry.get(name) is getattr(opdeck.ops, name)


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("Decline", Exception),
        ("DispatchError", RuntimeError),
        ("MismatchError", AssertionError),
        ("PluginError", RuntimeError),
        ("UnknownNameError", KeyError),
        ("UnknownNameError", ValueError),
    ],
)
def test_exceptions_keep_their_bases(name, base):
    assert issubclass(getattr(opdeck, name), base)


def test_objects_keep_their_attributes():
    op = registry.get("relu", backend="reference")
    assert (op.name, op.device, op.backend) == ("relu", "cpu", "reference")

    spec = opdeck.Spec([2, 3], "float32")
    assert (spec.shape, spec.dtype, spec.ndim, spec.size) == ((2, 3), np.float32, 2, 6)

    explanation = registry.explain("relu", [1.0])
    assert (explanation.op, explanation.backend) == ("relu", "cython")
    assert isinstance(explanation.reasons["reference"], str)

    report = opdeck.testing.check("relu", "cython")
    assert isinstance(report, opdeck.testing.Report)
    assert (report.op, report.backend, report.backward) == ("relu", "cython", "cython")
    assert report.passed > report.declined == 0


def test_huffman_tree_builds_the_tree_that_stored_weights_were_trained_for():
    paths, codes, begins = (part.tolist() for part in opdeck.huffman_tree([5, 1, 2]))
    assert (paths, codes, begins) == ([0, 0, 1, 0, 1], [-1, 1, 1, 1, -1], [0, 1, 3, 5])


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_arguments(command):
    switches, flags, positional = COMMANDS[command]
    usage = python("-m", "opdeck", command, "--help", COLUMNS=1000).splitlines()[0]
    for switch in switches:
        assert re.search(rf"[\[ ]{switch}(\]| \|)", usage)
    for flag in flags:
        assert re.search(rf"[\[ ]{flag} \w", usage)
    without_flags = re.sub(r" \[-(?:[^\[\]]|\[[^\]]*\])*\]", "", usage)
    kept = re.escape(f"opdeck {command} {positional}".strip())
    assert re.search(rf"{kept}( \[[^\]]*\])*$", without_flags)


def test_the_version_flag_prints_the_version():
    assert python("-m", "opdeck", "--version") == f"opdeck {opdeck.__version__}"


@pytest.mark.parametrize(
    ("command", "keys", "row_keys"),
    [
        ("list", "ops", "name origin backends"),
        ("check relu", "ok results", "ok op backend passed declined backward"),
        ("doctor", "ok findings", "topic status detail remedy"),
    ],
)
def test_json_output_keeps_its_keys(command, keys, row_keys):
    printed = json.loads(python("-m", "opdeck", *command.split(), "--json"))
    assert set(keys.split()) <= printed.keys()
    assert set(row_keys.split()) <= printed[keys.split()[-1]][0].keys()
