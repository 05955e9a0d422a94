"""The fixtures and helpers that the tests share."""

import os
import subprocess
import sys
import textwrap
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.configuration import set_hypothesis_home_dir

import opdeck
from opdeck import registry
from opdeck.core import catalogue
from opdeck.core.backend import backends
from opdeck.core.op import ops as op_catalogue
from opdeck.cpu import builds
from opdeck.lowering import import_families
from opdeck.testing.emulator import compiler

import_families("opdeck.cpu")  # Some tests list or replace its kernels.

SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")
EMULATES = compiler.obstacle() is None and not SANITIZED
BACKENDS = ("reference", "cython", *["cuda-emulated"] * EMULATES)
"""The back ends that the fixtures `ops` and `kernels` run a test on. All take NumPy arrays."""

BUILDS = builds.runnable_builds()
DTYPES = (np.float16, np.float32, np.float64)
BUILT_IN = tuple(opdeck.ops.__all__)
ALIGNS = ("roi_average_align", "roi_max_align")
ROI_POOLS = ("roi_average_pool", "roi_max_pool")
REGIONS = ALIGNS + ROI_POOLS

needs_threads = pytest.mark.skipif(not builds.runtime.HAS_THREADS, reason="built without threads")

settings.register_profile(
    "opdeck",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    # Examples can share a fixture, as none changes it; and no test may depend on the clock.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("opdeck")
set_hypothesis_home_dir(Path(__file__).parents[1] / ".pytest_cache" / "hypothesis")


# Ops and builds


class Pinned:
    """Every op, by attribute or by key, pinned to one back end."""

    def __init__(self, backend):
        self.backend = backend

    def __getitem__(self, name):
        return registry.get(name, backend=self.backend)

    def __getattr__(self, name):
        if name not in registry.names():
            raise AttributeError(name)
        return self[name]


def _on_every_build(names):
    return [
        pytest.param((backend, build), id=build or backend)
        for backend in names
        for build in (BUILDS if backend == "cython" else [None])
    ]


def _select(request, build):
    builds.select_build(build)
    request.addfinalizer(lambda: builds.select_build(os.environ.get("OPDECK_CPU") or None))


@pytest.fixture(params=BUILDS)
def build(request):
    """Run a test on each CPU build that this machine can run."""
    _select(request, request.param)
    return request.param


@pytest.fixture(params=_on_every_build(BACKENDS))
def ops(request):
    """Run a test with the ops pinned to each back end, and for "cython" to each build."""
    backend, build = request.param
    _select(request, build)
    return Pinned(backend)


@pytest.fixture(params=_on_every_build(name for name in BACKENDS if name != "reference"))
def kernels(request):
    """Like `ops`, without the reference: for tests that hold a kernel to it."""
    backend, build = request.param
    _select(request, build)
    return Pinned(backend)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def thread_count():
    """Let a test set the number of threads."""
    before = opdeck.get_num_threads()
    yield
    opdeck.set_num_threads(before)


# Declarations and plugins


def _forget_entry_points():
    catalogue._installed.cache_clear()
    op_catalogue._entries = backends._entries = None
    backends.changed()


@pytest.fixture
def catalogues(monkeypatch):
    """Let a test declare ops and back ends, which are gone after it."""
    for kind in (op_catalogue, backends):
        declared = {name: dict(claims) for name, claims in kind._declared.items()}
        monkeypatch.setattr(kind, "_declared", declared)
        monkeypatch.setattr(kind, "_failures", {})
    yield
    backends.changed()


@pytest.fixture
def built_in(catalogues, monkeypatch):
    """Give a decorator that makes a reference count as opdeck's, as a later release's would.

    Such ops, their kernels on "cython" and a built-in back end "own" are gone after the test.
    """
    monkeypatch.setattr(op_catalogue, "_built_in", dict(op_catalogue._built_in))
    monkeypatch.setattr(builds.backend, "_kernels", dict(builds.backend._kernels))

    def adopt(function):
        function.__module__ = "opdeck.ops.later"
        return function

    yield adopt
    backends._built_in.pop("own", None)


@pytest.fixture
def later_op(built_in):
    """A built-in op whose name is not reserved. It triples, where plugins' of its name double."""

    @opdeck.op(outputs=lambda x: x, samples=lambda rng: [{"x": rng.random(5)}], elementwise=True)
    @built_in
    def enlarge(x):
        return 3 * x

    @enlarge.backward(wrt="x")
    @built_in
    def enlarge_backward(dy, x):
        return 3 * dy

    builds.backend.kernel("enlarge")(lambda x, *, out: np.copyto(out, 3 * x))
    builds.backend.kernel("enlarge_backward")(lambda dy, x, *, out: np.copyto(out, 3 * dy))
    return enlarge


NAMESAKE = """
@opdeck.op(outputs=lambda x: x, samples=lambda rng: [{"x": rng.random(5)}], elementwise=True)
def enlarge(x):
    return 2 * x

@enlarge.backward(wrt="x")
def enlarge_backward(dy, x):
    return 2 * dy
"""
"""The source of a plugin that has an op with the name of `later_op`."""


@pytest.fixture
def install(catalogues, tmp_path, monkeypatch):
    """Give `install(package, source, ops=, backends=)`, which adds a one-module plugin."""
    site = tmp_path / "site"
    site.mkdir()

    def install_plugin(package, source, **groups):
        (site / f"{package}.py").write_text(f"import opdeck\n{textwrap.dedent(source)}")
        info = site / f"{package}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        lines = []
        for group, names in groups.items():
            lines += [f"[opdeck.{group}]", *(f"{name} = {package}:{name}" for name in names)]
        (info / "entry_points.txt").write_text("\n".join(lines))
        monkeypatch.syspath_prepend(site)
        _forget_entry_points()
        return site

    yield install_plugin
    for module in site.glob("*.py"):
        sys.modules.pop(module.stem, None)
    _forget_entry_points()


# Helpers


def python(*arguments, **variables):
    """Run a new interpreter, in which only `variables` steer opdeck, and return its output."""
    inherited = {k: v for k, v in os.environ.items() if k not in ("OMP_NUM_THREADS", "OPDECK_CPU")}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=inherited | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def to_last(array):
    """Copy `(N, C, *spatial)` to `(N, *spatial, C)`."""
    return np.ascontiguousarray(np.moveaxis(array, 1, -1))


def gradient(op, *arrays, dy=None, **options):
    """Return the gradient of an op's first argument, by default for a `dy` of ones."""
    y, pullback = op.vjp(*arrays, **options)
    return pullback(np.ones_like(y) if dy is None else dy)[0]


def assert_alike(actual, expected, **options):
    """Like `assert_allclose(..., strict=True)`, which NumPy 1.26 lacks."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, **options)


def assert_adjoint(op, x, *arrays, **options):
    """Hold an op that is linear in `x`, at least for fixed winners, to `<Ax, dy> = <x, A'dy>`."""
    y, pullback = op.vjp(x, *arrays, **options)
    dy = np.random.default_rng(1).standard_normal(y.shape)
    assert np.sum(y * dy) == pytest.approx(np.sum(x * pullback(dy)[0]), rel=1e-9, abs=1e-9)


def assert_refused(op, arguments, error, message):
    """Require an error that starts with the op's name and `message`, and an untouched `out`."""
    out = np.full((1, 1, 2, 2), 7.0)
    with pytest.raises(error, match=f"^{op.name}: {message}"):
        op(**arguments, out=out)
    assert (out == 7).all()


def peak_of(call):
    """Return the most bytes that a call allocates, the kernels' scratch included."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
