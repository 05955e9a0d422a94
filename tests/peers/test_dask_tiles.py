"""Dask arrays that are chunked along their spatial axes."""

import runpy
from pathlib import Path

import dask
import dask.array as da
import distributed
import numpy as np
import pytest
import scipy.ndimage
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import opdeck
from opdeck import ops, registry
from opdeck.core.tree import leaves, map_leaves
from opdeck.testing.cases import samples_of

from ..conftest import ALIGNS, REGIONS, python, to_last
from .test_dask import never

WINDOWED = ["max_pool", "average_pool", "conv", "fused_conv", "conv_transpose", "unpool"]
TILED = [*WINDOWED, "resize", *REGIONS, "roi_align_rotated", "multiscale_roi_align"]
X = np.random.default_rng(0).standard_normal((2, 3, 20, 24))
LAZY = da.from_array(X, (1, -1, 5, 8))


def unevenly(array, rng, channels_last=False):
    """Cut every axis but the channels at up to three places, which can leave a chunk empty."""

    def chunks(size):
        return tuple(np.diff([0, *np.sort(rng.integers(size + 1, size=3)), size]).tolist())

    each = [chunks(size) for size in array.shape]
    each[0] = tuple(filter(None, each[0])) or (0,)
    each[-1 if channels_last else 1] = -1
    return da.from_array(array, each)


def assert_same(op, arguments, lazy):
    with dask.config.set(scheduler=never):
        found = leaves(op(**arguments | lazy))
    computed = dask.compute(*found, scheduler="sync")
    for form, result, expected in zip(found, computed, leaves(op(**arguments)), strict=True):
        assert (form.shape, form.dtype) == (result.shape, result.dtype)
        assert (form.shape, form.dtype) == (expected.shape, expected.dtype)
        size = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        assert_allclose(result, expected, rtol=1e-10, atol=1e-10 * size * (size < 1e9))


@pytest.mark.parametrize("name", TILED)
def test_an_ops_samples_give_what_they_do_in_memory(name, rng):
    op = getattr(ops, name)
    for sample in samples_of(op._definition, rng):
        if name in ALIGNS:  # Moving a box rounds its samples, so a weight of 0 can become 1e-16.
            sample["x"] = np.nan_to_num(sample["x"], posinf=9, neginf=-9)
        last = sample.get("channels_last", False)
        lazy = {
            key: map_leaves(lambda a, last=last: unevenly(a, rng, last), sample[key])
            for key in op._definition.per_sample
            if sample.get(key) is not None
        }
        assert_same(op, sample, lazy)


def random_window(name, rng):
    rank = rng.integers(1, 3)
    x = rng.standard_normal((1, 2, *rng.integers(1, 14, rank)))
    kernel = rng.integers(1, 5, rank).tolist()
    call = {"x": x, "stride": rng.integers(1, 5, rank).tolist()}
    call["padding"] = (rng.integers(0, 5, (rank, 2)) * rng.integers(2)).tolist()
    if name != "unpool":
        call["dilation"] = rng.integers(1, 4, rank).tolist()
    if "conv" in name:
        call |= {"weight": rng.standard_normal((2, 2, *kernel)), "bias": rng.standard_normal(2)}
    else:
        call["kernel_size"] = kernel
    if name in ("max_pool", "average_pool"):
        flag = "return_indices" if name == "max_pool" else "count_include_pad"
        call |= {"ceil_mode": bool(rng.integers(2)), flag: bool(rng.integers(2))}
    if name in ("conv_transpose", "unpool"):
        least = getattr(ops, name)(**call).shape[2:]
        call["output_size"] = (least + rng.integers(-1, 3, rank) * rng.integers(2)).tolist()
    elif rng.random() < 0.2:
        call["padding"] = "same"
    if name == "fused_conv":
        call |= {"residual": rng.standard_normal(ops.conv(**call).shape), "activation": "relu"}
    getattr(ops, name)(**call)
    return call


@pytest.mark.parametrize("name", WINDOWED)
def test_any_stride_dilation_padding_and_chunks(name, rng):
    count = 0
    while count < 120:
        try:
            call = random_window(name, rng)
        except ValueError:
            continue
        names = (
            ["x", "residual"][count % 3 == 1 : 1 + (count % 3 > 0)] if "residual" in call else "x"
        )
        assert_same(getattr(ops, name), call, {key: unevenly(call[key], rng) for key in names})
        count += 1


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32])
def test_other_dtypes_and_winograds_layers_agree_to_rounding(dtype, rng):
    x, weight = rng.integers(9, size=(1, 32, 30, 41)).astype(dtype), rng.random((32, 32, 3, 3))
    for call in (
        lambda x: ops.conv(x, weight.astype(np.float32), padding=1),
        lambda x: ops.resize(x, scale=0.7, mode="cubic", antialias=True),
        lambda x: ops.roi_average_align(x, [[3.3, 2, 40, 25]], output_size=3),
    ):
        found, expected = call(da.from_array(x, (1, -1, 14, 17))).compute(), call(x)
        assert found.dtype == expected.dtype
        assert_allclose(found, expected, rtol=16 * np.finfo(found.dtype).eps)


def test_indices_refer_to_a_plane_too_large_for_int32():
    x = da.ones((1, 1, 2**16, 2**16), chunks=(1, 1, (2**16 - 4, 4), (2**16 - 4, 4)), dtype="f4")
    _, indices = ops.max_pool(x, kernel_size=2, return_indices=True)
    assert indices[0, 0, -1, -1].compute() == (2**16 - 2) * (2**16 + 1)


def test_even_chunks_stay_even_and_need_no_halo_where_windows_do_not_overlap():
    assert ops.conv(LAZY, X[:, :, :3, :3], padding=1).chunks[2:] == LAZY.chunks[2:]
    pooled = ops.max_pool(LAZY.rechunk((1, -1, 10, 8)), kernel_size=2)
    assert pooled.chunks[2:] == ((5, 5), (4, 4, 4))
    assert not any(
        "-halos-" in key[0] or "-part-" in key[0]
        for key in pooled.__dask_graph__()
        if isinstance(key, tuple)
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda: ops.conv(LAZY, X[:, :, :3, :3], padding=2, stride=(2, 1)),
        lambda: ops.conv_transpose(LAZY, X.swapaxes(0, 1)[..., :3, :3], stride=2),
        lambda: ops.max_pool(LAZY, kernel_size=2, padding=1),
        lambda: ops.resize(LAZY, scale=0.3),
    ],
)
def test_regular_chunks_give_regular_chunks(call):
    for *chunks, last in call().chunks[2:]:
        assert len(set(chunks)) == 1
        assert last <= chunks[0]


def test_resize_does_not_drop_a_mask():
    with pytest.raises(TypeError, match="masked array"):
        ops.resize(da.ma.masked_greater(LAZY, 0), scale=2).compute()


def test_a_plugin_can_reflect_further_than_its_window_reaches(catalogues):
    @opdeck.op(
        outputs=lambda x: opdeck.Spec((*x.shape[:2], x.shape[2] + 6), x.dtype),
        per_sample="x",
        window=lambda: {"kernel_size": 1, "padding": 3},
    )
    def reflected(x):
        return np.pad(x, ((0, 0), (0, 0), (3, 3)), "reflect")

    assert_same(reflected, {"x": X[0]}, {"x": da.from_array(X[0], (-1, -1, (1, 22, 1)))})


def watched(array, chunks):
    """Return a Dask array, and the set of the spatial places of those chunks that get read."""
    read = set()

    def note(block, block_id):
        read.add(block_id[2:])
        return block

    return da.from_array(array, chunks).map_blocks(note, meta=array[:0, :0, :0, :0]), read


@pytest.mark.parametrize("name", REGIONS)
def test_regions_read_only_the_chunks_that_their_boxes_touch(name):
    x, read = watched(X[:1], (1, -1, 5, 8))
    regions = {"boxes": [[17, 16, 30, 19], [6, 1, 10, 3], [1, 11, 3, 13]], "output_size": 2}
    assert_same(getattr(ops, name), regions | {"x": X[:1]}, {"x": x})
    assert read == {(3, 2), (0, 0), (0, 1), (2, 0)}


@pytest.mark.parametrize("name", [*REGIONS, "roi_align_rotated"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_boxes_across_borders_and_edges(name, channels_last, rng, monkeypatch):
    monkeypatch.setattr("opdeck.compat._dask.rows._CHUNK_BYTES", 5000)
    corners = rng.uniform(-12, 56, (200, 2))
    boxes = np.hstack([corners, corners + rng.uniform(-4, 20, (200, 2))])
    boxes[::2] = boxes[::2].round()
    call = {"x": to_last(X) if channels_last else X, "channels_last": channels_last}
    call |= {
        "batch_indices": rng.integers(2, size=200),
        "output_size": (2, 4),
        "spatial_scale": 0.5,
    }
    variations = [{"inclusive": True}, {"box_format": "yxyx"}]
    if name == "roi_align_rotated":
        boxes = np.hstack([corners, abs(boxes[:, 2:] - corners), rng.uniform(-400, 400, (200, 1))])
        variations = [{}, {"sampling_ratio": 2}]
    elif "align" in name:
        variations[:1] = [{"aligned": True}, {"aligned": True, "sampling_ratio": (1, 2)}]
    for options in variations:
        lazy = {"x": unevenly(call["x"], rng, channels_last)}
        assert_same(getattr(ops, name), call | options | {"boxes": np.float32(boxes)}, lazy)


def declare_median(window=lambda size: {"kernel_size": size, "padding": size // 2}):
    @opdeck.op(outputs=lambda x: (x, x), per_sample=("x", "guide"), window=window, api=4)
    def median(x, guide=None, *, size):
        """Reflects at the edges, which a halo of zeros would get wrong."""
        y = scipy.ndimage.median_filter(x if guide is None else x * guide, (1, 1, size, size))
        return y, -y

    return median


@pytest.mark.parametrize("guide", [None, X[:, :1] ** 2], ids=["alone", "guided"])
def test_a_plugins_op_can_declare_its_window(catalogues, rng, guide):
    for size in (1, 3, 9):
        call = {"x": X, "guide": guide, "size": size}
        assert_same(declare_median(), call, {"x": unevenly(X, rng)})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.group_norm(LAZY, None, None, groups=1), ValueError, "along axis 0 alone"),
        (lambda: ops.adaptive_average_pool(LAZY, output_size=1), ValueError, "axis 0 alone"),
        (lambda: declare_median(None)(LAZY, size=3), ValueError, "axis 0 alone"),
        (
            lambda: ops.max_pool(LAZY.rechunk({1: 2}), kernel_size=2),
            ValueError,
            r"channels must be in one chunk: use .rechunk\({1: -1}\)",
        ),
        (
            lambda: ops.max_pool(LAZY, kernel_size=2, channels_last=True),
            ValueError,
            "on axis 3, but its channels",
        ),
        (
            lambda: registry.get("resize", backend="reference")(LAZY, scale=2),
            ValueError,
            "pinned to reference",
        ),
        (lambda: declare_median(lambda: 3)(LAZY, size=3), TypeError, "window is 3, but must be"),
        (
            lambda: declare_median(lambda: {"kernel_size": 3})(LAZY, size=3),
            ValueError,
            r"window gives the spatial sizes \(18, 22\), but its result has shape",
        ),
        (lambda: declare_median()(LAZY, X[..., :1], size=3), ValueError, "guide has shape"),
        (
            lambda: ops.roi_max_pool(LAZY, [[0, 0, np.nan, 1]], [0], output_size=1),
            ValueError,
            "finite",
        ),
    ],
)
def test_anything_else_is_refused_without_computing(catalogues, call, error, message):
    with dask.config.set(scheduler=never), pytest.raises(error, match=message):
        call()


MEMORY_LIMIT = 400 << 20
TILE, TILES = 512, 36


@pytest.fixture
def never_pausing():
    """Too much memory must kill a worker and fail the test, and not pause it for ever."""
    with dask.config.set({"distributed.worker.memory.pause": False}):
        yield


@pytest.mark.usefixtures("never_pausing")
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_cluster_filters_and_crops_a_zarr_image_several_times_its_memory(tmp_path, rng):
    def pattern():
        return np.random.default_rng(1).integers(4, size=(1, 2, TILE, TILE)).astype(np.float32)

    tile = pattern()
    numbers = np.arange(TILES**2, dtype=np.float32).reshape(TILES, TILES)

    def part(rows, columns):
        """Each tile of the image is one pattern, plus its own number."""
        y, x = np.ix_(rows, columns)
        return tile[..., y % TILE, x % TILE] + numbers[y // TILE, x // TILE]

    def network(x):
        return ops.max_pool(ops.conv(x, weight, padding=1), kernel_size=3, stride=2, padding=1)

    weight = rng.integers(-2, 3, (1, 2, 3, 3)).astype(np.float32)
    corners = rng.integers(TILE * TILES - 40, size=(10_000, 2))
    boxes = np.hstack([corners, corners + 32])
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        memory_limit=MEMORY_LIMIT,
        host="127.0.0.1",
        dashboard_address=None,
        local_directory=tmp_path,
    )
    with cluster, distributed.Client(cluster):
        da.from_array(numbers[None, None], 1).map_blocks(
            lambda number: pattern() + number, chunks=tile.shape, dtype=np.float32
        ).to_zarr(tmp_path / "image.zarr")
        image = da.from_zarr(tmp_path / "image.zarr")
        assert image.nbytes > 3 * 2 * MEMORY_LIMIT
        network(image).to_zarr(tmp_path / "result.zarr")
        crops = ops.roi_average_pool(image, boxes, output_size=4).compute()

    result, last = zarr.open_array(tmp_path / "result.zarr"), TILE * (TILES - 2)
    for top, left in [(0, 0), (5 * TILE, 20 * TILE), (last, last)]:
        expected = network(part(top + np.arange(2 * TILE), left + np.arange(2 * TILE)))
        inner = np.s_[..., bool(top) : TILE - (top < last), bool(left) : TILE - (left < last)]
        found = result[..., top // 2 : top // 2 + TILE, left // 2 : left // 2 + TILE]
        assert_array_equal(found[inner], expected[inner])
    patches = np.vstack([part(y + np.arange(32), x + np.arange(32)) for x, y in corners])
    assert_array_equal(crops, patches.reshape(-1, 2, 4, 8, 4, 8).mean(axis=(3, 5)))


def test_the_whole_slide_example_finds_what_it_would_in_memory(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "whole_slide.py"
    assert "10000 patches" in python(script, tmp_path, "--tiles", 3)
    slide = zarr.open_array(tmp_path / "slide.zarr")[...]
    expected = runpy.run_path(str(script))["stain_map"](slide)
    assert_allclose(zarr.open_array(tmp_path / "stain.zarr")[...], expected, rtol=1e-5, atol=1e-5)
