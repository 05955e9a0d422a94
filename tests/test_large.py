"""Arrays past 2^31 elements. The system maps zeros lazily, so reading them takes no memory."""

import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opdeck import ops, registry

from .conftest import REGIONS

MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
pytestmark = pytest.mark.skipif(MEMORY < 10 << 30, reason="needs 10 GB of memory")

SIDE = 46_400  # Its square is past 2^31.
SHAPES = {
    "one plane": (1, 1, SIDE, SIDE),
    "many channels": (1, 2100, 1024, 1024),
    "many images": (1050, 2, 1024, 1024),
}
CORNER = np.s_[-1, -1, -2:, -2:]


@pytest.fixture(params=SHAPES)
def shape(request):
    return SHAPES[request.param]


def zeros(shape, channels_last):
    if not channels_last:
        return np.zeros(shape, np.float16)
    return np.moveaxis(np.zeros((shape[0], *shape[2:], shape[1]), np.float16), -1, 1)


@pytest.fixture(params=[False, True], ids=["channels-first", "channels-last"])
def x(request, shape):
    """Zeros, but for the last two rows and columns of the last plane."""
    array = zeros(shape, request.param)
    array[CORNER] = [[1, 2], [3, 6]]
    return array


def corner_windows(shape):
    return {"kernel_size": 2, "stride": shape[-1] - 2}


def corner_box(shape):
    return [[shape[-1] - 2, shape[-1] - 2, shape[-1], shape[-1]]], [shape[0] - 1]


def test_pooling_reads_the_far_corner(x):
    y, indices = ops.max_pool(x, **corner_windows(x.shape), return_indices=True)
    assert (y[-1, -1, -1, -1], indices[-1, -1, -1, -1]) == (6, x.shape[-1] ** 2 - 1)
    assert indices.dtype == (np.int64 if x.shape[-1] == SIDE else np.int32)
    assert ops.max_pool(x, **corner_windows(x.shape)).sum() == 6
    assert ops.average_pool(x, **corner_windows(x.shape)).sum() == 3


def test_a_single_axis_can_be_past_2_to_the_31():
    x = np.zeros((1, 1, 2**31 + 40), np.float16)
    x[..., -2:] = [2, 4]
    window = {"kernel_size": 40, "stride": 2**31}
    assert_array_equal(ops.max_pool(x, **window, return_indices=True)[1], [[[0, 2**31 + 39]]])
    assert_array_equal(ops.average_pool(x, **window), np.float16([[[0, 6 / 40]]]))


@pytest.mark.parametrize(("size", "dtype"), [(2**31, np.int32), (2**31 + 1, np.int64)])
def test_indices_are_int32_for_as_long_as_they_fit(size, dtype):
    x = np.zeros((1, 1, size), np.float16)
    _, indices = ops.max_pool(x, kernel_size=1, stride=size - 1, return_indices=True)
    assert_array_equal(indices, np.array([[[0, size - 1]]], dtype), strict=True)


def test_gathering_reads_the_far_corner(x):
    small = np.zeros_like(x[..., :1, :2])
    indices = np.full(small.shape, x.shape[-1] ** 2 - 1)
    if not x.flags.c_contiguous:
        small = zeros(small.shape, channels_last=True)
    dx = registry.get("max_unpool_backward")(x, small, indices, output_size=x.shape[2:])
    assert (dx[-1, -1].tolist(), dx.sum()) == ([[6, 6]], 12)


@pytest.mark.parametrize("name", REGIONS)
def test_regions_read_the_far_corner(x, name):
    options = {"aligned": True} if "align" in name else {}
    y = registry.get(name)(x, *corner_box(x.shape), output_size=1, **options)
    assert y[0, -1].item() == y.sum() == (6 if "max" in name else 3)


def test_gradients_reach_the_far_corner():
    # These write all 4.4 GB, so they take turns with one array, in one test.
    shape = SHAPES["many images"]
    x, dx = np.zeros(shape, np.float16), np.empty(shape, np.float16)
    dy = np.full((*shape[:2], 2, 2), 4, np.float16)
    indices = np.full(dy.shape, shape[-1] ** 2 - 1)
    calls = {
        "average_pool": ((dy, x), corner_windows(shape), [[1, 1], [1, 1]]),
        "max_pool": ((dy, x, indices), corner_windows(shape), [[0, 0], [0, 16]]),
        "roi_average_pool": ((dy[:1], x, *corner_box(shape)), {"output_size": 2}, [[4, 4], [4, 4]]),
    }
    for name, (arrays, options, expected) in calls.items():
        registry.get(f"{name}_backward")(*arrays, **options, out=dx)
        assert_array_equal(dx[CORNER], expected, name)


def test_lookups_reach_the_end_of_a_table():
    table = np.zeros((SIDE, SIDE), np.float16)
    table[-1, -2:] = 3, 4
    last, x = SIDE - 1, np.ones((1, SIDE), np.float16)
    assert_array_equal(ops.embedding([last], table)[0], table[-1])
    assert_array_equal(ops.coo_matmul([2], [0], [last], table, num_rows=1)[0], 2 * table[-1])
    assert ops.negative_sampling(-x, [[last]], table) == np.float16(np.logaddexp(0, 7))


def test_losses_reach_the_last_item():
    logits = np.zeros((SIDE, SIDE), np.float16)
    logits[-1, -1] = 100
    only_last = (np.arange(SIDE) == SIDE - 1).astype(int)
    assert ops.softmax_cross_entropy(logits, only_last, ignore_index=0) == 100
    labels = np.ones((SIDE, 1), int)
    assert ops.ctc_loss(logits[None], labels, only_last, only_last, reduction="sum") == 100
    assert ops.ctc_greedy_decode(logits[None], only_last)[0][-1] == SIDE - 1


def test_elementwise_ops_optimisers_and_normalisation_reach_the_far_corner():
    # As above, they take turns with one array.
    shape = SHAPES["many images"]
    x, y = np.zeros(shape, np.float16), np.empty(shape, np.float16)
    x[CORNER] = [[1, 2], [3, 6]]
    ops.maximum(x, np.float16([0, 2])[:, None, None], out=y)
    assert_array_equal(y[CORNER], [[2, 2], [3, 6]])
    ops.sgd(y, x, lr=2)
    assert_array_equal(y[CORNER], [[0, -2], [-3, -6]])
    ops.local_response_norm(x, k=4, alpha=0, beta=0.5, out=y)
    assert_array_equal(y[CORNER], x[CORNER] / 2)
    mean, variance = np.zeros((2, 2))
    ops.batch_norm(x, [1, 2], [0, 0], mean, variance, training=True, decay=0, eps=1, out=y)
    assert mean * x.size / 2 == pytest.approx([0, 12])
    assert_array_equal(y[CORNER], x[CORNER] * 2)
