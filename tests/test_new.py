"""`opdeck new`, and the plugins that `opdeck.setup_helpers` builds: its own, and the example."""

import json
import shutil
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import pytest

from opdeck.cli import main

from .conftest import EMULATES, python

EXAMPLE = Path(__file__).parents[1] / "examples" / "plugin"

if version("Cython").startswith("0."):
    pytest.skip("this is Brainstorm's environment, with old build tools", allow_module_level=True)

kernel_extensions = import_module("opdeck.setup_helpers").kernel_extensions


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def installed(source):
    """Have pip build a plugin, and return the variables with which Python finds it."""
    site = Path("site").resolve()
    offline = ("--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check")
    python("-m", "pip", "install", *offline, "--target", site, source, OPDECK_BUILDS="native")
    return {"PYTHONPATH": site}


def passed(folder, variables):
    """Run a plugin's tests, and list those that pass."""
    lines = python("-m", "pytest", "-q", "-rp", folder, **variables).splitlines()
    return [line.partition("::")[2] for line in lines if line.startswith("PASSED")]


def test_a_new_plugin_builds_and_passes_its_tests_and_the_kit():
    assert main(["new", "soft_cap"]) == 0
    variables = installed("./soft_cap")
    backends = ["soft_cap-cpu", *["cuda-emulated"] * EMULATES]
    cases = ["reference-gradient", "soft_cap-cpu-workload"]
    cases += [f"{backend}-sample{n}" for backend in backends for n in range(4)]
    expected = {f"test_kernels_match_the_reference[{case}]" for case in cases}
    assert expected < set(passed("soft_cap/tests", variables))
    printed = python("-m", "opdeck", "check", "soft_cap", **variables)
    assert printed.startswith("ok    soft_cap on soft_cap-cpu, backward on soft_cap-cpu")


USE_THE_EXAMPLE = """
import json, pickle, sys
from opdeck import registry

name = "cosine_similarity"
found = {"listed": name in registry.names(), "imported": "opdeck_example" in sys.modules}
op = pickle.loads(pickle.dumps(registry.get(name)))
y, pullback = op.vjp([[3.0, 4.0]], [[1.0, 0.0]], eps=0)
found["y"], found["db"] = y.tolist(), pullback([1.0])[1][0].tolist()

x = [[[[1, 2, 3], [4, 9, 6], [7, 8, 5]]]]
found["pooled"] = registry.get("max_pool", backend="fast")(x, kernel_size=2).item()
with registry.prefer("fast"):
    found["chosen"] = [registry.explain("max_pool", x, kernel_size=k).backend for k in (2, 3)]
print(json.dumps(found))
"""


def test_the_examples_op_and_kernels_are_found_run_and_checked():
    variables = installed(f"./{shutil.copytree(EXAMPLE, 'plugin')}")
    assert json.loads(python("-c", USE_THE_EXAMPLE, **variables)) == {
        "listed": True,
        "imported": False,
        "y": pytest.approx([0.6]),
        "db": pytest.approx([0, 0.8]),
        "pooled": 9,
        "chosen": ["fast", "cython"],
    }
    tests = passed("plugin/tests", variables)
    assert "test_cosine_similarity[fast-workload]" in tests
    assert ("test_cosine_similarity[cuda-emulated-sample1]" in tests) == EMULATES
    assert any(test.startswith("test_max_pool[fast-") for test in tests)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((name, "cannot name an op") for name in ("my-op", "2d", "", "../up", "class", "é", "_a")),
        ("mine_backward", "kept for an op's gradient"),
        ("max_pool", "taken by an op from opdeck"),
        ("grid_sample", "taken by an op from opdeck"),
        ("double", "taken by an op from first 1.0"),
        ("np", "own code needs it"),
        ("float", "own code needs it"),
    ],
)
def test_a_name_that_is_taken_or_no_identifier_is_refused(install, tmp_path, capsys, name, message):
    site = install("first", "", ops=["double"])
    assert main(["new", name]) == 1
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [site]


@pytest.mark.parametrize("existing", ["mine", "mine/src", "mine/tests/test_mine.py"])
def test_nothing_is_written_if_a_file_is_in_the_way(tmp_path, capsys, existing):
    Path(existing).parent.mkdir(parents=True, exist_ok=True)
    Path(existing).write_text("kept")
    assert main(["new", "mine"]) == 1
    assert f"{Path(existing)} exists already" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["kept"]


ENTRY_POINT = "cdef public void f(Call* call, int threads) noexcept nogil:\n    pass\n"


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        ("a.pyx", f"cdef double SCALE = 2\n{ENTRY_POINT}", "sets SCALE outside a function"),
        ("a.pyx", "cdef public void f(int threads):\n    pass\n", "write an entry point as"),
        ("a.pyx", f"cdef:\n    int n\n    double SCALE = 2\n{ENTRY_POINT}", "sets SCALE outside"),
        ("a.pyx", ENTRY_POINT.replace("int", "real cap, int"), "cap is a real, but must be"),
        ("a.pyx", ENTRY_POINT.replace("int threads", "Array x"), "must be `int threads`"),
        ("a.pyx", "cdef inline int g(\n    int a\n) nogil:\n    return a\n", "must mark g as"),
        ("a.pyx", f"{ENTRY_POINT}    with gil:\n        print()\n", "has `with gil`"),
        ("a.pyx", "", "has no `cdef public void"),
        ("a.c", ENTRY_POINT, "must be a .pyx file"),
    ],
)
def test_a_file_that_cannot_be_kernels_is_refused(path, text, message):
    Path(path).write_text(text)
    with pytest.raises(ValueError, match=message):
        kernel_extensions("mine.kernels", [path])


def test_a_file_gets_only_the_dtypes_that_it_names(monkeypatch):
    monkeypatch.setenv("OPDECK_BUILDS", "baseline")
    Path("a.pyx").write_text(f"# dtypes: float64\n{ENTRY_POINT}")
    assert [e.name for e in kernel_extensions("mine.k", ["a.pyx"])] == ["mine.k_baseline_float64"]
