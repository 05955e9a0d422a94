"""What is particular to the CUDA kernels of the lookups, sequences and losses."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opdeck import huffman_tree, registry
from opdeck.core.tree import leaves
from opdeck.gpu import ctc
from opdeck.testing import check
from opdeck.testing.emulator.launcher import ORDERS, Launcher, counting_loads

from .test_kernels import emulated

pytestmark = pytest.mark.usefixtures("emulator")

WILD = np.array([-1, 2**40, -(2**63), 2**63 - 1, 1])


def ones(*shape):
    return np.ones(shape, np.float32)


def forward_and_backward(name, *arrays, **options):
    y, pullback = emulated(name).vjp(*arrays, **options)
    return leaves([y, pullback(*y if isinstance(y, tuple) else [y])])


@pytest.fixture
def launches(monkeypatch):
    """List what is launched."""
    seen, run = [], Launcher.__call__
    monkeypatch.setattr(Launcher, "__call__", lambda *a: (seen.append(a[1]), run(*a)))
    return seen


def test_ctc_conforms_when_it_takes_short_stretches(monkeypatch, launches):
    monkeypatch.setattr(ctc, "_TABLE_BYTES", 0)
    assert check("ctc_loss", "cuda-emulated").declined == 0
    emulated("ctc_loss_backward")(1.0, ones(9, 1, 2), [[1]])
    assert [launch.name for launch in launches[-6:]].count("ctc_gradient<float, 0>") == 3


@pytest.mark.usefixtures("widest_types")
def test_keys_for_huge_tables_conform():
    assert check("coo_matmul", "cuda-emulated").declined == 0


def test_a_crowded_id_gives_the_same_bits_in_any_order_of_blocks(monkeypatch, rng):
    ids = np.where(rng.random(3000) < 0.5, 7, rng.integers(0, 300, 3000))
    dy, results = rng.standard_normal((3000, 9), np.float32), set()
    for order in ORDERS:
        monkeypatch.setattr("opdeck.testing.emulator.ORDERS", [order])
        results.add(emulated("embedding_backward")(dy, ids, ones(300, 9)).tobytes())
    assert len(results) == 1


def test_a_crowded_id_is_shared_among_threads(monkeypatch):
    """The table has one row, so the last launch has one thread, whose loads are all that count."""
    run, loads = Launcher.__call__, []

    def counted(launcher, launch):
        with counting_loads() as tally:
            run(launcher, launch)
        loads.append(tally.count)

    monkeypatch.setattr(Launcher, "__call__", counted)
    dweight = emulated("embedding_backward")(ones(40_000, 1), np.zeros(40_000, int), ones(1, 1))
    assert dweight.item() == 40_000
    assert 0 < loads[-1] < 100


@pytest.mark.parametrize(
    ("name", "arrays", "options"),
    [
        ("permutate", (ones(3, 2), [2, 0, 1]), {}),
        ("permutate", (ones(3, 2), [2, 0, 1]), {"inverse": True}),
        ("pad_sequence", ([ones(3, 2), ones(1, 2), ones(2, 2)],), {}),
        ("transpose_sequence", ([ones(3, 2), ones(2, 2), ones(1, 2)],), {}),
    ],
)
def test_moving_data_is_one_launch_each_way(launches, name, arrays, options):
    forward_and_backward(name, *arrays, **options)
    assert sum(launch.name != "fill_table" for launch in launches) == 2


def test_more_sequences_than_one_launch_can_list_are_all_padded():
    sequences = [np.full(i % 3, i) for i in range(300)]
    expected = np.where(np.arange(2) < np.arange(300)[:, None] % 3, np.arange(300)[:, None], 0)
    assert_array_equal(emulated("pad_sequence")(sequences), expected)


def test_the_decoder_takes_the_first_of_equal_logits_in_any_vector(rng):
    logits = np.float32(rng.random((50, 1, 68)) < 0.04)
    best = logits[:, 0].argmax(axis=1)
    expected = [symbol for symbol, _ in itertools.groupby(best) if symbol]
    labels, (length,) = emulated("ctc_greedy_decode")(logits)
    assert labels[0, :length].tolist() == expected


def test_ctc_pads_joined_targets_with_several_for_each_block(monkeypatch, rng):
    monkeypatch.setattr(ctc, "_MOST_PADDING_BLOCKS", 4)
    labels, lengths = rng.integers(1, 4, (9, 3)), rng.integers(0, 4, 9)
    logits, joined = rng.standard_normal((7, 9, 4)), labels[np.arange(3) < lengths[:, None]]
    losses = (
        emulated("ctc_loss")(logits, each, None, lengths, reduction="none")
        for each in (joined, labels)
    )
    assert_array_equal(*losses)


@pytest.mark.parametrize(
    ("name", "arrays", "options"),
    [
        ("softmax", (ones(8, 1001),), {}),
        ("softmax", (ones(64, 10),), {}),
        ("softmax", (ones(100, 64),), {"axis": 0}),
        ("entropy", (ones(2, 21, 64),), {"axis": 1}),
        ("softmax_cross_entropy", (ones(2, 21, 64), np.ones((2, 64), int)), {}),
        (
            "coo_matmul",
            (ones(64), np.arange(64), np.arange(64)[::-1], ones(64, 64)),
            {"num_rows": 64},
        ),
        ("negative_sampling", (ones(8, 128), np.arange(48).reshape(8, 6), ones(48, 128)), {}),
        ("lstm_cell", (ones(4, 64), ones(4, 256)), {}),
        ("ctc_loss", (ones(40, 2, 64), np.arange(1, 33).reshape(2, 16)), {}),
    ],
)
def test_loads_coalesce(name, arrays, options):
    """A warp's load takes 4 sectors for floats and 8 for doubles, and 32 if it is scattered."""
    with counting_loads() as loads:
        forward_and_backward(name, *arrays, **options)
    assert loads.sectors <= 8 * loads.count


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_row_that_fits_in_registers_is_read_once(name):
    x = ones(8, 1000)
    with counting_loads() as loads:
        forward_and_backward(name, x)
    assert loads.sectors * 32 == 3 * x.nbytes


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("softmax", (2, 9000), {}),
        ("group_norm", (2, 4, 300), {"gamma": None, "beta": None, "groups": 2}),
    ],
)
def test_no_bit_depends_on_whether_vectors_are_aligned(rng, launches, name, shape, options):
    x = rng.standard_normal(shape, np.float32)
    shifted = np.empty(x.size + 1, np.float32)[1:].reshape(shape)
    shifted[...] = x
    with registry.verifying():
        results = [forward_and_backward(name, each, **options) for each in (x, shifted)]
    assert len({launch.name for launch in launches}) == 4
    assert_array_equal(*results)


@pytest.mark.parametrize("reduction", ["mean", "weighted_mean"])
@pytest.mark.parametrize("items", [100, 9000])
def test_a_mean_is_one_launch_each_way_or_two_over_many_items(launches, items, reduction):
    labels = np.arange(items) % 3 - 1
    loss, dlogits = forward_and_backward(
        "softmax_cross_entropy", ones(items, 2), labels, 2 * ones(2), reduction=reduction
    )
    assert loss == pytest.approx(np.log(2) * (2 if reduction == "mean" else 1))
    assert np.abs(dlogits).sum() == pytest.approx(loss**2 / np.log(2), rel=1e-5)
    assert sum("check" not in launch.name for launch in launches) == (4 if items == 100 else 6)


@pytest.mark.parametrize(
    ("name", "arrays", "options"),
    [
        ("embedding", (WILD, ones(3, 2)), {}),
        ("coo_matmul", (ones(5), WILD, WILD, ones(3, 2)), {"num_rows": 2}),
        ("softmax_cross_entropy", (ones(5, 3), WILD, ones(3)), {"reduction": "weighted_mean"}),
        ("ctc_loss", (ones(4, 5, 3), np.tile(WILD, (5, 1)), WILD, WILD), {"zero_infinity": True}),
        ("ctc_loss", (ones(9, 1, 3), WILD[None]), {}),
        ("ctc_loss", (ones(4, 5, 3), WILD, WILD, WILD), {"zero_infinity": True}),
        ("ctc_loss", (ones(4, 5, 3), WILD[:0], WILD, WILD), {"zero_infinity": True}),
        ("negative_sampling", (ones(5, 2), np.stack([WILD[::-1], WILD], 1), ones(3, 2)), {}),
        ("hierarchical_softmax", (ones(5, 2), WILD, ones(2, 2), *huffman_tree([1, 2, 3])), {}),
        ("hierarchical_softmax", (ones(4, 2), np.arange(4), ones(2, 2), WILD, ones(5), WILD), {}),
    ],
)
def test_unchecked_values_cannot_take_a_kernel_out_of_its_arrays(
    monkeypatch, name, arrays, options
):
    for op in (name, f"{name}_backward"):
        monkeypatch.setattr(registry.get(op)._definition, "check_values", None)
    results = forward_and_backward(name, *arrays, **options)
    assert all(np.isfinite(result).all() for result in results)


def test_an_unchecked_permutation_moves_only_what_is_in_range(monkeypatch):
    for op in ("permutate", "inverse_permutation"):
        monkeypatch.setattr(registry.get(op)._definition, "check_values", None)
    x = np.arange(10, 15)
    assert_array_equal(emulated("permutate")(x, WILD), [0, 0, 0, 0, 11])
    assert emulated("permutate")(x, WILD, inverse=True)[1] == 14
    assert emulated("inverse_permutation")(WILD)[1] == 4
