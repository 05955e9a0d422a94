"""A plugin gets the calls, options and trials of the API that it was written for."""

import json
import pickle

import numpy as np
import pytest
from ml_dtypes import bfloat16

import opdeck
from opdeck import DispatchError, registry
from opdeck.cli import main
from opdeck.core.additions import added
from opdeck.cpu import builds
from opdeck.testing import Report, check

from .conftest import EMULATES

X, GAMMA, LABELS = np.ones((2, 3)), np.ones(3), np.arange(2)
BRAIN = X.astype(bfloat16)


def normalise(x, stride, padding):
    return {"stride": tuple(np.broadcast_to(stride, 2).tolist()), "padding": int(padding != 0)}


def sample(rng, **options):
    return {"x": rng.random((2, 3)), "gamma": rng.random(3), "labels": LABELS} | options


@pytest.fixture
def grown(built_in):
    """A built-in op that gained every kind of addition with API 2."""

    @opdeck.op(
        outputs=lambda x: x,
        check=normalise,
        roles={"labels": "index"},
        varying={"rate": lambda _, value: float(value)},
        samples=lambda rng: [sample(rng)],
    )
    @added(
        api=2,
        arguments=("mask", "stride", "rate"),
        floats="labels",
        nullable="gamma",
        cases={
            "3-D x": lambda x: x.ndim == 3,
            'padding="same"': lambda given: isinstance(given["padding"], str),
        },
        samples=lambda rng: [sample(rng, stride=2)],
    )
    @built_in
    def grown(x, gamma, labels=None, mask=None, *, padding=0, stride=1, rate=0.0):
        return 2 * x

    @grown.backward(wrt="x")
    @built_in
    def grown_backward(dy, x, gamma, labels, mask):
        return 2 * dy

    for name in ("grown", "grown_backward"):
        builds.backend.kernel(name)(lambda first, *_, out, **__: np.copyto(out, 2 * first))
    return grown


@pytest.fixture
def calls(grown):
    """Give `grown` kernels that spell out API 1's arguments, on "old", and list what they get."""
    backend, seen = opdeck.Backend("old", device="cpu", api=1), []

    @backend.kernel("opdeck.grown")
    def _(x, gamma, labels, *, out, padding):
        seen.append(("forward", labels.dtype.name, padding))
        out[...] = 2 * x

    @backend.kernel("opdeck.grown_backward")
    def _(dy, x, gamma, labels, *, out, padding):
        seen.append(("backward", labels.dtype.name, padding))
        out[...] = 2 * dy

    return seen


def both_ways(op, **changes):
    y, pullback = op.vjp(**{"x": X, "gamma": GAMMA, "labels": LABELS} | changes)
    assert (y == 2).all()
    assert (pullback(y)[0] == 4).all()


# Options, values, ranks and dtypes


@pytest.mark.parametrize(
    "defaults", [{}, {"stride": 1, "mask": None}, {"stride": [1, 1]}, {"rate": np.int8(0)}]
)
def test_an_old_kernel_gets_exactly_its_own_arguments(grown, calls, defaults):
    with registry.prefer("old"):
        both_ways(grown, labels=LABELS.astype(np.uint8), padding=1, **defaults)
    assert calls == [("forward", "int32", 1), ("backward", "int32", 1)]


NOVELTIES = {
    "stride": {"stride": 2},
    "rate": {"rate": 0.5},
    "mask": {"mask": X},
    "floating-point labels": {"labels": X},
    "3-D x": {"x": X[None]},
    "None for gamma": {"gamma": None},
    'padding="same"': {"padding": "same"},
    "bfloat16": {"gamma": BRAIN[0]},  # The kernel would get it as float64.
}


@pytest.mark.parametrize("feature", NOVELTIES)
def test_an_old_kernel_is_passed_over_for_what_its_version_refused(grown, calls, feature):
    arguments = {"x": X, "gamma": GAMMA, "labels": LABELS} | NOVELTIES[feature]
    reason = f"it was written for plugin API 1, and {feature} came with API 2"
    with registry.prefer("old"):
        both_ways(grown)  # Its plans must not serve the other calls.
        calls.clear()
        both_ways(grown, **arguments)
        explanation = registry.explain("grown", **arguments)
    assert (explanation.backend, calls) == ("cython", [])
    assert explanation.reasons["old"].endswith(reason)
    with pytest.raises(DispatchError, match=f"^grown.* old.*{reason}"):
        registry.get("grown", backend="old")(**arguments)


def test_a_call_that_passed_an_old_kernel_over_does_not_decide_for_other_shapes(grown, calls):
    with registry.prefer("old"):
        grown(np.ones((2, 2, 3)), GAMMA, LABELS)
        grown(X, GAMMA, LABELS)
    assert calls == [("forward", "int64", 0)]


def test_a_current_kernel_gets_every_argument(grown):
    seen = []

    @opdeck.Backend("new", device="cpu", api=2).kernel("opdeck.grown")
    def _(x, gamma, labels, mask, *, out, **options):
        seen.append((labels.dtype, options))

    for labels in (np.float16([0.5]), []):
        registry.get("grown", backend="new")(X, None, labels, stride=2)
    options = {"padding": 0, "stride": (2, 2), "rate": 0.0}
    assert seen == [(np.float16, options), (np.int64, options)]


def test_with_no_other_kernel_the_error_says_why_the_old_one_was_passed_over(built_in):
    @opdeck.op(outputs=lambda x: x)
    @built_in
    def lonely(x):
        return x

    opdeck.Backend("old", device="cpu", api=1).kernel("opdeck.lonely")(lambda x, *, out: None)
    with pytest.raises(DispatchError, match=r"no cpu kernel .* old was passed over: .* bfloat16"):
        lonely(BRAIN)


@pytest.mark.skipif(not EMULATES, reason="the emulator cannot run here")
def test_the_emulator_passes_over_an_old_cuda_kernel_as_a_gpu_would(catalogues):
    opdeck.Backend("old", device="cuda", api=1).kernel("relu")(lambda x, *, out: out.fill(7))
    opdeck.Backend("new", device="cuda", api=2).kernel("relu")(lambda x, *, out: out.fill(8))
    relu = registry.get("relu", backend="cuda-emulated")
    with registry.prefer("new"), registry.prefer("old"):
        assert (relu(X)[0, 0], relu(BRAIN)[0, 0]) == (7, 8)


@pytest.mark.skipif(not EMULATES, reason="the emulator cannot run here")
def test_the_emulator_is_as_old_as_the_only_kernel_that_it_has(catalogues):
    double = doubling(api=2)
    old = opdeck.Backend("old", device="cuda", api=1)
    old.kernel("double")(lambda x, *, out: np.add(x, x, out=out))
    assert "bfloat16 came with API 2" in registry.explain("double", BRAIN).reasons["cuda-emulated"]
    assert check(double, "cuda-emulated") == Report("double", "cuda-emulated", 6, 0, None)


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ({"api": 1}, "api is 1, but must be from 2"),
        ({"api": 99}, "api is 99, but must be from 2"),
        ({"api": 2, "arguments": "size"}, "size is added, so must be an optional argument"),
        ({"api": 2, "arguments": "other"}, "other is added, so must be an optional argument"),
        ({"api": 2, "floats": "x"}, "floats names 'x', whose role is not index"),
    ],
)
def test_a_bad_addition_is_refused(built_in, addition, message):
    with pytest.raises(ValueError, match=message):
        opdeck.op(outputs=lambda x: x)(added(**addition)(built_in(lambda x, *, size: x)))


# Plugins' own ops


def doubling(**settings):
    @opdeck.op(outputs=lambda x: x, samples=lambda rng: [{"x": rng.random(5)}], **settings)
    def double(x):
        return 2 * x

    @double.backward(wrt="x")
    def double_backward(dy, x):
        return 2 * dy

    return double


@pytest.mark.parametrize("settings", [{}, {"api": 1}, {"api": opdeck.API_VERSION}])
def test_an_op_of_the_first_release_refuses_bfloat16(catalogues, settings):
    double = doubling(**settings)
    message = "has dtype bfloat16, but must be float16, float32, float64, .* plugin API 1"
    with pytest.raises(TypeError, match=f"^double: x {message}"):
        double(BRAIN)
    with pytest.raises(TypeError, match=f"^double_backward: dy {message}"):
        double.vjp(X)[1](BRAIN)


def test_a_back_end_that_wrote_api_version_is_of_the_first_release(catalogues):
    double = doubling(api=2)
    backend = opdeck.Backend("lax", device="cpu", api=opdeck.API_VERSION)
    backend.kernel("double")(lambda x, *, out: out.fill(7))
    assert (double(X)[0, 0], double(BRAIN)[0, 0]) == (7, 2)


def test_api_version_is_otherwise_an_ordinary_number():
    assert (str(opdeck.API_VERSION), json.dumps(opdeck.API_VERSION)) == ("4", "4")
    assert b"opdeck" not in pickle.dumps(opdeck.API_VERSION)


# The kit


def test_the_kit_keeps_later_samples_and_dtypes_from_an_old_kernel(grown, calls):
    # One sample and an empty one, in three dtypes, forward and backward; then three in four.
    assert check(grown, "old") == Report("grown", "old", 12, 0, "old")
    assert check(grown) == Report("grown", "cython", 24, 0, "cython")


@pytest.mark.parametrize(("op_api", "backend_api", "cases"), [(1, 2, 6), (2, 1, 6), (2, 2, 8)])
def test_check_says_when_a_stricter_kit_exists(catalogues, capsys, op_api, backend_api, cases):
    doubling(api=op_api)
    backend = opdeck.Backend("mine", device="cpu", api=backend_api)
    backend.kernel("double")(lambda x, *, out: np.add(x, x, out=out))
    assert main(["check", "double", "--backend", "mine"]) == 0
    printed = capsys.readouterr().out
    assert f"double on mine: {cases} cases;" in printed
    assert ("a stricter kit exists" in printed) == (cases == 6)


# Gradients


def test_an_added_array_cannot_have_a_gradient(grown, built_in):
    with pytest.raises(ValueError, match="mask was added to a released op, so can have no grad"):
        grown.backward(wrt=("x", "mask"))(built_in(lambda dy, x, gamma, labels, mask: (dy, dy)))


# What each pullback of the first release returns, in order. No entry may change.
RELEASED_WRT = {
    "arctan2": "a b",
    "average_pool": "x",
    "batch_norm": "x gamma beta",
    "batch_renorm": "x gamma beta",
    "binarize": "x",
    "col2im": "col",
    "conv": "x weight bias",
    "conv_transpose": "x weight bias",
    "coo_matmul": "data b",
    "ctc_loss": "logits",
    "divide": "a b",
    "elu": "x",
    "embedding": "weight",
    "entropy": "p",
    "erfc": "x",
    "erfcx": "x",
    "eru": "x",
    "group_norm": "x gamma beta",
    "hierarchical_softmax": "x weight",
    "im2col": "x",
    "lerp": "p a b",
    "local_response_norm": "x",
    "log_softmax": "x",
    "lstm_cell": "c_prev gates",
    "max_pool": "x",
    "max_unpool": "x",
    "maximum": "a b",
    "minimum": "a b",
    "multiscale_roi_align": "levels",
    "negative_sampling": "x weight",
    "oru": "x",
    "pad_sequence": "sequences",
    "permutate": "x",
    "power": "a b",
    "quantize": "x",
    "relu": "x",
    "roi_average_align": "x",
    "roi_average_pool": "x",
    "roi_max_align": "x",
    "roi_max_pool": "x",
    "safe_log": "x",
    "shift": "x",
    "sigmoid": "x",
    "softmax": "x",
    "softmax_cross_entropy": "logits",
    "softplus": "x",
    "tanh": "x",
    "transpose_sequence": "sequences",
    "unpool": "x",
}


@pytest.mark.parametrize("name", RELEASED_WRT)
def test_a_released_ops_pullback_keeps_its_tuple(name):
    assert registry.get(name)._definition.gradient.wrt == tuple(RELEASED_WRT[name].split())


ROW = np.ones((1, 1, 2))


@pytest.mark.parametrize(
    ("name", "arguments", "addition"),
    [
        ("softmax_cross_entropy", {"logits": ROW, "labels": [[0, 0]]}, {"label_smoothing": 0.1}),
        ("softmax_cross_entropy", {"logits": ROW, "labels": [[0, 0]]}, {"labels": ROW}),
        ("conv", {"x": ROW, "weight": ROW}, {"padding": "same"}),
        ("im2col", {"x": ROW, "kernel_size": 2}, {"padding": "same"}),
        ("max_pool", {"x": ROW, "kernel_size": 2}, {"padding": "valid"}),
        ("average_pool", {"x": ROW, "kernel_size": 2}, {"padding": "valid"}),
        ("conv_transpose", {"x": ROW, "weight": ROW, "dilation": 2}, {"output_size": 5}),
    ],
)
def test_a_first_version_kernel_gets_no_call_that_was_refused(
    catalogues, name, arguments, addition
):
    opdeck.Backend("early", device="cpu", api=1).kernel(name)(lambda *_, out, **__: out.fill(7))
    pinned = registry.get(name, backend="early")
    assert (pinned(**arguments) == 7).all()
    with pytest.raises(opdeck.DispatchError, match="came with API 2"):
        pinned(**arguments | addition)
