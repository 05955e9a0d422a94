"""Dask arrays: on the local scheduler, and on a cluster of processes."""

import pickle

import dask
import dask.array as da
import distributed
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opdeck
from opdeck import ops, registry
from opdeck.core.tree import leaves, map_leaves
from opdeck.ops.samples.roi import random_boxes, random_volumes
from opdeck.testing.cases import samples_of

from ..conftest import BUILT_IN, NAMESAKE, python

PER_SAMPLE = [name for name in BUILT_IN if registry.get(name)._definition.per_sample]
X = np.random.default_rng(0).standard_normal((7, 40, 8, 9), np.float32)
LAZY = da.from_array(X, ((3, 1, 3), -1, -1, -1))


def never(*_, **__):
    raise AssertionError("a Dask array was computed")


def assert_lazy_and_equal(op, lazy_arguments, arguments):
    with dask.config.set(scheduler=never):
        lazy = op(**lazy_arguments)
    expected = op(**arguments)
    for result, array in zip(leaves(lazy), leaves(expected), strict=True):
        assert (result.shape, result.dtype) == (array.shape, array.dtype)
        assert_array_equal(result.compute(), array, strict=True)


@pytest.mark.parametrize("holder", [list, np.array])
def test_a_graph_keeps_the_options_of_its_own_call(holder):
    size = holder([2, 2])
    lazy = ops.max_pool(LAZY, kernel_size=size, stride=4)
    size[:] = [3, 3]
    assert_array_equal(lazy.compute(), ops.max_pool(X, kernel_size=2, stride=4))


@pytest.mark.parametrize("holder", [np.ndarray.tolist, np.copy])
@pytest.mark.parametrize("chunks", [LAZY.chunks, (3, -1, 4, 4)], ids=["batch", "spatial"])
def test_a_graph_keeps_the_weights_and_boxes_of_its_own_call(holder, chunks):
    x, weight, boxes = da.from_array(X, chunks), X[:2, :, :1, :1], np.float32([[1, 1, 6, 6]])
    given = holder(weight), holder(boxes)
    lazy = ops.conv(x, given[0]), ops.roi_max_pool(x, given[1], [2], output_size=2)
    for array in given:
        array[0] = holder(np.zeros_like(array[0]))
    assert_allclose(lazy[0].compute(), ops.conv(X, weight), rtol=1e-5, atol=1e-5)
    assert_array_equal(lazy[1].compute(), ops.roi_max_pool(X, boxes, [2], output_size=2))


@pytest.mark.parametrize("chunks", [LAZY.chunks, (3, -1, 4, 4)], ids=["batch", "spatial"])
def test_equal_calls_share_their_keys_and_others_do_not(chunks):
    x, weight = da.from_array(X, chunks), X[:2, :, :3, :3]
    first, again = ops.conv(x, weight), ops.conv(x, weight.copy())
    assert first.name == again.name
    assert set(first.__dask_graph__()) == set(again.__dask_graph__())
    pinned = registry.get("conv", backend="reference")
    others = ops.conv(x, -weight), ops.conv(-x, weight), ops.conv(x, weight, padding=1)
    assert len({array.name for array in (first, pinned(x, weight), *others)}) == 5
    square = np.ascontiguousarray(weight)
    assert ops.conv(x, square).name != ops.conv(x, square.swapaxes(2, 3)).name


def test_a_redeclared_op_and_another_handle_get_keys_of_their_own(catalogues):
    def declare(factor):
        @opdeck.op(outputs=lambda x: x, per_sample="x")
        def scaled(x, *, handle=None):
            return factor * x

        return scaled

    once, twice = declare(1), declare(2)
    assert_array_equal(dask.compute(once(LAZY), twice(LAZY)), [X, 2 * X])
    assert twice(LAZY).name == twice(LAZY).name
    with dask.config.set({"tokenize.ensure-deterministic": True}):
        assert twice(LAZY, handle=object()).name != twice(LAZY, handle=object()).name


WITH_QUERY_PLANNING = """
import dask, dask.array as da, numpy as np
from opdeck import ops

assert da.array_expr_enabled()
x = np.random.default_rng(0).random((3, 2, 9, 10))

def network(x, weight):
    maps = ops.conv(x + 1, weight, padding=1)
    y, indices = ops.max_pool(maps, kernel_size=2, return_indices=True)
    crops = ops.roi_max_pool(y, [[0, 0, 3, 3], [1, 0, 2, 4]], [2, 0], output_size=2)
    return y[1:], indices, ops.resize(y, scale=1.5), ops.relu(crops).sum(axis=0)

for chunks in [(2, -1, -1, -1), (2, -1, 4, 3)]:
    lazy = da.from_array(x, chunks)
    for weight in (x[:, :, :3, :3], x[:, :, 3:6, :3]):
        for found, expected in zip(network(lazy, weight), network(x, weight)):
            np.testing.assert_allclose(found.compute(), expected)
    assert network(lazy, weight)[0].name == network(lazy, weight)[0].name
    once, twice = (ops.conv(lazy, n * weight) for n in (1, 2))
    np.testing.assert_allclose((twice - once).compute(), ops.conv(x, weight))
"""


def test_calls_work_with_query_planning():
    python("-c", WITH_QUERY_PLANNING, DASK_ARRAY__QUERY_PLANNING=True)


def test_pooling_convolution_activations_and_regions_are_per_sample():
    named = {"max_pool", "unpool", "conv", "conv_transpose", "relu", "lerp", "group_norm"}
    assert named | {"roi_max_align", "multiscale_roi_align"} <= set(PER_SAMPLE)


@pytest.mark.parametrize("name", PER_SAMPLE)
def test_an_ops_samples_give_the_same_bits_one_image_at_a_time(name):
    op, count = registry.get(name), 0
    for sample in list(samples_of(op._definition, np.random.default_rng(0)))[:6]:
        key = op._definition.per_sample[0]
        batches = {np.shape(array)[:1] for array in leaves(sample[key])}
        broadcasts = op._definition.elementwise and np.shape(sample[key]) != op(**sample).shape
        if not (broadcasts or batches & {(), (0,)}):
            lazy = map_leaves(lambda a: da.from_array(a, (1, *a.shape[1:])), sample[key])
            assert_lazy_and_equal(op, sample | {key: lazy}, sample)
            count += 1
    assert count


def test_boxes_in_volumes_go_to_their_blocks(rng):
    x, boxes = X.reshape(7, 8, 5, 8, 9), random_volumes(rng, 4, (2, 8), (5, 8, 9))
    regions = {"boxes": boxes, "batch_indices": [6, 0, 3, 1], "output_size": 2}
    regions["spatial_scale"], lazy = (1, 0.5, 0.75), da.from_array(x, (2, *x.shape[1:]))
    assert_lazy_and_equal(ops.roi_average_align, regions | {"x": lazy}, regions | {"x": x})


def test_a_winograd_layer_has_the_same_bits_in_any_blocks():
    layer = {"weight": X[:4, :, :3, :3].repeat(9, axis=0), "padding": 1}
    assert_lazy_and_equal(ops.conv, layer | {"x": LAZY}, layer | {"x": X})


def test_group_norm_needs_neither_gamma_nor_beta():
    layer = {"gamma": None, "beta": None, "groups": 4}
    assert_lazy_and_equal(ops.group_norm, layer | {"x": LAZY}, layer | {"x": X})


def test_lazy_indices_lead_back_to_their_places():
    y, indices = ops.max_pool(LAZY, kernel_size=2, return_indices=True)
    lazy = {"x": y, "indices": indices, "output_size": (8, 9)}
    assert_lazy_and_equal(ops.max_unpool, lazy, dask.compute(lazy)[0])


@pytest.mark.parametrize("other", [2, X[0], X[:1], X, X[:, :1, :1, :1].tolist()], ids=np.shape)
def test_the_other_argument_is_split_or_broadcast(other):
    assert_lazy_and_equal(ops.maximum, {"a": other, "b": LAZY}, {"a": other, "b": X})


@pytest.mark.parametrize("images", [[6, 0, 3, 0, 5], [0, 0, 1, 6, 6], []], ids=str)
def test_each_box_goes_to_the_block_with_its_image(rng, images):
    boxes = random_boxes(rng, len(images), (2, 8), (8, 9))
    regions = {"boxes": boxes, "batch_indices": images, "output_size": 2}
    assert_lazy_and_equal(ops.roi_max_align, regions | {"x": LAZY}, regions | {"x": X})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.softmax(LAZY), TypeError, "softmax: x is a Dask array, but the op does not"),
        (lambda: ops.conv(X, LAZY), TypeError, "conv: weight is a Dask array, but only x can be"),
        (lambda: ops.sgd(X.copy(), LAZY), TypeError, "sgd: grad is a Dask array"),
        (
            lambda: ops.relu(LAZY.rechunk({2: 4})),
            ValueError,
            r"axis 0 alone: use the op through .map_blocks\(\), or .rechunk\(\('auto', -1",
        ),
        (lambda: ops.relu(LAZY[LAZY[:, 0, 0, 0] > 0]), ValueError, "chunks of unknown size"),
        (
            lambda: ops.divide(LAZY, LAZY.rechunk({0: 2})),
            ValueError,
            r"b has chunks \(2, 2, 2, 1\)",
        ),
        (lambda: ops.divide(X, LAZY[0]), ValueError, "b is a Dask array .* broadcast"),
        (lambda: ops.relu(LAZY, out=X.copy()), TypeError, "relu: out cannot"),
        (lambda: ops.relu.vjp(LAZY), TypeError, "relu: vjp cannot"),
        (lambda: ops.max_pool(LAZY, kernel_size=9), ValueError, "max_pool: kernel_size spans 9"),
        (
            lambda: ops.roi_max_pool(LAZY, [[0, 0, 1, 1]] * 2, [0, 7], output_size=1),
            IndexError,
            r"roi_max_pool: batch_indices\[1\] is 7, but x holds 7 images",
        ),
    ],
)
def test_anything_else_is_refused_without_computing(call, error, message):
    with dask.config.set(scheduler=never), pytest.raises(error, match=message):
        call()


def test_bfloat16_stays_bfloat16():
    x, relu = X.astype(ml_dtypes.bfloat16), registry.get("relu", backend="reference")
    assert_lazy_and_equal(relu, {"x": da.from_array(x, LAZY.chunks)}, {"x": x})


def test_a_graph_keeps_a_later_built_in_op_apart_from_a_plugins(later_op, install):
    token, graph = dask.base.tokenize(later_op), pickle.dumps(later_op(LAZY))
    install("namesake", NAMESAKE, ops=["enlarge"])
    theirs = registry.get("enlarge")
    assert dask.base.tokenize(later_op) == token != dask.base.tokenize(theirs)
    tripled, doubled = dask.compute(pickle.loads(graph), theirs(LAZY))
    assert_array_equal([tripled, doubled], [3 * X, 2 * X])


MEMORY_LIMIT = 400 << 20
PLUGIN = """
@opdeck.op(outputs=lambda x: opdeck.Spec(x.shape[:1], x.dtype), per_sample="x")
def largest(x):
    return x.reshape(len(x), -1).max(axis=1)
"""


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_cluster_runs_a_plugins_op_on_a_batch_larger_than_its_memory(install):
    install("lazy_plugin", PLUGIN, ops=["largest"])
    # Image n is n everywhere. Only the workers ever make one.
    numbers = da.arange(320, chunks=4, dtype=np.float32)
    x = numbers.map_blocks(
        lambda block: block[:, None, None, None] + np.zeros((16, 256, 256), np.float32),
        chunks=(4, 16, 256, 256),
        new_axis=[1, 2, 3],
        dtype=np.float32,
    )
    assert x.nbytes > 3 * MEMORY_LIMIT
    pooled = ops.relu(ops.max_pool(x, kernel_size=2))
    images = [319, 0, 7, 160, 7]
    regions = ops.roi_average_pool(pooled, [[1, 2, 30, 40]] * 5, images, output_size=1)
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=True,
        memory_limit=MEMORY_LIMIT,
        host="127.0.0.1",
        dashboard_address=None,
    )
    with cluster, distributed.Client(cluster):
        maxima, means = dask.compute(registry.get("largest")(pooled), regions)
    assert_array_equal(maxima, np.arange(320))
    assert_array_equal(means[:, 5, 0, 0], images)
