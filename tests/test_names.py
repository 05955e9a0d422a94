"""Whose op a name means, once a later release builds in a name that a plugin already has."""

import pickle

import numpy as np
import pytest

import opdeck
from opdeck import DispatchError, PluginError, UnknownNameError, registry
from opdeck._reserved import RESERVED_OPS
from opdeck.cli import main

from .conftest import BUILT_IN, NAMESAKE

ONE = np.ones(1)


@pytest.fixture
def namesake(later_op, install):
    """Give a function that installs the plugin, and returns its op."""

    def install_namesake(source=NAMESAKE):
        install("namesake", source, ops=["enlarge"])
        return registry.get("enlarge")

    return install_namesake


def declare(name):
    def reference(x):
        return 2 * x

    reference.__name__ = name
    return opdeck.op(outputs=lambda x: x)(reference)


def test_the_first_releases_names_are_reserved_and_built_in():
    assert len(set(RESERVED_OPS)) == 58
    assert set(RESERVED_OPS) <= set(BUILT_IN)


@pytest.mark.parametrize("name", ["relu", "relu_backward", "nms_backward", "opdeck.new"])
def test_a_reserved_name_cannot_be_declared(catalogues, name):
    with pytest.raises(PluginError, match=f"cannot take the name of the built-in op {name}"):
        declare(name)


def test_the_prefix_finds_every_built_in_op_and_no_other(catalogues):
    for name in BUILT_IN:
        assert registry.get(f"opdeck.{name}") is getattr(opdeck.ops, name)
    assert registry.get("opdeck.relu_backward") is registry.get("relu_backward")
    declare("double")
    for name in ("opdeck.double", "plugin.relu"):
        with pytest.raises(UnknownNameError, match="there is no op"):
            registry.get(name)


def test_a_later_name_is_the_built_ins_until_a_plugin_has_it(later_op, namesake):
    assert registry.get("enlarge") is later_op
    assert [name for name in registry.names() if name.endswith("enlarge")] == ["enlarge"]
    assert namesake()(ONE) == 2
    assert registry.get("opdeck.enlarge") is later_op
    assert {"enlarge", "opdeck.enlarge", "opdeck.enlarge_backward"} <= set(registry.names())


def test_a_program_can_take_a_later_name_and_its_backward_op_goes_with_it(later_op):
    assert declare("enlarge") is registry.get("enlarge")
    with pytest.raises(UnknownNameError, match="there is no op 'enlarge_backward'"):
        registry.get("enlarge_backward")
    assert registry.get("opdeck.enlarge_backward")(ONE, ONE) == 3


def test_a_broken_plugin_is_not_replaced_by_the_built_in(later_op, namesake):
    with pytest.raises(PluginError, match=r"enlarge from namesake 1\.0 cannot be loaded"):
        namesake("1 / 0")
    assert registry.get("opdeck.enlarge")(ONE) == 3


def test_each_has_its_own_gradient(later_op, namesake):
    theirs = namesake()
    assert [op.vjp(ONE)[1](ONE)[0] for op in (later_op, theirs)] == [3, 2]
    assert registry.get("enlarge_backward")(ONE, ONE) == 2


def test_a_later_built_ins_gradient_cannot_be_taken_over(later_op):
    with pytest.raises(PluginError, match="cannot declare the built-in op enlarge_backward"):
        later_op.backward(wrt="x")(lambda dy, x: 0 * dy)
    assert later_op.vjp(ONE)[1](ONE)[0] == 3


def test_a_built_ins_pickle_is_unmoved_by_a_plugin(later_op, namesake):
    ours = [later_op, registry.get("enlarge_backward"), registry.get("enlarge", "cpu")]
    pickled = pickle.dumps(ours)
    theirs = namesake()
    assert pickle.loads(pickled) == ours
    assert pickle.loads(pickle.dumps([*ours, theirs])) == [*ours, theirs]


def test_a_plugins_pickle_never_loads_as_the_built_in(later_op):
    pickled = pickle.dumps(declare("enlarge"))
    del opdeck.core.op.ops._declared["enlarge"]
    assert registry.get("enlarge") is later_op
    with pytest.raises(UnknownNameError, match="no op 'enlarge' of a plugin or a program"):
        pickle.loads(pickled)


def test_a_built_in_kernel_never_runs_a_plugins_op(namesake):
    namesake()
    explanation = registry.explain("enlarge", ONE)
    assert explanation.backend == "reference"
    assert explanation.reasons["cython"].startswith("its kernel is for the built-in enlarge")
    with pytest.raises(DispatchError, match="pinned to cython"):
        registry.get("enlarge", backend="cython")(ONE)


@pytest.mark.parametrize("api", [1, 2])
def test_a_plugins_kernel_runs_a_later_built_in_only_by_the_prefix(later_op, namesake, api):
    backend = opdeck.Backend("theirs", device="cpu", api=api)
    backend.kernel("enlarge")(lambda x, *, out: out.fill(7))
    with registry.prefer("theirs"):
        assert later_op(ONE) == 3
        assert "not for opdeck.enlarge" in registry.explain("enlarge", ONE).reasons["theirs"]
        plugins_op = namesake()
        assert (later_op(ONE), plugins_op(ONE)) == (3, 7)
        backend.kernel("opdeck.enlarge")(lambda x, *, out: out.fill(8))
        backend.kernel("opdeck.relu")(lambda x, *, out: out.fill(9))
        assert (later_op(ONE), plugins_op(ONE), opdeck.ops.relu(ONE)) == (8, 7, 9)


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("doctor", "note   plugins   enlarge is the op from namesake 1.0, and not the built-in"),
        ("list", "\nopdeck.enlarge "),
        ("info enlarge", "From: namesake 1.0"),
        ("info opdeck.enlarge", "From: opdeck"),
        ("check opdeck.enlarge", "ok    opdeck.enlarge on cython, backward on cython"),
        ("check enlarge", "ok    enlarge on reference, backward on reference"),
    ],
)
def test_the_commands_tell_the_two_apart(namesake, capsys, command, text):
    namesake()
    assert main(command.split()) == 0
    assert text in capsys.readouterr().out
