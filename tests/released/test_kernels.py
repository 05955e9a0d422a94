"""A back end written for plugin API 1 is called as the first release called it."""

import inspect
from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opdeck
from opdeck import registry

from .conftest import surface
from .kernels import KERNELS

SIGNATURES = surface("opdeck.ops")
RNG = np.random.default_rng(0)


def data(*shape):
    return RNG.uniform(0.1, 0.9, shape)


def several(count, *shape):
    return list(data(count, *shape))


X, LABELS = data(2, 4, 6, 8), np.array([2, 0, 1])
REGIONS = [np.array([[0.0, 1, 5, 4], [2, 0, 7, 5]]), np.array([1, 0])]
LOGITS, LENGTHS = data(5, 2, 4), np.array([5, 4])
TREE = [np.int32([0, 0, 1, 0, 1]), np.int8([-1, 1, 1, 1, -1]), np.int64([0, 1, 3, 5])]

# The arrays of a call, and the options that have no default.
_CALLS = {
    "binarize elu entropy erfc erfcx local_response_norm log_softmax relu": ([X], {}),
    "safe_log shift sigmoid softmax softplus tanh": ([X], {}),
    "eru oru": ([X], {"r": 2}),
    "quantize": ([X], {"bits": 3}),
    "arctan2 divide maximum minimum power sgd": (several(2, 3, 5), {}),
    "adagrad lerp momentum_sgd nesterov_ag": (several(3, 3, 5), {}),
    "adadelta": (several(4, 3, 5), {}),
    "adam": (several(5, 3, 5), {"step": 3}),
    "average_pool im2col max_pool unpool": ([X], {"kernel_size": 2}),
    "max_unpool": ([X, RNG.integers(0, 81, X.shape)], {"output_size": 9}),
    "col2im": ([data(2, 3, 2, 2, 4, 4)], {"output_size": 5}),
    "conv conv_transpose": ([X, data(4, 4, 3, 2), data(4)], {}),
    "batch_norm": ([X, *several(4, 4)], {}),
    "batch_renorm": ([X, *several(4, 4)], {"rmax": 3.0, "dmax": 5.0}),
    "group_norm": ([X, *several(2, 4)], {"groups": 2}),
    "roi_average_align roi_average_pool roi_max_align roi_max_pool": (
        [X, *REGIONS],
        {"output_size": 2},
    ),
    "multiscale_roi_align": (
        [[X, data(2, 4, 3, 4)], *REGIONS],
        {"output_size": 2, "spatial_scales": (1.0, 0.5)},
    ),
    "nms": ([REGIONS[0], data(2), REGIONS[1]], {"iou_threshold": 0.5}),
    "embedding": ([LABELS, data(4, 5)], {}),
    "coo_matmul": ([data(3), LABELS, np.array([1, 3, 0]), data(4, 5)], {"num_rows": 3}),
    "softmax_cross_entropy": ([data(3, 4), LABELS, data(4)], {}),
    "negative_sampling": ([data(3, 5), RNG.integers(0, 4, (3, 2)), data(4, 5)], {}),
    "hierarchical_softmax": ([data(3, 5), LABELS, data(2, 5), *TREE], {}),
    "ctc_loss": ([LOGITS, np.array([[1, 2], [3, 1]]), LENGTHS, np.array([2, 1])], {}),
    "ctc_greedy_decode": ([LOGITS, LENGTHS], {}),
    "lstm_cell": ([data(3, 2), data(3, 8)], {}),
    "pad_sequence transpose_sequence": ([[data(3, 5), data(2, 5)]], {}),
    "permutate": ([data(3, 5), LABELS], {}),
    "inverse_permutation": ([LABELS], {}),
}
CALLS = {name: call for names, call in _CALLS.items() for name in names.split()}

# The options that reach a kernel in another form than they were given in, or default to.
_STEPS = {"stride": (1, 1), "padding": ((0, 0), (0, 0)), "dilation": (1, 1)}
_POOLING = _STEPS | {"kernel_size": (2, 2), "stride": (2, 2)}
_BINS = {"output_size": (2, 2)}
_ALIGNED = _BINS | {"sampling_ratio": (None, None)}
NORMALISED = {
    "average_pool": _POOLING,
    "col2im": _STEPS | {"output_size": (5, 5)},
    "conv": _STEPS,
    "conv_transpose": _STEPS | {"output_size": (8, 9)},
    "entropy": {"axis": 3},
    "im2col": _STEPS | {"kernel_size": (2, 2)},
    "log_softmax": {"axis": 3},
    "max_pool": _POOLING,
    "max_unpool": {"output_size": (9, 9)},
    "multiscale_roi_align": _ALIGNED,
    "pad_sequence": {"length": 3},
    "roi_average_align": _ALIGNED,
    "roi_average_pool": _BINS,
    "roi_max_align": _ALIGNED,
    "roi_max_pool": _BINS,
    "shift": {"kernel_size": (3, 3), "dilation": (1, 1)},
    "softmax": {"axis": 3},
    "unpool": _POOLING | {"output_size": (12, 16)},
}

# The arguments that have a gradient, where that is not the first alone.
WRT = {
    **dict.fromkeys(["arctan2", "divide", "maximum", "minimum", "power"], ("a", "b")),
    **dict.fromkeys(["batch_norm", "batch_renorm", "group_norm"], ("x", "gamma", "beta")),
    **dict.fromkeys(["conv", "conv_transpose"], ("x", "weight", "bias")),
    **dict.fromkeys(["hierarchical_softmax", "negative_sampling"], ("x", "weight")),
    "coo_matmul": ("data", "b"),
    "embedding": ("weight",),
    "lerp": ("p", "a", "b"),
    "lstm_cell": ("c_prev", "gates"),
}

# The argument of a backward op that is there for its shape alone, and so comes as it was given.
UNREAD = {
    **dict.fromkeys(["average_pool", "binarize", "im2col", "max_pool", "max_unpool"], "x"),
    **dict.fromkeys(["permutate", "quantize", "roi_average_align", "roi_average_pool"], "x"),
    **dict.fromkeys(["shift", "unpool"], "x"),
    **dict.fromkeys(["conv", "conv_transpose"], "bias"),
    **dict.fromkeys(["pad_sequence", "transpose_sequence"], "sequences"),
    "col2im": "col",
    "embedding": "weight",
}


def leaves(nest):
    if isinstance(nest, (list, tuple)):
        return [leaf for part in nest for leaf in leaves(part)]
    return [nest] if isinstance(nest, np.ndarray) else []


def each(function, nest):
    if isinstance(nest, (list, tuple)):
        return type(nest)(each(function, part) for part in nest)
    return None if nest is None else function(nest)


def form(array):
    return array.shape, array.dtype


def strided(array):
    return np.stack([array, array], axis=-1)[..., 0]


layouts = pytest.mark.parametrize("layout", [np.array, strided], ids=["dense", "strided"])


@pytest.fixture
def calls(catalogues):
    """Prefer a back end that checks its arguments' memory, notes them by op, and declines."""
    noted = {}
    backend = opdeck.Backend("released", device="cpu", api=1)

    def register(name, kernel):
        @backend.kernel(name)
        def note(*arrays, **options):
            seen = noted[name] = kernel(*arrays, **options)
            unread = UNREAD.get(name.removesuffix("_backward")) if "_backward" in name else None
            assert_dense_and_apart(seen, unread)
            # The next kernel may update an input, so the note keeps copies.
            seen |= {key: each(np.array, seen[key]) for key in seen if leaves(seen[key])}
            raise opdeck.Decline("it only takes notes")

    for name, kernel in KERNELS.items():
        register(name, kernel)
    with registry.prefer("released"):
        yield noted


def assert_options(name, seen, options):
    for key, parameter in SIGNATURES[name].parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            given = options.get(key, parameter.default)
            assert seen[key] == NORMALISED.get(name, {}).get(key, given), key


def assert_arrays(seen, given):
    for key, array in given.items():
        assert each(form, seen[key]) == each(form, array), key
        np.testing.assert_equal(seen[key], array, key)


def assert_dense_and_apart(seen, unread=None):
    inputs = leaves([value for key, value in seen.items() if key not in ("out", unread)])
    outputs = leaves(seen["out"])
    assert all(array.flags.c_contiguous and array.flags.aligned for array in inputs + outputs)
    assert all(array.flags.writeable for array in outputs)
    for out in outputs:
        assert not any(np.shares_memory(out, array) for array in inputs)
    assert not any(np.shares_memory(*pair) for pair in combinations(outputs, 2))


@layouts
@pytest.mark.parametrize("name", SIGNATURES)
def test_a_kernel_gets_the_released_arrays_and_options(calls, name, layout):
    arrays, options = CALLS[name]
    result = registry.get(name)(*each(layout, arrays), **options)

    seen = calls[name]
    assert_options(name, seen, options)
    assert_arrays(seen, SIGNATURES[name].bind_partial(*arrays).arguments)
    sized = name != "nms"
    assert each(form, seen["out"]) == (each(form, result) if sized else None)


@layouts
@pytest.mark.parametrize("name", [name for name in SIGNATURES if f"{name}_backward" in KERNELS])
def test_a_backward_kernel_gets_the_released_arrays_and_options(calls, name, layout):
    arrays, options = CALLS[name]
    result, pullback = registry.get(name).vjp(*each(layout, arrays), **options)
    rng = np.random.default_rng(1)
    results = result if isinstance(result, tuple) else (result,)
    incoming = each(lambda y: layout(rng.random(y.shape)), results)
    gradients = pullback(*incoming)

    seen = calls[f"{name}_backward"]
    assert_options(name, seen, options)
    first = list(inspect.signature(KERNELS[f"{name}_backward"]).parameters)[: len(incoming)]
    np.testing.assert_equal([seen[key] for key in first], list(incoming))
    given = SIGNATURES[name].bind_partial(*arrays).arguments
    assert_arrays(seen, given)

    wrt = WRT.get(name) or (next(iter(given)),)
    wanted = each(form, tuple(given[key] for key in wrt))
    assert seen.get("wrt", wrt) == wrt
    assert each(form, gradients) == wanted
    assert each(form, seen["out"]) == (wanted if len(wrt) > 1 else wanted[0])


def test_out_has_none_for_a_gradient_that_is_not_wanted(calls):
    x, weight, bias = CALLS["conv"][0]
    y, pullback = opdeck.ops.conv.vjp(x, weight, bias, wrt="weight")
    pullback(np.ones_like(y))
    assert calls["conv_backward"]["wrt"] == ("weight",)
    assert each(form, calls["conv_backward"]["out"]) == (None, form(weight), None)


def test_an_array_that_is_left_out_is_none(calls):
    x, weight, _ = CALLS["conv"][0]
    opdeck.ops.conv(x, weight)
    assert calls["conv"]["bias"] is None


def test_a_view_of_channels_last_memory_comes_dense_with_channels_last_set(calls):
    images = data(2, 6, 8, 4)
    opdeck.ops.max_pool(images.transpose(0, 3, 1, 2), kernel_size=2)
    assert calls["max_pool"]["channels_last"] is True
    assert_array_equal(calls["max_pool"]["x"], images)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        pytest.param(np.s_[:], np.s_[:], id="in-place"),
        pytest.param(np.s_[::2], np.s_[::2], id="in-place-strided"),
        pytest.param(np.s_[:-1], np.s_[1:], id="shifted"),
        pytest.param(np.s_[::-1], np.s_[:], id="reversed"),
        pytest.param(np.s_[:4], np.s_[4::2], id="strided-out"),
    ],
)
def test_a_kernel_may_clear_out_before_it_reads(catalogues, source, target):
    seen = []

    @opdeck.Backend("released", device="cpu", api=1).kernel("relu")
    def relu(x, *, out):
        seen.append({"x": x, "out": out})
        out.fill(0)
        np.copyto(out, x, where=x > 0)

    memory = np.arange(1.0, 13.0) * np.tile([1, 1, -1], 4)
    x = memory[source]
    out = x if source == target else memory[target]
    expected = np.maximum(x, 0)
    for _ in range(2):  # The second call has the form of one that came before.
        x[...] = np.where(expected > 0, expected, -1)
        assert registry.get("relu", backend="released")(x, out=out) is out
        assert_array_equal(out, expected)
        assert_dense_and_apart(seen.pop())
