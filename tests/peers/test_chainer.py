"""Parity with Chainer 7.8.1, whose functions these ops descend from, through compat.chainer."""

import copy
import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opdeck
from opdeck import registry
from opdeck.compat import chainer as compat
from opdeck.core.tree import leaves

from .conftest import region_arrays
from .legacy import chainer, functions

pytestmark = pytest.mark.filterwarnings("ignore:::chainer")

RNG = np.random.default_rng(0)
SHAPES = [(2, 3, 14), (2, 3, 8, 11), (2, 3, 5, 8, 7)]
WINDOWS = [(2, 2, 0), (3, 2, 1), (3, 1, 0), (3, None, 1)]
any_window = pytest.mark.parametrize("window", WINDOWS, ids=str)
either_cover = pytest.mark.parametrize("cover_all", [False, True])


def normal(*shape):
    return RNG.standard_normal(shape)


@pytest.fixture
def compare(ops, monkeypatch):
    """Give `compare(name, *arguments)`, which holds a function to Chainer's on one back end.

    It also compares the gradients of the first `gradients` arguments: Chainer's, with those of the
    op that the function passes them to.
    """
    calls, call = [], opdeck.Op.__call__

    def watched(op, *arrays, **options):
        calls.append((op, copy.deepcopy(arrays), options))
        return call(op, *arrays, **options)

    def run(name, *arguments, gradients=0, **options):
        theirs, their_options = copy.deepcopy((list(arguments), options))
        with registry.prefer(ops.backend), monkeypatch.context() as patch:
            patch.setattr(opdeck.Op, "__call__", watched)
            result = getattr(compat, name)(*arguments, **options)
        floating = [
            i for i, a in enumerate(theirs) if isinstance(a, np.ndarray) and a.dtype.kind == "f"
        ]
        variables = [chainer.Variable(theirs[i]) for i in floating[:gradients]]
        for i, variable in zip(floating, variables, strict=False):
            theirs[i] = variable
        expected = leaves(getattr(functions, name)(*theirs, **their_options))
        pairs = list(zip(leaves(result), expected, strict=True))
        pairs += [
            (options[key], their_options[key]) for key in options if key.startswith("running")
        ]
        if gradients:
            op, arrays, settings = calls[-1]
            y, pullback = ops[op.name].vjp(*arrays, **settings)
            dys = [
                normal(*part.shape).astype(part.dtype)
                for part in leaves(y)
                if part.dtype.kind == "f"
            ]
            with np.errstate(invalid="ignore"):  # Empty bins are -inf.
                products = (y * dy.reshape(y.shape) for y, dy in zip(expected, dys, strict=False))
                sum(map(functions.sum, products)).backward()
            pairs += zip(pullback(*dys)[:gradients], (v.grad for v in variables), strict=True)
        for ours, other in pairs:
            tolerance = 2e-5 if ours.dtype == np.float32 else 1e-11
            assert_allclose(ours, chainer.as_array(other), rtol=0, atol=tolerance, strict=True)
        return result

    return run


@pytest.mark.parametrize("name", compat.__all__)
def test_the_arguments_and_defaults_are_chainers(name):
    ours, theirs = (
        [
            (p.name, p.default)
            for p in inspect.signature(getattr(module, name)).parameters.values()
            if p.kind is p.POSITIONAL_OR_KEYWORD
        ]
        for module in (compat, functions)
    )
    assert ours == theirs


# Regions. Bins in powers of two are exact in Chainer's floating-point arithmetic.


@pytest.mark.parametrize("name", ["roi_average_align_2d", "roi_max_align_2d"])
@pytest.mark.parametrize("ratio", [None, 2, (1, 3), (None, 2)])
def test_align(compare, rng, name, ratio):
    x, boxes, images = region_arrays(rng, np.float32)
    compare(name, x, boxes, np.int32(images), (2, 4), 0.5, ratio, gradients=1)


@pytest.mark.parametrize("name", ["roi_average_pooling_2d", "roi_max_pooling_2d"])
def test_region_pooling(compare, rng, name):
    x, boxes, images = region_arrays(rng, np.float64)
    compare(name, x, boxes, np.int32(images), (2, 4), 0.5, gradients=1)


def test_the_older_region_pooling(compare, rng):
    x, boxes, images = region_arrays(rng, np.float64)
    compare("roi_pooling_2d", x, np.column_stack([images, boxes]), 2, 4, 0.5)


# Pooling


@any_window
@either_cover
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_max_pooling_and_unpooling(compare, shape, window, cover_all):
    rank = len(shape) - 2
    compare(f"max_pooling_{rank}d", normal(*shape), *window, cover_all, True)
    compare("max_pooling_nd", normal(*shape), *window, cover_all, gradients=window[1] is not None)
    compare(
        "unpooling_nd",
        normal(*shape),
        *window,
        cover_all=cover_all,
        gradients=window[1] is not None,
    )


def test_cover_all_can_add_a_window_of_only_padding(compare):
    y, _ = compare("max_pooling_2d", normal(1, 2, 4, 5), 1, 2, return_indices=True)
    assert (y[:, :, -1] == -np.inf).all()
    compare("unpooling_2d", y[..., :2, :], 1, 3, outsize=(2, 6))


@any_window
@pytest.mark.parametrize("pad_value", [0, None])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_average_pooling(compare, shape, window, pad_value):
    compare("average_pooling_nd", normal(*shape), *window, pad_value, gradients=1)


def test_an_average_of_only_padding_is_zero(compare):
    assert not compare("average_pooling_2d", normal(1, 2, 3, 4), 2, 1, 2)[:, :, 0].any()


@either_cover
@pytest.mark.parametrize("window", [*WINDOWS[:3], ((2, 3), (1, 2), (0, 1))], ids=str)
def test_upsampling(compare, window, cover_all):
    y, indices = compat.max_pooling_2d(normal(2, 3, 9, 11), *window, cover_all, return_indices=True)
    compare("upsampling_2d", y, indices, *window, (9, 11), cover_all, gradients=1)
    compare("upsampling_2d", y, RNG.integers(0, 4, y.shape), *window, cover_all=cover_all)


# Convolution. No two axes agree in anything.


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolution_and_deconvolution(compare, rank, groups):
    spatial, kernel, stride, pad, dilate = (
        sizes[-rank:] for sizes in ((13, 10, 8), (2, 4, 3), (3, 1, 2), (1, 0, 2), (3, 2, 1))
    )
    x, options = normal(2, 4, *spatial), {"dilate": dilate, "groups": groups, "gradients": 3}
    for cover_all in (False, True):
        weight = normal(8, 4 // groups, *kernel)
        compare(f"convolution_{rank}d", x, weight, normal(8), stride, pad, cover_all, **options)
    arguments = x, normal(4, 8 // groups, *kernel), normal(8), stride, pad
    least = compare(f"deconvolution_{rank}d", *arguments, **options).shape[2:]
    largest = tuple(size + step - 1 for size, step in zip(least, stride, strict=True))
    compare("deconvolution_nd", *arguments, largest, **options)


def test_the_other_convolutions(compare):
    x = normal(2, 3, 9, 12)
    compare("depthwise_convolution_2d", x, normal(2, 3, 3, 2), normal(6), 2, 1, gradients=1)
    compare("dilated_convolution_2d", x, normal(4, 3, 3, 2), None, 2, 1, (2, 3), True, gradients=2)
    compare("im2col", x, (3, 2), (2, 3), (1, 0), True, (1, 2), gradients=1)


@pytest.mark.parametrize("arguments", [(), ((3, 5), (2, 1))])
def test_shift(compare, arguments):
    compare("shift", normal(2, 32, 6, 7), *arguments, gradients=1)


# Normalisation and activations


@pytest.mark.parametrize(
    ("shape", "channels", "axis"),
    [
        ((5, 3), (3,), None),
        ((2, 3, 4, 5), (3,), None),
        ((6, 3, 4, 2), (3, 4), None),
        ((2, 3, 4, 5), (5,), (0, 1, 2)),
    ],
)
def test_batch_normalization(compare, shape, channels, axis):
    arrays = normal(*shape), normal(*channels), normal(*channels)
    mean, var = normal(*channels), 1 + RNG.random(channels)
    gradients = 3 if channels == (3,) else 0
    compare("batch_normalization", *arrays, axis=axis, gradients=gradients)
    compare(
        "batch_normalization", *arrays, axis=axis, running_mean=mean, running_var=var, decay=0.7
    )
    compare("fixed_batch_normalization", *arrays, mean, var, axis=axis, gradients=gradients)


@pytest.mark.parametrize("update", [False, True])
def test_batch_renormalization(compare, update):
    arrays, mean, var = (normal(4, 3, 5), normal(3), normal(3)), normal(3), 0.1 + RNG.random(3)
    options = {"running_mean": mean, "running_var": var, "update_statistics": update}
    compare("batch_renormalization", *arrays, 1.5, 0.4, **options, gradients=3)
    compare("fixed_batch_renormalization", *arrays, mean, var, gradients=3)


def test_the_other_normalisations(compare):
    compare("group_normalization", normal(2, 6, 4, 5), 3, normal(6), normal(6), gradients=3)
    compare("local_response_normalization", normal(2, 9, 4, 5), gradients=1)
    compare("local_response_normalization", normal(2, 9, 4), 3, 1, 0.5, 0.6, gradients=1)


@pytest.mark.parametrize(
    ("name", "count", "options"),
    [
        *(
            (name, 1, {})
            for name in ("relu", "sigmoid", "tanh", "erfc", "erfcx", "softmax", "log_softmax")
        ),
        ("elu", 1, {"alpha": 0.3}),
        ("softplus", 1, {"beta": 2.5}),
        *((name, 2, {}) for name in ("arctan2", "minimum", "maximum")),
        ("linear_interpolate", 3, {}),
    ],
)
def test_activations(compare, name, count, options):
    compare(name, *RNG.uniform(-2, 2, (count, 2, 3, 5)), **options, gradients=count)


# Lookups, sequences and losses


def test_lookups(compare):
    compare("embed_id", np.int32([[0, -1, 3], [3, 3, 1]]), normal(4, 5), -1, gradients=1)
    for inv in (False, True):
        compare("permutate", normal(2, 4, 3), np.int32([2, 0, 3, 1]), 1, inv, gradients=1)


def test_sequences(compare):
    sequences = [normal(length, 3) for length in (4, 2, 2, 1)]
    compare("pad_sequence", sequences, 5, -1)
    assert isinstance(compare("transpose_sequence", sequences), tuple)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("transa", [False, True])
@pytest.mark.parametrize("transb", [False, True])
def test_sparse_matmul(compare, batch, transa, transb):
    sparse = chainer.utils.to_coo(np.maximum(normal(*batch, 4, 5), 0))
    dense = normal(*batch, 4 if transa else 5, 3)
    dense = dense.swapaxes(-1, -2).copy() if transb else dense
    compare("sparse_matmul", sparse, dense, transa, transb)
    compare("sparse_matmul", dense, sparse, not transb, not transa)


def test_lstm(compare):
    compare("lstm", normal(3, 5), normal(3, 20), gradients=2)
    compare("lstm", normal(3, 5), normal(2, 20), gradients=2)
    compare("lstm", normal(3, 2, 4, 5), normal(2, 8, 4, 5))


@pytest.mark.parametrize("options", [{}, {"reduce": "no"}, {"normalize": False}], ids=str)
def test_softmax_cross_entropy(compare, options):
    x, labels = normal(3, 4, 5), np.int32(RNG.integers(-1, 4, (3, 5)))
    gradients = "normalize" not in options
    compare("softmax_cross_entropy", x, labels, **options, gradients=gradients)
    compare(
        "softmax_cross_entropy",
        x,
        abs(labels),
        class_weight=RNG.random(4),
        ignore_label=2,
        **options,
        gradients=gradients,
    )
    for kind in ("cross-entropy", "kl-divergence"):
        compare(
            "softmax_cross_entropy",
            np.float32(x),
            np.float32(compat.softmax(2 * x)),
            soft_target_loss=kind,
            **options,
        )


@pytest.mark.parametrize("reduce", ["mean", "no"])
def test_ctc(compare, ops, reduce):
    x, labels = normal(7, 2, 5), np.int32([[0, 0, 3], [2, 1, 1]])
    rest = labels, 4, np.int32([7, 5]), np.int32([3, 2]), reduce
    loss = compare("connectionist_temporal_classification", list(x), *rest)
    logits = chainer.Variable(x)
    theirs = functions.connectionist_temporal_classification(functions.separate(logits), *rest)
    reduction = "none" if reduce == "no" else reduce
    _, pullback = ops.ctc_loss.vjp(x, labels, *rest[2:4], blank=4, reduction=reduction)
    functions.sum(theirs * loss).backward()
    assert_allclose(*pullback(loss), logits.grad, atol=1e-9)


@pytest.mark.parametrize("reduce", ["sum", "no"])
def test_negative_sampling(compare, reduce):
    def sampler(shape):
        return np.random.default_rng(0).integers(0, 6, shape, np.int32)

    arguments = normal(4, 3), np.int32([5, -1, 0, 5]), normal(6, 3), sampler, 2, reduce
    compare("negative_sampling", *arguments, return_samples=True, gradients=2)


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("max_pooling_2d", (np.ones((1, 1, 4, 4)), (2, 2, 2)), ValueError, r"ksize is \(2, 2, 2\)"),
        ("average_pooling_nd", (np.ones((1, 1, 4)), 2, 2, 0, 1), ValueError, "pad_value is 1"),
        ("upsampling_2d", (np.ones((1, 1, 1, 1)), [[[[4]]]], 2), IndexError, "a window has 4"),
        (
            "roi_pooling_2d",
            (np.ones((1, 1, 4, 4)), np.ones((1, 4)), 2, 2, 1),
            ValueError,
            r"\(K, 5\)",
        ),
        (
            "softmax_cross_entropy",
            ([[1.0]], [0], True, True, None, -1, "sum"),
            ValueError,
            "reduce is",
        ),
        ("sparse_matmul", (np.ones((2, 2)), np.ones((2, 2))), TypeError, "must be a COO matrix"),
    ],
)
def test_bad_arguments_are_refused(name, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(compat, name)(*arguments)
