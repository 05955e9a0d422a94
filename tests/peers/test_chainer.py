"""Parity with Chainer 7.8.1, whose functions these ops descend from."""

import numpy as np
import pytest

from ..conftest import ALIGNS, ROI_POOLS
from .conftest import assert_parity, region_arrays
from .legacy import functions
from .oracles import by_chainer

pytestmark = pytest.mark.filterwarnings("ignore:::chainer")


def as_chainer(name, *arrays, **options):
    """Return Chainer's form of a call, as a function of `x`. All conventions are turned here."""
    if name in ALIGNS + ROI_POOLS:
        boxes, images = arrays
        regions = boxes[:, [1, 0, 3, 2]], np.int32(images)
        function = getattr(functions, f"{name}ing_2d" if name in ROI_POOLS else f"{name}_2d")
        # Its empty maxima are always -inf.
        assert options.pop("fill", None) == (-np.inf if "max" in name else None)
        outsize = options.pop("output_size")
        return lambda x: function(x, *regions, outsize, **options)

    window = options["kernel_size"], options["stride"], options["padding"]
    if name == "max_pool":
        return lambda x: functions.max_pooling_nd(x, *window, cover_all=options["ceil_mode"])
    if name == "average_pool":
        pad_value = 0 if options["count_include_pad"] else None
        return lambda x: functions.average_pooling_nd(x, *window, pad_value=pad_value)
    if name == "unpool":
        return lambda x: functions.unpooling_nd(x, *window, cover_all=False)

    # Its indices count within each window, so it needs the pooling's geometry.
    (indices,), (size, stride, padding), plane = arrays, window, options["output_size"]
    places = np.array(np.unravel_index(indices, plane))
    rows, columns = places - (np.indices(indices.shape)[2:] * stride - padding)
    within = np.int32(rows * size + columns)
    return lambda x: functions.upsampling_2d(x, within, *window, outsize=plane, cover_all=False)


def assert_like_chainer(op, x, *arrays, **options):
    assert_parity(op, by_chainer(as_chainer(op.name, *arrays, **options)), x, *arrays, **options)


def region_options(name):
    # Bins in powers of two are exact in Chainer's floating-point arithmetic.
    options = {"output_size": (2, 4), "spatial_scale": 0.5}
    return options | {"fill": -np.inf} if "max" in name else options


@pytest.mark.parametrize("name", ALIGNS)
@pytest.mark.parametrize("ratio", [None, 2, (1, 3), (None, 2)])
def test_align(ops, rng, name, ratio):
    arrays = region_arrays(rng, np.float32)
    assert_like_chainer(ops[name], *arrays, sampling_ratio=ratio, **region_options(name))


@pytest.mark.parametrize("name", ROI_POOLS)
def test_region_pooling(ops, rng, name):
    assert_like_chainer(ops[name], *region_arrays(rng, np.float64), **region_options(name))


@pytest.mark.parametrize("spatial", [(14,), (8, 11), (5, 8, 7)])
@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 2, 0), (3, 2, 1), (3, 1, 0)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(("max_pool", {"ceil_mode": flag}) for flag in (False, True)),
        *(("average_pool", {"count_include_pad": flag}) for flag in (False, True)),
        ("unpool", {}),
    ],
)
def test_windows(ops, rng, name, options, spatial, size, stride, padding):
    x = rng.standard_normal((2, 3, *spatial))
    assert_like_chainer(ops[name], x, kernel_size=size, stride=stride, padding=padding, **options)


@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 2, 0), (3, 2, 1), (3, 1, 0)])
def test_max_unpool(ops, rng, size, stride, padding):
    window = {"kernel_size": size, "stride": stride, "padding": padding}
    x, indices = ops.max_pool(rng.standard_normal((2, 3, 8, 11)), return_indices=True, **window)
    peer = by_chainer(as_chainer("max_unpool", indices, output_size=(8, 11), **window))
    assert_parity(ops.max_unpool, peer, x, indices, output_size=(8, 11))
