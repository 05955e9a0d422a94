"""Permutations, batches of sequences and the LSTM cell."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from .conftest import assert_refused, gradient

pytestmark = pytest.mark.kernels

NUMERIC = "?" + np.typecodes["AllInteger"] + "efd"


# Permutations


@given(
    order=st.integers(0, 40).flatmap(lambda count: st.permutations(range(count))),
    axis=st.integers(-3, 2),
    code=st.sampled_from(NUMERIC),
)
def test_permutate_indexes_an_axis_and_its_inverse_undoes_that(ops, order, axis, code):
    shape, order = [2, 3, 4], np.array(order, int)
    shape[axis] = len(order)
    x = (np.arange(math.prod(shape)) % 101).astype(code).reshape(shape)
    y = ops.permutate(x, order, axis=axis)
    assert_array_equal(y, x.swapaxes(0, axis)[order].swapaxes(0, axis), strict=True)
    assert_array_equal(ops.permutate(y, order, axis=axis, inverse=True), x, strict=True)
    assert_array_equal(ops.inverse_permutation(order)[order], np.arange(len(order)))


def test_a_permutation_can_overwrite_its_input(ops):
    x = np.array([10, 20, 30])
    ops.permutate(x, [2, 0, 1], out=x)
    assert_array_equal(x, [30, 10, 20])


def test_moved_integers_have_no_gradient(ops):
    with pytest.raises(TypeError, match=r"^permutate: the result is not floating-point"):
        ops.permutate.vjp([10, 20], [1, 0])


@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        ([0, 2, 0], ValueError, r"indices\[2\] is 0, but a permutation has no repeats"),
        ([0, 3, 1], IndexError, r"indices\[1\] is 3, but must be from 0 to 2"),
        ([-1, 0, 1], IndexError, r"indices\[0\] is -1, but"),
        (np.uint64([0, 1, 2**63 + 2]), IndexError, r"indices\[2\] is 9223372036854775810, but"),
        ([[0, 1, 2]], ValueError, r"indices has shape \(1, 3\), but"),
    ],
)
def test_what_is_no_permutation_is_refused(ops, indices, error, message):
    assert_refused(ops.permutate, {"x": np.ones(3), "indices": indices}, error, message)
    assert_refused(ops.inverse_permutation, {"indices": indices}, error, message)


# Batches of sequences


@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=6),
    rest=st.sampled_from([(), (3,), (2, 8)]),
    code=st.sampled_from(NUMERIC),
)
def test_padding_and_transposing_move_every_step_in_its_dtype(ops, lengths, rest, code):
    lengths, rng = sorted(lengths, reverse=True), np.random.default_rng(0)
    expected = rng.integers(0, 99, (len(lengths), 10, *rest)).astype(code)
    sequences = [row[:length].copy() for row, length in zip(expected, lengths, strict=True)]
    present = np.arange(10) < np.array(lengths)[:, None]
    expected[~present] = 1
    assert_array_equal(ops.pad_sequence(sequences, length=10, fill=1), expected, strict=True)

    steps = ops.transpose_sequence(sequences)
    assert len(steps) == lengths[0]
    for time, step in enumerate(steps):
        assert_array_equal(step, expected[present[:, time], time], strict=True)
    for again, sequence in zip(ops.transpose_sequence(steps), sequences, strict=True):
        assert_array_equal(again, sequence, strict=True)


def test_an_empty_list_among_labels_leaves_them_integers(ops):
    padded = ops.pad_sequence([[], [1, 2]], fill=-1)
    assert_array_equal(padded, np.array([[-1, -1], [1, 2]]), strict=True)


def test_sequences_that_start_off_a_wide_word_are_moved(ops):
    memory = np.arange(40, dtype=np.float32)
    sequences = [memory[1:17].reshape(2, 8), memory[18:26].reshape(1, 8)]
    assert_array_equal(ops.transpose_sequence(sequences)[0], [memory[1:9], memory[18:26]])


def test_each_sequence_gets_its_own_part_of_the_gradient(ops):
    sequences = [np.zeros(2, np.float32), np.zeros(1, np.float16)]
    for op, dy in [
        (ops.pad_sequence, [[1, 2], [3, np.nan]]),
        (ops.transpose_sequence, [[1, 3], [2]]),
    ]:
        first, second = gradient(op, sequences, dy=dy)
        assert_array_equal(first, np.float32([1, 2]), strict=True)
        assert_array_equal(second, np.float16([3]), strict=True)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"length": 1}, ValueError, r"length is 1, but sequences\[1\] has 2 steps"),
        ({"fill": 0.5}, ValueError, "fill is 0.5, but the sequences are int64"),
        ({"sequences": [np.uint8([1])], "fill": -1}, ValueError, "fill is -1, but"),
        ({"sequences": [[1], [[1]]]}, ValueError, r"sequences\[1\] has shape \(1, 1\), but"),
        ({"sequences": [1]}, ValueError, r"sequences\[0\] has shape \(\), but"),
        ({"sequences": np.ones((2, 2))}, TypeError, "sequences must be a list of arrays"),
    ],
)
def test_bad_padding_is_refused(ops, changes, error, message):
    assert_refused(ops.pad_sequence, {"sequences": [[1], [2, 3]]} | changes, error, message)


def test_transposing_needs_the_longest_sequence_first(ops):
    message = r"sequences\[1\] has 2 steps, but the one before has 1"
    assert_refused(ops.transpose_sequence, {"sequences": [[1], [2, 3]]}, ValueError, message)


# The LSTM cell


@pytest.mark.parametrize("units", [1, 300])
def test_both_gate_orders_follow_the_formula(ops, rng, units):
    c_prev, (i, f, g, o) = rng.standard_normal((3, units)), rng.standard_normal((4, 2, units))
    c = np.tanh(g) / (1 + np.exp(-i)) + c_prev[:2] / (1 + np.exp(-f))
    orders = {
        "ifgo": np.hstack([i, f, g, o]),
        "interleaved": np.dstack([g, i, f, o]).reshape(2, -1),
    }
    for order, gates in orders.items():
        got_c, got_h = ops.lstm_cell(c_prev, gates, gate_order=order)
        assert_allclose(got_c, [*c, c_prev[2]], atol=1e-14)
        assert_allclose(got_h, np.tanh(c) / (1 + np.exp(-o)), atol=1e-14)


def test_saturated_gates_forget_or_keep_exactly(ops):
    gates = np.float32([[1e4, -1e4, -1e4, 1e4], [-np.inf, np.inf, 5, -np.inf]])
    (c, h), pullback = ops.lstm_cell.vjp(np.float32([[7], [7]]), gates)
    assert_array_equal(c, [[-1], [7]])
    assert_allclose(h, [[math.tanh(-1)], [0]], rtol=1e-6)
    assert not pullback(c, h)[1].any()


def test_any_number_of_rows_with_no_units_takes_no_work(ops):
    empty = np.zeros((2**40, 0))
    assert ops.lstm_cell(empty, empty)[1].shape == empty.shape


def test_either_gradient_may_be_none_and_ended_rows_pass_theirs_through(ops):
    _, pullback = ops.lstm_cell.vjp([[0.0], [7.0]], np.zeros((1, 4)))
    dc_prev, dgates = pullback([[4.0], [9.0]], None)
    assert (dc_prev.tolist(), dgates.tolist()) == ([[2], [9]], [[0, 0, 2, 0]])
    dc_prev, dgates = pullback(None, [[4.0]])
    assert (dc_prev.tolist(), dgates.tolist()) == ([[1], [0]], [[0, 0, 1, 0]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gates": np.ones((2, 5))}, r"gates has shape \(2, 5\), but must be \(rows, 4\)"),
        ({"gates": np.ones((3, 4))}, "gates has 3 rows, but c_prev has only 2"),
        ({"gate_order": "iofg"}, "gate_order is 'iofg', but must be 'ifgo' or 'interleaved'"),
    ],
)
def test_a_bad_cell_is_refused(ops, changes, message):
    arguments = {"c_prev": np.ones((2, 1)), "gates": np.ones((2, 4))} | changes
    assert_refused(ops.lstm_cell, arguments, ValueError, message)
