"""Installed plugins: ones that are sound, broken, clash or are too new."""

import importlib.metadata
import sys

import pytest

import opdeck
from opdeck import PluginError, registry

from .conftest import python


def op_source(name, api=1):
    return f"@opdeck.op(outputs=lambda x: x, api={api})\ndef {name}(x): return 2 * x\n"


def backend_source(name, api=1):
    return f"{name} = opdeck.Backend({name!r}, device='cpu', api={api})\n"


def built_ins_work():
    return opdeck.ops.max_pool([[[1, 2]]], kernel_size=2).item() == 2


def test_a_plugin_is_imported_only_when_its_op_is_asked_for(install):
    install("first", op_source("double"), ops=["double"])
    install("second", op_source("twice"), ops=["twice"])
    assert {"double", "twice"} <= set(registry.names())
    assert "first" not in sys.modules
    assert registry.get("double")([4.0]).item() == 8
    assert "second" not in sys.modules


def test_a_backward_op_is_found_through_its_ops_entry_point(install):
    backward = "@double.backward(wrt='x')\ndef double_backward(dy, x): return 2 * dy"
    install("first", op_source("double") + backward, ops=["double"])
    assert registry.get("double_backward")([4.0], [0.0]).item() == 8


def test_entry_points_are_scanned_once_and_not_for_built_ins(install, monkeypatch):
    install(
        "first", op_source("double") + backend_source("mine"), ops=["double"], backends=["mine"]
    )
    scans, scan = [], importlib.metadata.entry_points
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda: scans.append(1) or scan())
    assert built_ins_work()
    registry.get("unpool", backend="reference").vjp([[[1.0]]], kernel_size=2)
    assert not scans
    registry.names()
    registry.get("double", backend="mine")
    assert len(scans) == 1


def test_importing_opdeck_loads_no_extra():
    loaded = set(python("-c", "import sys, opdeck; print(*sys.modules)").split())
    assert not loaded & {"cupy", "dask", "matplotlib", "ml_dtypes", "onnx", "torch", "tqdm"}


EACH_FAMILY_ALONE = """
import sys, opdeck
from opdeck.lowering import FAMILIES

opdeck.ops.max_pool([[[1.0, 2.0]]], kernel_size=2)
print(*(family for family in FAMILIES if f"opdeck.cpu.{family}" in sys.modules))
for name in opdeck.ops.__all__:
    definition = getattr(opdeck.ops, name)._definition
    for each in filter(None, [definition.gradient and definition.gradient.backward, definition]):
        opdeck.cpu.builds.backend._kernels.clear()
        for module in [m for m in sys.modules if m.split(".")[:2] == ["opdeck", "cpu"]]:
            if set(module.split(".")[2:3]) & set(FAMILIES):
                del sys.modules[module]
        assert opdeck.cpu.builds.backend._offers(each), each.name
"""


def test_an_op_finds_its_kernel_by_importing_only_its_own_family():
    assert python("-c", EACH_FAMILY_ALONE) == "pooling"


def test_another_plugins_kernel_serves_an_op_that_has_no_other(install):
    kernel = "mine.kernel('double')(lambda x, *, out: out.fill(7))"
    install("first", op_source("double"), ops=["double"])
    install("second", backend_source("mine") + kernel, backends=["mine"])
    assert registry.get("double")([1.0]).item() == 7


@pytest.mark.parametrize(
    ("source", "cause", "message"),
    [
        ("import a_missing_module", ImportError, "a_missing_module"),
        ("def (", SyntaxError, ""),
        ("raise SystemExit(3)", SystemExit, "3"),
        ("", AttributeError, "has no attribute 'bad'"),
        ("bad = 5", TypeError, "broken:bad is no (op|back end) called bad"),
        (op_source("bad", api=99), PluginError, "plugin API 99, but .* upgrade opdeck"),
        (backend_source("bad", api=99), PluginError, "plugin API 99, but .* upgrade opdeck"),
    ],
)
def test_a_broken_plugin_fails_by_name_and_harms_nothing_else(install, source, cause, message):
    install("broken", source, ops=["bad"], backends=["bad"])
    install("sound", op_source("double"), ops=["double"])
    for ask in (registry.get, registry.prefer, registry.get):
        with pytest.raises(PluginError, match=f"bad from broken 1.0 .*{message}") as caught:
            ask("bad")
        assert isinstance(caught.value.__cause__, cause)
    assert built_ins_work()
    assert registry.get("double")([4.0]).item() == 8
    assert "cannot be loaded" in registry.explain("double", [4.0]).reasons["bad"]


@pytest.mark.parametrize(
    ("group", "source", "ask"),
    [("ops", op_source, registry.get), ("backends", backend_source, registry.prefer)],
)
def test_two_claims_to_a_name_are_an_error_that_names_both(install, group, source, ask):
    for package in ("first", "second"):
        install(package, source("same"), **{group: ["same"]})
    install("third", op_source("double"), ops=["double"])
    assert registry.get("double")([4.0]).item() == 8
    with pytest.raises(PluginError, match=r"same is claimed by first 1\.0 and second 1\.0"):
        ask("same")


def test_a_plugin_cannot_take_a_built_ins_name(install):
    install("greedy", op_source("max_pool") + op_source("other"), ops=["max_pool", "other"])
    with pytest.raises(PluginError, match=r"greedy 1\.0 .* name of the built-in op max_pool"):
        registry.get("other")
    assert registry.get("max_pool") is opdeck.ops.max_pool
    assert built_ins_work()
