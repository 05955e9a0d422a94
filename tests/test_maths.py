"""The functions of pyx/simd/maths.h, compiled alone, against NumPy in higher precision."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from opdeck.cpu import builds

FUNCTIONS = ["exp", "expm1", "log", "log1p", "sigmoid", "tanh"]
FLAGS = {
    "baseline": [],
    "neon": ["-DOPDECK_NEON"],
    "avx2": ["-march=x86-64-v3"],
    "avx512": ["-march=x86-64-v4"],
}
SOURCE = '#include "simd/maths.h"\n' + "".join(
    f"void apply_{name}(const real *x, real *y, ptrdiff_t count) {{"
    f"  for (ptrdiff_t i = 0; i < count; i += LANES)"
    f"    store_reals_some(y + i, vec_{name}(load_reals_some(x + i, count - i)), count - i);"
    f"}}\n"
    for name in FUNCTIONS
)

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture(scope="module", params=builds.runtime.supported_builds())
def build(request):
    return request.param


@pytest.fixture(scope="module", params=[np.float32, np.float64])
def dtype(request):
    return request.param


@pytest.fixture(scope="module")
def apply(build, dtype, tmp_path_factory):
    path = tmp_path_factory.mktemp("maths") / "maths.so"
    command = ["cc", "-O1", "-shared", "-fPIC", "-ffp-contract=off", *FLAGS[build], "-o", path]
    command += [
        f"-DOPDECK_REAL_BITS={np.finfo(dtype).bits}",
        "-I",
        Path(__file__).parents[1] / "pyx",
    ]
    subprocess.run([*command, "-xc", "-"], input=SOURCE, text=True, check=True)
    library = ctypes.CDLL(str(path))

    def call(name, x):
        y = np.empty_like(x)
        library[f"apply_{name}"](x.ctypes, y.ctypes, ctypes.c_ssize_t(x.size))
        return y

    return call


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def arguments(dtype, count=30_000):
    """Random bit patterns, edges, and the ranges where the functions bend or leave the normals."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    edges = np.array([0, 1, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal], dtype)
    ranges = [
        (-1, 1),
        (0, 3),
        (-40, 40),
        np.add(np.log(edges[[6, 5]]), [-2, 2]),
        np.add(np.log(info.max), [-2, 1]),
    ]
    spread = [rng.uniform(low, high, count).astype(dtype) for low, high in ranges]
    patterns = np.frombuffer(rng.bytes(count * info.bits // 8), dtype)
    return np.concatenate([*spread, patterns, spread[0] * info.tiny, edges, -edges])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_are_within_two_last_places_and_special_values_exact(apply, dtype, name):
    if np.finfo(np.longdouble).eps >= np.finfo(dtype).eps:
        pytest.skip("needs a wider type to compare with")
    with np.errstate(all="ignore"):
        x = arguments(dtype)
        exact = (sigmoid if name == "sigmoid" else getattr(np, name))(x.astype(np.longdouble))
        rounded, actual = exact.astype(dtype), apply(name, x)
        special = ~np.isfinite(rounded) | (exact == 0)
        errors = np.abs(actual - exact) / np.spacing(np.abs(rounded))
    assert errors[~special].max() <= 2
    np.testing.assert_array_equal(actual[special], rounded[special])
    assert (np.signbit(actual) == np.signbit(rounded))[~np.isnan(rounded)].all()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_lane_does_not_depend_on_its_neighbours(apply, dtype, name):
    x = np.random.default_rng(0).uniform(-87, 87, 4096).astype(dtype)
    x = np.abs(x) if name.startswith("log") else x
    among_nans = np.stack([x, np.full_like(x, np.nan)], axis=1).ravel()
    np.testing.assert_array_equal(apply(name, among_nans)[::2], apply(name, x))
