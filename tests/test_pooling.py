"""Pooling and unpooling: values worked by hand, errors, random geometry and float16."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

from opdeck import registry
from opdeck.cpu.threads import forcing

from .conftest import DTYPES, Pinned, assert_adjoint, assert_refused, gradient, to_last

pytestmark = pytest.mark.kernels

REFERENCE = Pinned("reference")
CEIL = {"ceil_mode": True}
NO_PAD = {"count_include_pad": False}


def line(values, dtype=np.float64):
    return np.array(values, dtype).reshape(1, 1, -1)


# Values


@pytest.mark.parametrize(
    ("x", "size", "options", "indices"),
    [
        ([1, nan, 3], 3, {}, [1]),
        ([inf, nan, nan], 3, {}, [1]),
        ([-inf] * 3, 3, {}, [0]),
        ([-inf] * 3, 2, {"padding": 1}, [0, 1]),
        ([-1, -2, -3], 2, {"padding": 1}, [0, 1]),
        ([1, 1 + 1e-10], 2, {}, [1]),
        ([5, 5, -0.0, 0.0], 2, {}, [0, 2]),
        ([1, 2, 3, 4], 1, {"stride": 2} | CEIL, [0, 2]),
        ([1, 2, 3, 4, 5], 2, {}, [1, 3]),
        ([1, 2, 3, 4, 5], 2, CEIL, [1, 3, 4]),
        ([1, 2], 3, CEIL, [1]),
        ([1, 9, 2, 8, 3], 2, {"stride": 1, "dilation": 2}, [2, 1, 4]),
        ([1, 2, 3], 2, {"padding": [(0, 1)]}, [1, 2]),
        ([1, 2, 3], 2, {"padding": [(1, 0)]}, [0, 2]),
    ],
)
def test_max_pool_picks_the_first_largest_real_element(ops, x, size, options, indices):
    y, found = ops.max_pool(line(x), kernel_size=size, return_indices=True, **options)
    assert_array_equal(found, line(indices, np.int32), strict=True)
    assert y.tobytes() == line(x)[..., indices].tobytes()
    assert ops.max_pool(line(x), kernel_size=size, **options).tobytes() == y.tobytes()


@pytest.mark.parametrize("channels_last", [False, True])
def test_indices_are_flat_positions_in_one_channels_plane(ops, channels_last):
    plane = [[0, 7, 0, 0], [7, 0, 0, 0], [0, 0, 0, 0], [1, 0, 0, 2]]
    layout = to_last if channels_last else np.asarray
    x = layout(np.tile(np.float32(plane), (2, 3, 1, 1)))
    _, found = ops.max_pool(x, kernel_size=2, return_indices=True, channels_last=channels_last)
    assert_array_equal(found, layout(np.tile([[1, 2], [12, 15]], (2, 3, 1, 1))))


@pytest.mark.parametrize(
    ("x", "size", "options", "expected"),
    [
        ([1, 2, 3, 4, 5], 2, CEIL, [1.5, 3.5, 5]),
        ([2, 4, 6], 2, {"padding": 1}, [1, 5]),
        ([2, 4, 6], 2, {"padding": 1} | NO_PAD, [2, 5]),
        ([3, 3, 3, 3], 3, {"stride": 2, "padding": 1} | CEIL, [2, 3, 1.5]),
        ([3, 3, 3, 3], 3, {"stride": 2, "padding": 1} | CEIL | NO_PAD, [3, 3, 3]),
        ([1, nan, 3, inf, 5], 2, {"stride": 2, "dilation": 2}, [2, 4]),
    ],
)
def test_average_pool_counts_padding_but_not_overhang(ops, x, size, options, expected):
    assert_allclose(ops.average_pool(line(x), kernel_size=size, **options), line(expected))


def test_max_unpool_adds_repeated_indices_as_max_pools_gradient_does(ops):
    x, window = line([1, 9, 2]), {"kernel_size": 2, "stride": 1}
    y, indices = ops.max_pool(x, return_indices=True, **window)
    assert_array_equal(ops.max_unpool(y, indices, output_size=3), line([0, 18, 0]))
    assert_array_equal(gradient(ops.max_pool, x, dy=y, **window), line([0, 18, 0]))


def test_max_unpools_gradient_gathers_by_index(ops):
    dy, indices = line([10, 20, 30, 40]), [[[3, 0, 3]]]
    dx = gradient(ops.max_unpool, line([1, 2, 3]), indices, output_size=4, dy=dy)
    assert_array_equal(dx, line([40, 10, 40]))


@pytest.mark.parametrize(
    ("size", "options", "expected"),
    [
        (2, {}, [1, 1, 2, 2]),
        (2, {"stride": 1}, [1, 3, 2]),
        (1, {"stride": 3}, [1, 0, 0, 2]),
        (3, {"stride": 2, "padding": 1}, [1, 3, 2]),
        (3, {"padding": [(2, 0)]}, [1, 2, 2, 2]),
        (2, {"output_size": 3}, [1, 1, 2]),
        (2, {"output_size": 5}, [1, 1, 2, 2, 0]),
    ],
)
def test_unpool_spreads_each_value_over_its_window(ops, size, options, expected):
    assert_array_equal(ops.unpool(line([1, 2]), kernel_size=size, **options), line(expected))


def test_any_number_of_spatial_axes_can_be_pooled(ops):
    x = np.arange(2.0**7).reshape(1, 1, *[2] * 7)
    assert ops.max_pool(x, kernel_size=2).item() == 127
    assert ops.average_pool(x, kernel_size=2).item() == 63.5


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_average_of_a_large_flat_window_does_not_drift(kernels, channels_last):
    x = np.full((1, 224, 224, 3) if channels_last else (1, 3, 224, 224), 0.1, np.float32)
    with registry.verifying():
        y = kernels.average_pool(x, kernel_size=224, channels_last=channels_last)
    assert_allclose(y, 0.1, rtol=1e-4)


def test_a_backward_pass_run_twice_changes_nothing(ops, rng):
    x, dy = rng.standard_normal((2, 3, 9, 9)), rng.standard_normal((2, 3, 4, 4))
    (_, indices), pullback = ops.max_pool.vjp(x, kernel_size=3, stride=2, return_indices=True)
    before = dy.tobytes(), indices.tobytes()
    assert_array_equal(pullback(dy), pullback(dy))
    assert (dy.tobytes(), indices.tobytes()) == before


# Errors

X = np.ones((1, 1, 4, 4))
BAD_WINDOWS = [
    ({"kernel_size": 0}, ValueError, "kernel_size is 0, but must be at least 1"),
    ({"kernel_size": 2**63}, ValueError, "kernel_size is .* at most"),
    ({"kernel_size": 2.0}, TypeError, "kernel_size is 2.0"),
    ({"kernel_size": True}, TypeError, "kernel_size is True"),
    ({"kernel_size": (2, 2, 2)}, ValueError, "kernel_size is .* each of 2 spatial axes"),
    ({"stride": (1, 0)}, ValueError, r"stride\[1\] is 0"),
    ({"padding": -1}, ValueError, "padding is -1"),
    ({"padding": ((0, 1, 1), 0)}, ValueError, r"padding\[0\] is \(0, 1, 1\)"),
    ({"padding": 2}, ValueError, "padding .* no real element"),
    ({"padding": (0, (0, 2))}, ValueError, "padding .* no real element on spatial axis 1"),
    ({"x": np.ones((4, 4))}, ValueError, r"x has shape \(4, 4\)"),
]
BAD_POOLS = [
    ({"kernel_size": 5}, ValueError, "kernel_size spans 5 .* x has only 4"),
    ({"dilation": 0}, ValueError, "dilation is 0"),
    ({"dilation": 5, "padding": 1}, ValueError, "padding .* no real element .* dilation 5"),
    ({"ceil_mode": "no"}, TypeError, "ceil_mode is 'no'"),
]
BAD_SIZES = [
    ({"output_size": size}, ValueError, f"output_size is {size} .* pools back") for size in (6, 10)
]


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [(name, *case) for name in ("max_pool", "average_pool") for case in BAD_WINDOWS + BAD_POOLS]
    + [("unpool", *case) for case in BAD_WINDOWS + BAD_SIZES],
)
def test_bad_windows_are_named(name, change, error, message):
    assert_refused(registry.get(name), {"x": X, "kernel_size": 2} | change, error, message)


@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        ([0, -1], IndexError, r"indices\[0, 0, 0, 1\] is -1, but the plane has 4 positions"),
        ([4, 0], IndexError, r"indices\[0, 0, 0, 0\] is 4"),
        ([0, 2**32], IndexError, "indices.* is 4294967296"),
        (np.int8([0, -128]), IndexError, "indices.* is -128"),
        (np.uint64([0, 2**64 - 1]), IndexError, "indices.* is 18446744073709551615"),
        ([0, 1, 2], ValueError, "indices has shape"),
        ([0.0, 1.0], TypeError, "indices has dtype float64"),
        ([True, False], TypeError, "indices has dtype bool"),
    ],
)
def test_bad_indices_are_named(ops, indices, error, message):
    arguments = {"x": np.ones((1, 1, 1, 2)), "indices": np.reshape(indices, (1, 1, 1, -1))}
    assert_refused(ops.max_unpool, arguments | {"output_size": 2}, error, message)


def test_max_pools_backward_op_checks_the_indices_it_is_given(ops):
    arguments = {"dy": X[..., :1, :1], "x": X[..., :2, :2], "indices": [[[[4]]]], "kernel_size": 2}
    assert_refused(ops.max_pool_backward, arguments, IndexError, "indices.* is 4")


# Geometry, by brute force


def windows_on(size, kernel, stride, padding, dilation, ceil_mode):
    """List the positions in each window of one axis; those of padding are off the data."""
    before, after = padding
    room = before + size + after - (kernel - 1) * dilation - 1
    count = (math.ceil if ceil_mode else math.floor)(room / stride) + 1
    starts = [number * stride - before for number in range(count)]
    if ceil_mode and starts and starts[-1] >= size:
        starts.pop()
    taps = ([start + tap * dilation for tap in range(kernel)] for start in starts)
    return [[position for position in window if position < size + after] for window in taps]


def is_poolable(size, *window):
    windows = windows_on(size, *window)
    return bool(windows) and all(any(0 <= p < size for p in window) for window in windows)


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_the_reference_has_the_windows_that_brute_force_finds(size, ceil_mode):
    one_hot = np.eye(size)[None]  # Channel p shows which windows hold position p.
    paddings = itertools.product((0, 1, 3), repeat=2)
    for window in itertools.product((1, 2, 3), (1, 2, 3), paddings, (1, 2, 3), [ceil_mode]):
        kernel, stride, padding, dilation, _ = window
        options = {"kernel_size": kernel, "stride": stride, "padding": [padding]}
        options |= {"dilation": dilation, "ceil_mode": ceil_mode}
        if not is_poolable(size, *window):
            with pytest.raises(ValueError, match=r"no real element|kernel_size spans"):
                REFERENCE.max_pool(one_hot, **options)
            continue
        windows = windows_on(size, *window)
        holds = np.array([[[p in w for w in windows] for p in range(size)]])
        assert_array_equal(REFERENCE.max_pool(one_hot, **options), holds)
        assert_allclose(REFERENCE.average_pool(one_hot, **options), holds / [*map(len, windows)])
        assert_allclose(REFERENCE.average_pool(one_hot, **options, **NO_PAD), holds / holds.sum(1))


@st.composite
def axes(draw, sizes, kernels, dilations, ceil_mode):
    """Draw an axis's size, kernel size, stride, padding and dilation."""
    size, kernel, dilation = draw(sizes), draw(kernels), draw(dilations)
    stride, pads = draw(st.integers(1, 4)), st.integers(0, kernel - 1)
    axis = size, kernel, stride, (draw(pads), draw(pads)), dilation
    # This much padding always fits, and leaves no window empty.
    return axis if is_poolable(*axis, ceil_mode) else (size, kernel, stride, (kernel - 1, 0), 1)


FORMS = {  # Sizes, then kernel sizes, for each axis.
    "1-D": [((1, 200), (1, 9))],
    "2-D": [((1, 9), (1, 4)), ((1, 70), (1, 4))],
    "3-D": [((1, 5), (1, 3))] * 2 + [((1, 20), (1, 3))],
    "4-D": [((1, 4), (1, 2))] * 4,
    "wide": [((1, 2), (1, 2)), ((1025, 4200), (1, 3))],
    "long windows": [((1, 3), (1, 3)), ((20, 90), (15, 70))],
}
CHANNELS = [1, 2, 3, 7, 8, 15, 16, 17, 33, 64, 65, 83]


@st.composite
def poolings(draw, form, dtypes=DTYPES, channels=CHANNELS, dilated=True):
    """Draw a channels-first `x` and the options of a pooling over it."""
    ceil_mode, dilations = draw(st.booleans()), st.sampled_from([1, 1, 2, 3] if dilated else [1])
    drawn = [
        draw(axes(st.integers(*sizes), st.integers(*kernels), dilations, ceil_mode))
        for sizes, kernels in FORMS[form]
    ]
    spatial, *window = zip(*drawn, strict=True)
    count = draw(st.sampled_from([1, 3, 17] if form == "wide" else channels))
    x = np.random.default_rng(0).standard_normal((draw(st.integers(1, 2)), count, *spatial))
    options = dict(zip(("kernel_size", "stride", "padding", "dilation"), window, strict=True))
    return x.astype(draw(st.sampled_from(dtypes))), options | {"ceil_mode": ceil_mode}


def unpooling_of(x, options):
    """Return the options that take an undilated pooling's result back to the size of `x`."""
    window = {name: options[name] for name in ("kernel_size", "stride", "padding")}
    return window | {"output_size": x.shape[2:]}


@pytest.mark.parametrize("form", ["2-D", "3-D", "4-D"])
@settings(max_examples=15)
@given(data=st.data())
def test_the_reference_combines_axes_as_brute_force_does(form, data):
    x, options = data.draw(poolings(form, [np.float64], channels=[1]))
    x, spatial, (*window, ceil_mode) = x[:1], x.shape[2:], options.values()
    each_axis = [windows_on(*axis, ceil_mode) for axis in zip(spatial, *window, strict=True)]
    means, winners = [], []
    for sides in itertools.product(*each_axis):
        taps = list(itertools.product(*sides))
        real = [t for t in taps if all(0 <= p < n for p, n in zip(t, spatial, strict=True))]
        means.append(sum(x[0, 0][t] for t in real) / len(taps))
        winners.append(np.ravel_multi_index(max(real, key=x[0, 0].__getitem__), spatial))
    assert_allclose(REFERENCE.average_pool(x, **options).ravel(), means, atol=1e-12)
    assert_array_equal(REFERENCE.max_pool(x, **options, return_indices=True)[1].ravel(), winners)


# Random geometry

in_every_form = pytest.mark.parametrize("form", FORMS)
any_layout = given(data=st.data(), channels_last=st.booleans(), threads=st.sampled_from([1, 3]))


def verified(op, *arrays, channels_last, threads, **options):
    """Run an op forward and backward, each held to the reference, and return its result."""
    arrays = map(to_last, arrays) if channels_last else arrays
    with registry.verifying(), forcing(threads):
        y, pullback = op.vjp(*arrays, channels_last=channels_last, **options)
        pullback(np.random.default_rng(1).standard_normal(y.shape))
    return np.moveaxis(y, -1, 1) if channels_last else y


@in_every_form
@settings(max_examples=15)
@any_layout
def test_max_pool_matches_the_reference(kernels, form, data, channels_last, threads):
    x, options = data.draw(poolings(form))
    if data.draw(st.booleans(), label="with ties and extremes"):
        x = np.select([x > 2, x > 1.7, x < -0.5], [nan, inf, -inf], x.round()).astype(x.dtype)
    y = verified(kernels.max_pool, x, channels_last=channels_last, threads=threads, **options)
    for layout in (x, np.moveaxis(to_last(x), -1, 1)):
        assert_array_equal(kernels.max_pool(layout, **options), y, strict=True)


@in_every_form
@settings(max_examples=15)
@any_layout
def test_average_pool_matches_the_reference(kernels, form, data, channels_last, threads):
    x, options = data.draw(poolings(form))
    options["count_include_pad"] = data.draw(st.booleans())
    y = verified(kernels.average_pool, x, channels_last=channels_last, threads=threads, **options)
    assert y.dtype == x.dtype


@in_every_form
@settings(max_examples=10)
@any_layout
def test_unpoolings_match_the_reference(kernels, form, data, channels_last, threads):
    x, options = data.draw(poolings(form, dilated=False))
    y, indices = kernels.max_pool(x, return_indices=True, **options)
    how = {"channels_last": channels_last, "threads": threads}
    spread = verified(kernels.unpool, y, **unpooling_of(x, options), **how)
    scattered = verified(kernels.max_unpool, y, indices[..., ::-1], output_size=x.shape[2:], **how)
    assert spread.shape == scattered.shape == x.shape


@settings(max_examples=25)
@given(data=st.data(), form=st.sampled_from(["1-D", "2-D", "3-D", "4-D"]))
def test_each_backward_pass_is_the_adjoint(ops, data, form):
    x, options = data.draw(poolings(form, [np.float64], channels=[1, 3]))
    assert_adjoint(ops.average_pool, x, **options)
    assert_adjoint(ops.max_pool, x, **options)
    assert_adjoint(
        ops.max_unpool, *ops.max_pool(x, return_indices=True, **options), output_size=x.shape[2:]
    )


@settings(max_examples=25)
@given(data=st.data(), form=st.sampled_from(["1-D", "2-D", "3-D", "4-D"]))
def test_unpool_is_the_adjoint_of_summing_windows(ops, data, form):
    x, options = data.draw(poolings(form, [np.float64], channels=[1, 3], dilated=False))
    # Padding enough to take in any overhang makes every divisor the whole window.
    counts = ops.max_pool(x, **options).shape[2:]
    sides = zip(x.shape[2:], counts, *list(options.values())[:3], strict=True)
    padding = [(b, max(s * (n - 1) + k - b - size, 0)) for size, n, k, s, (b, _) in sides]
    means = ops.average_pool(x, **options | {"padding": padding, "ceil_mode": False})
    spread = ops.unpool(means, **unpooling_of(x, options))
    area = math.prod(options["kernel_size"])
    assert np.sum(x * spread) == pytest.approx(area * np.sum(means * means))


# float16

HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16)


@pytest.mark.parametrize("name", ["max_pool", "average_pool", "unpool"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_every_float16_value_survives_a_window_of_one(ops, name, channels_last):
    x = HALVES.reshape(1, 256, 256)
    y = ops[name](x, kernel_size=1, channels_last=channels_last)
    with np.errstate(invalid="ignore"):  # Some of the NaNs are signalling ones.
        assert_array_equal(y, x, strict=True)


@pytest.mark.parametrize("channels_last", [False, True])
def test_float16_sums_round_once_to_the_nearest_even(ops, rng, channels_last):
    finite = HALVES[np.isfinite(HALVES)]
    # Each value with its neighbour, for ties, and with any other, for every other remainder.
    x = np.stack([np.roll(finite, 1), finite, rng.permutation(finite)], axis=1)[None]
    wide = np.pad(x.astype(np.float32), ((0, 0), (0, 0), (1, 1)))
    sums = wide[..., 1:] + wide[..., :-1]
    layout = to_last if channels_last else np.asarray
    window = {"kernel_size": 2, "stride": 1, "channels_last": channels_last}
    with np.errstate(over="ignore"):
        assert_array_equal(ops.unpool(layout(x), **window), layout(sums.astype(np.float16)))
    means = (sums[..., 1:-1] / 2).astype(np.float16)
    assert_array_equal(ops.average_pool(layout(x), **window), layout(means))


def test_float16_sums_neither_stall_nor_overflow(ops):
    ones = line([1] * 5000, np.float16)
    assert ops.max_unpool(ones, np.zeros(ones.shape, int), output_size=1).item() == 5000
    assert gradient(ops.unpool, ones[..., :1], kernel_size=5000).item() == 5000
    assert ops.average_pool(ones * 1024, kernel_size=5000).item() == 1024


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("name", ["max_pool", "average_pool"])
def test_same_padding_gives_a_window_for_each_stride_begun(ops, name, ceil_mode):
    for size, kernel, stride in np.ndindex(7, 4, 4):
        window = {"kernel_size": kernel + 1, "stride": stride + 1, "ceil_mode": ceil_mode}
        y = ops[name](np.ones((1, 1, size)), padding="same", **window)
        assert y.shape == (1, 1, -(-size // (stride + 1)))


def test_padding_by_name_puts_the_odd_pad_after(ops):
    x = [[[1, 2, 3, 4, -5]]]
    assert_array_equal(ops.max_pool(x, kernel_size=2, padding="valid"), [[[2, 4]]])
    assert_array_equal(ops.max_pool(x, kernel_size=2, padding="same"), [[[2, 4, -5]]])
    assert_array_equal(ops.average_pool(x, kernel_size=2, padding="same"), [[[1.5, 3.5, -2.5]]])
