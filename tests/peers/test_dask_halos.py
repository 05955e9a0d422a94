"""Halos that are made afresh from the store, so that no chunk waits for its neighbours."""

import collections
import gc

import dask
import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback
from dask.core import get_deps
from numpy.testing import assert_allclose

from opdeck import ops
from opdeck.compat._dask import halos
from opdeck.core.tree import leaves

from ..conftest import python
from .test_dask_tiles import WINDOWED, declare_median, random_window

WEIGHT = np.random.default_rng(0).standard_normal((2, 2, 3, 3))


class Store:
    """An array on disk, which counts the reads of each part."""

    def __init__(self, array):
        self.array, self.reads = array, collections.Counter()
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim

    def __getitem__(self, index):
        part = self.array[index]
        if part.size:
            self.reads[repr(index)] += 1
        return part

    def __setitem__(self, index, values):
        self.array[index] = values

    def lazy(self, chunks=(1, -1, 32, 32)):
        return da.from_array(self, chunks, name=False)


def store_of(side):
    return Store(np.random.default_rng(1).standard_normal((1, 2, 32 * side, 32 * side)))


@pytest.fixture
def rereading():
    with dask.config.set({"opdeck.reread-halos": True, "scheduler": "sync"}):
        yield


def conv(x):
    return ops.conv(x, WEIGHT, padding=1)


def stem(x):
    return ops.max_pool(conv((x * 2).astype(np.float64)), kernel_size=3, stride=2, padding=1)


def add(x):
    """Has the name of a cheap step, but is a user's."""
    return x + 1


def most_chunks_held(array):
    """Compute an array's sum, and count the largest number of whole chunks in memory at once."""
    counts = []

    def count(key, result, graph, state, worker):
        held = [leaves(value)[0] for value in state["cache"].values() if leaves(value)]
        counts.append(sum(np.shape(value)[-2:] == (32, 32) for value in held))

    with Callback(posttask=count):
        array.sum().compute(scheduler="sync")
    return max(counts)


@pytest.mark.parametrize("network", [conv, stem])
def test_the_chunks_in_memory_do_not_grow_with_the_image(network):
    def held(side, wanted):
        with dask.config.set({"opdeck.reread-halos": wanted}):
            return most_chunks_held(network(store_of(side).lazy()))

    assert held(12, True) <= max(held(4, True), 3)
    assert held(12, False) >= 12


@pytest.mark.parametrize(
    ("wanted", "least_row", "network", "reads"),
    [
        (None, 1 << 20, stem, 1),
        (None, 3 * 2 * 32 * 32 * 8, conv, 2),
        (False, 1, stem, 1),
        (True, 1 << 20, stem, 3),
        (True, 1, lambda x: ops.max_pool(x, kernel_size=2), 1),
        (True, 1, lambda x: conv(np.sin(x)), 1),
        (True, 1, lambda x: conv(x[..., 32:, :90].swapaxes(2, 3)), 2),
        (True, 1, lambda x: conv(np.float32(2) * x), 2),
        (True, 1, lambda x: conv(x.map_blocks(add) if hasattr(x, "dask") else add(x)), 1),
        (True, 1, lambda x: conv(sum([1] * 400, x)), 1),
        (
            True,
            1,
            lambda x: ops.roi_max_pool(x, [[1, 1, 34, 34], [36, 36, 60, 60]], output_size=2),
            1,
        ),
    ],
)
def test_how_often_a_chunk_is_read(wanted, least_row, network, reads, monkeypatch):
    monkeypatch.setattr(halos, "_LEAST_ROW_BYTES", least_row)
    store = store_of(3)
    with dask.config.set({"opdeck.reread-halos": wanted}):
        found = network(store.lazy()).compute(scheduler="sync")
    assert_allclose(found, network(store.array), atol=1e-12)
    assert max(store.reads.values()) == reads


@pytest.mark.usefixtures("rereading")
@pytest.mark.parametrize("name", [*WINDOWED, "resize"])
def test_any_window_of_an_ops_result_can_be_made_afresh(name, rng, monkeypatch):
    monkeypatch.setattr("opdeck.compat._dask.graph._THIN", 0.99)
    count = 0
    while count < 40:
        try:
            if name == "resize":
                call = {
                    "x": rng.random((2, 2, 7, 9)),
                    "scale": rng.uniform(0.5, 3),
                    "mode": "cubic",
                }
            else:
                call = random_window(name, rng)
        except ValueError:
            continue
        op, names = getattr(ops, name), {"x", "residual"} & call.keys()
        lazy = {key: Store(call[key]).lazy((1, -1, 3, 4)[: call[key].ndim]) for key in names}
        for found, expected in zip(leaves(op(**call | lazy)), leaves(op(**call)), strict=True):
            assert halos.recipe_for(found) or lazy["x"].npartitions == 1
            window = {"kernel_size": 3, "padding": 1}
            pooled = ops.average_pool(found, **window).compute()
            assert_allclose(pooled, ops.average_pool(expected, **window), atol=1e-10)
        count += 1


@pytest.mark.usefixtures("rereading")
def test_a_long_network_with_residuals_has_a_graph_that_grows_evenly():
    def network(x):
        sizes = []
        for _ in range(8):
            x = ops.fused_conv(conv(x), WEIGHT / 30, residual=x, padding=1)
            sizes.append(len(getattr(x, "dask", ())))
        return x, sizes

    store = store_of(3)
    found, sizes = network(store.lazy())
    assert_allclose(found.compute(), network(store.array)[0], atol=1e-10)
    assert len(set(np.diff(sizes)[1:])) == 1


@pytest.mark.usefixtures("rereading")
def test_a_later_op_may_take_the_channels_for_a_spatial_axis(rng):
    def network(x):
        last = ops.conv(x, weight, padding=1, channels_last=True)
        return ops.max_pool(last, kernel_size=(3, 2), stride=(1, 9))

    weight, store = rng.random((12, 3, 3, 2)), Store(rng.random((1, 5, 64, 2)))
    found = network(store.lazy((1, -1, 32, -1))).compute()
    assert_allclose(found, network(store.array))


@pytest.mark.usefixtures("rereading")
def test_what_a_copy_needs_is_not_fused_away():
    store = store_of(3)
    gain = da.ones(store.shape, chunks=(1, -1, 32, 32)).map_blocks(np.exp)
    found = conv(store.lazy() * gain)
    found.dask.validate()
    assert_allclose(found.compute(), conv(store.array * np.e))


@pytest.mark.usefixtures("rereading")
def test_a_result_that_was_assigned_to_is_not_made_afresh():
    store = store_of(2)
    found, expected = conv(store.lazy()), conv(store.array)
    found[..., 32] = expected[..., 32] = 7
    assert_allclose(conv(found).compute(), conv(expected))


@pytest.mark.usefixtures("rereading")
def test_assigning_to_an_input_after_the_call_changes_no_halo():
    store = store_of(2)
    lazy = store.lazy()
    first = conv(lazy)
    second = conv(first)
    lazy[..., 32] = first[..., 31] = 7
    assert_allclose(conv(second).compute(), conv(conv(conv(store.array))))


@pytest.mark.usefixtures("rereading")
def test_annotated_reads_are_not_copied():
    store = store_of(2)
    with dask.annotate(resources={"disk": 1}):
        lazy = store.lazy()
    conv(lazy).compute()
    assert max(store.reads.values()) == 1


@pytest.mark.usefixtures("rereading")
def test_calls_that_take_their_halos_differently_have_different_keys():
    first = conv(store_of(2).lazy())
    assert conv(first).name == conv(first).name != conv(first.persist()).name


@pytest.mark.usefixtures("rereading")
@pytest.mark.parametrize(
    "network",
    [conv, lambda x: conv(conv(x)), lambda x: conv(ops.conv(x, WEIGHT[..., :1, :1]))],
    ids=["one", "two", "pointwise first"],
)
def test_a_result_can_be_stored_over_its_source(network):
    store = store_of(4)
    expected = network(store.array)
    network(store.lazy()).store(store)
    assert_allclose(store.array, expected, atol=1e-12)


@pytest.mark.usefixtures("rereading")
def test_equal_calls_have_equal_tasks_whether_or_not_they_share_an_input():
    lazy = store_of(2).lazy()
    once = conv(lazy)
    pairs = [(once, once), (conv(lazy), conv(lazy))]
    first, second = (ops.fused_conv(x, WEIGHT, residual=r, padding=1) for x, r in pairs)
    assert get_deps(dict(first.dask))[0] == get_deps(dict(second.dask))[0]


@pytest.mark.usefixtures("rereading", "catalogues")
def test_neither_an_annotated_op_nor_a_plugins_runs_again():
    lazy = store_of(2).lazy()
    with dask.annotate(resources={"GPU": 1}):
        assert not halos.recipe_for(conv(lazy))
    assert not halos.recipe_for(declare_median()(lazy, size=3)[0])


def test_a_recipe_goes_with_its_array():
    gc.collect()
    before = len(halos._recipes)
    result = stem(store_of(2).lazy())
    assert len(halos._recipes) == before + 2
    del result
    gc.collect()
    assert len(halos._recipes) == before


def test_the_setting_is_checked():
    with dask.config.set({"opdeck.reread-halos": "no"}), pytest.raises(TypeError, match="True, F"):
        conv(store_of(1).lazy())


WITH_QUERY_PLANNING = """
import dask.array as da, numpy as np, zarr
from opdeck import ops

x = np.random.default_rng(0).random((1, 2, 96, 96))
def network(x):
    return ops.max_pool(ops.conv(x, np.ones((2, 2, 3, 3))), kernel_size=3, padding=1, stride=2)
lazy = da.from_array(zarr.array(x), (1, -1, 32, 32))
np.testing.assert_allclose(network(lazy).compute(), network(x))
"""


def test_halos_are_right_with_query_planning():
    settings = {"DASK_ARRAY__QUERY_PLANNING": True, "DASK_OPDECK__REREAD_HALOS": True}
    python("-c", WITH_QUERY_PLANNING, **settings)
