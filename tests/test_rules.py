"""The rules that every op follows. Maxima are in each family's tests, and size in test_large."""

import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_allclose, assert_array_equal

from opdeck import ops as unpinned
from opdeck.testing.cases import FORMS, HOST_FORMS

from .conftest import DTYPES, REGIONS, assert_alike, assert_refused, gradient, to_last

pytestmark = pytest.mark.kernels

# Small whole numbers, which every dtype holds.
X = np.random.default_rng(0).integers(0, 50, (2, 3, 4, 6)).astype(np.float32)
BOXES = np.float32([[0, 0, 4, 4], [1, 1, 5, 3]])
exported = FORMS["exported through DLPack"]

# The rest of a call for each op. Every result has the shape of X, so that `out` can be `x`.
SAME_SIZE = {"kernel_size": 3, "stride": 1, "padding": 1}
CALLS = {
    **{name: ((BOXES, np.array([1, 0])), {"output_size": (4, 6)}) for name in REGIONS},
    **dict.fromkeys(("max_pool", "average_pool", "unpool"), ((), SAME_SIZE)),
    "max_unpool": ((X.astype(np.int64) % 24,), {"output_size": (4, 6)}),
}


class Call:
    """One op with its other arguments filled in, each array among them put through `form`."""

    def __init__(self, op):
        self.op = op
        self.arrays, self.options = CALLS[op.name]

    def __call__(self, x=X, form=np.asarray, **options):
        return self.op(x, *map(form, self.arrays), **self.options | options)

    def gradient(self, x=X, form=np.asarray, **options):
        return gradient(self.op, x, *map(form, self.arrays), **self.options | options)


@pytest.fixture(params=CALLS)
def call(ops, request):
    return Call(ops[request.param])


class Tensor(exported):
    """An array of some other library that, like most, offers NumPy's protocol beside DLPack."""

    def __array__(self, *_, **__):
        return self._array


class Lazy:
    """What opdeck can see of a Dask array."""

    def __dask_graph__(self):
        return {}

    def __array__(self, *_, **__):
        pytest.fail("the graph was computed")


# Arrays

KINDS = {"Fortran": np.asfortranarray, "DLPack": exported} | {
    kind: (FORMS | HOST_FORMS)[kind]
    for kind in (
        *("strided", "reversed", "channels-last in memory"),
        *("read-only", "unaligned", "byte-swapped"),
    )
}


def test_every_kind_of_array_gives_the_same_plain_result(call, tmp_path):
    def mapped(array):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npy"
        np.save(path, array)
        return np.load(path, mmap_mode="r")

    y, dx = call(), call.gradient(dy=X)
    for kind, form in (KINDS | {"memory-mapped": mapped}).items():
        got = call(form(X), form), call.gradient(form(X), form, dy=form(X))
        for result, expected in zip(got, (y, dx), strict=True):
            assert type(result) is np.ndarray, kind
            assert_alike(result, expected, rtol=1e-5, err_msg=kind)


def test_a_broadcast_array_is_like_its_copy(call):
    x = np.broadcast_to(X[:1, :, :1], X.shape)
    assert_array_equal(call(x), call(x.copy()))


def test_lists_are_float64_arrays(call):
    assert_array_equal(call(X.tolist(), np.ndarray.tolist), call(np.float64(X)), strict=True)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ma.masked_less(X, 5), "x is a masked array"),
        (list(np.ma.masked_less(X, 5)), "x is a masked array"),
        (Lazy(), "x is a Dask array"),
        ([Lazy()], "x is a Dask array"),
        (X.astype(complex), "x has dtype complex128"),
        (X.astype(object), "x has dtype object"),
        ("text", "x has dtype .U4"),
        ([[1.0], [1.0, 2.0]], "x cannot be read as an array"),
        (None, "x is None"),
    ],
)
@pytest.mark.parametrize("name", CALLS)
def test_what_is_no_real_array_in_memory_is_refused(name, x, message):
    with pytest.raises(TypeError, match=f"^{name}: {message}"):
        Call(getattr(unpinned, name))(x)


@pytest.mark.parametrize("form", [np.asarray, FORMS["channels-last in memory"], exported])
def test_an_array_that_a_kernel_can_read_is_not_copied(form):
    x = np.ones((1, 16, 256, 256), np.float32)
    given = form(x)
    unpinned.max_pool(X, kernel_size=2)  # Loading the kernels allocates too.
    tracemalloc.start()
    try:
        unpinned.max_pool(given, kernel_size=16)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 2


# Dtypes

PROMOTED = {dtype: dtype for dtype in DTYPES}
PROMOTED |= dict.fromkeys([bool, np.uint8, np.int16], np.float32)
PROMOTED |= dict.fromkeys([np.int32, np.uint64], np.float64)


def test_floats_keep_their_dtype_and_the_rest_are_promoted(call):
    for dtype, promoted in PROMOTED.items():
        x = X.astype(dtype)
        y = call(x)
        assert y.dtype == call.gradient(x).dtype == promoted
        assert_array_equal(y, call(x.astype(promoted)))


def test_mixed_floats_promote(ops):
    dx = ops.unpool_backward(np.float16(X), X, **SAME_SIZE)
    assert_array_equal(dx, ops.unpool_backward(X, X, **SAME_SIZE), strict=True)


@pytest.mark.parametrize("name", REGIONS)
def test_boxes_and_numbers_never_promote_the_data(ops, name):
    for boxes in (np.float64(BOXES), np.int64(BOXES), BOXES.tolist()):
        y = ops[name](np.float16(X), boxes, [0, 1], output_size=2, spatial_scale=np.float64(1))
        assert y.dtype == np.float16


@pytest.mark.parametrize("name", REGIONS)
def test_region_sums_of_float16_neither_stall_nor_overflow(ops, name):
    x, boxes = np.full((1, 1, 2, 2), 60000, np.float16), [[0, 0, 2, 2]]
    assert ops[name](x, boxes, output_size=1).item() == 60000
    assert gradient(ops[name], x[..., :1, :1], [[0, 0, 1, 1]] * 2100, output_size=1).item() == 2100


@pytest.mark.parametrize("name", ["roi_max_pool", "max_unpool"])
def test_indices_can_be_of_any_integer_dtype(ops, name):
    call = Call(ops[name])
    for code in np.typecodes["AllInteger"]:
        y = call(form=lambda a, code=code: a.astype(code) if a.dtype.kind == "i" else a)
        assert_array_equal(y, call(), err_msg=code)


@pytest.mark.parametrize("index", [np.int64(2**32), np.uint32(2**31), np.uint64(2**63)])
def test_an_index_is_checked_before_it_is_narrowed(ops, index):
    arguments = {"x": X[:1], "boxes": BOXES[:1], "batch_indices": index[None], "output_size": 2}
    assert_refused(ops.roi_max_pool, arguments, IndexError, rf"batch_indices\[0\] is {index}")


# Layout and sizes


def test_channels_last_moves_the_channel_axis_everywhere(call):
    how = {"form": lambda a: to_last(a) if a.ndim == 4 else a, "channels_last": True}
    assert_alike(call(to_last(X), **how), to_last(call()), rtol=1e-5)
    dx = call.gradient(to_last(X), dy=to_last(X), **how)
    assert_alike(dx, to_last(call.gradient(dy=X)), rtol=1e-5)


def test_a_view_of_channels_last_memory_keeps_its_order(call):
    view = np.moveaxis(to_last(X), -1, 1)
    for result in (call(view), call.gradient(view, dy=X)):
        assert result.shape == X.shape
        assert np.moveaxis(result, 1, -1).flags.c_contiguous
    assert call().flags.c_contiguous


@pytest.mark.parametrize("two", [2, (2, 2), [2, 2], np.int8(2), np.array([2, 2]), np.array(2)])
def test_a_size_is_one_int_or_one_for_each_axis(two):
    expected = X.reshape(2, 3, 2, 2, 3, 2).max(axis=(3, 5))
    assert_array_equal(unpinned.max_pool(X, kernel_size=two, stride=two), expected)


@pytest.mark.parametrize(
    ("padding", "sides"),
    [
        (1, ((1, 1), (1, 1))),
        ((0, 1), ((0, 0), (1, 1))),
        (((0, 1), (2, 2)), ((0, 1), (2, 2))),
        ((1, (2, 0)), ((1, 1), (2, 0))),
    ],
)
def test_padding_takes_a_pair_for_each_axis(ops, padding, sides):
    expected = ops.average_pool(np.pad(X, ((0, 0), (0, 0), *sides)), kernel_size=3, stride=1)
    assert_allclose(ops.average_pool(X, kernel_size=3, stride=1, padding=padding), expected, 1e-6)


# Empty input


@pytest.mark.parametrize("part", [np.s_[:0], np.s_[:, :0]], ids=["no images", "no channels"])
def test_empty_input_gives_an_empty_result_and_gradient(call, part):
    def form(array):
        return array[part] if array.ndim == 4 or part == np.s_[:0] else array

    assert call(X[part], form).shape == call.gradient(X[part], form).shape == X[part].shape


@pytest.mark.parametrize("name", REGIONS)
def test_no_boxes_give_an_empty_result_and_a_zero_gradient(ops, name):
    y, pullback = ops[name].vjp(X, [], [], output_size=2)
    assert y.shape == (0, 3, 2, 2)
    assert_array_equal(pullback(y)[0], np.zeros_like(X), strict=True)


# out=


def test_out_can_be_any_writable_array_and_is_returned(call):
    expected = call()
    for kind, form in (KINDS | {"plain": np.asarray}).items():
        if kind != "read-only":
            out = (Tensor if kind == "DLPack" else form)(np.full_like(X, np.nan))
            assert call(out=out) is out
            assert_array_equal(np.asarray(out), expected, kind)


def test_a_strided_out_leaves_its_gaps_alone(call):
    whole = np.full((2, 3, 4, 12), -1, np.float32)
    call(out=whole[..., ::2])
    assert_array_equal(whole[..., 1::2], -1)


@pytest.mark.parametrize("shift", [0, 5, -5])
def test_out_may_overlap_an_input(call, shift):
    memory = np.pad(X.ravel(), 5)
    x, out = (memory[start : start + X.size].reshape(X.shape) for start in (5, 5 + shift))
    assert_array_equal(call(x, out=out), call())


def test_out_may_be_a_view_of_channels_last_memory_that_is_the_input(call):
    view = np.moveaxis(to_last(X), -1, 1)
    expected = call(view)
    assert_array_equal(call(view, out=view), expected)


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.zeros((1, *X.shape), np.float32), ValueError, r"has shape \(1, 2, 3, 4, 6\), but"),
        (np.zeros(X.shape), TypeError, "has dtype float64, but the result has dtype float32"),
        (HOST_FORMS["read-only"](np.zeros_like(X)), ValueError, "is read-only"),
        (as_strided(np.zeros_like(X), X.shape, (0, 96, 24, 4)), ValueError, "has elements that"),
        (np.ma.zeros(X.shape, np.float32), TypeError, "is a masked array"),
        (np.zeros_like(X).tolist(), TypeError, "is written to, so must be an array"),
    ],
)
def test_an_unfit_out_is_refused_untouched(out, error, message):
    with pytest.raises(error, match=f"^max_pool: out {message}"):
        unpinned.max_pool(X, **SAME_SIZE, out=out)
    assert not np.any(out)


def test_out_is_refused_when_there_are_two_results():
    arguments = {"x": X, "kernel_size": 2, "return_indices": True}
    assert_refused(unpinned.max_pool, arguments, TypeError, "out is only for")


# Errors


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((), {"kernel_size": 2}, "the array x is missing"),
        ((X,), {}, "the option kernel_size is missing"),
        ((X, 2), {}, "got 2 positional arguments.* options are given by keyword"),
        ((X,), {"x": X, "kernel_size": 2}, "x is given both by position and by name"),
        ((X,), {"ksize": 2}, "there is no option ksize; the options are: kernel_size, "),
    ],
)
@pytest.mark.parametrize("run", [unpinned.max_pool, unpinned.max_pool.vjp], ids=["call", "vjp"])
def test_a_malformed_call_says_what_is_wrong(run, arrays, options, message):
    with pytest.raises(TypeError, match=f"^max_pool: {message}"):
        run(*arrays, **options)


@pytest.mark.parametrize("side", [2**24, 2**48])
@pytest.mark.parametrize("name", [*REGIONS, "max_unpool", "unpool"])
def test_a_result_too_large_to_allocate_is_an_error(ops, name, side):
    sizes = {"kernel_size": side} if name == "unpool" else {"output_size": side}
    with pytest.raises((MemoryError, ValueError), match=f"^{name}: "):
        Call(ops[name])(**sizes)
