"""The LSTM layer: values worked out by hand, lengths, spans of time and batches."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opdeck
from opdeck import registry
from opdeck.cpu import threads

pytestmark = pytest.mark.kernels


def layer(rng, steps, batch, units, dtype=np.float32):
    shapes = (steps, batch, 3), (4 * units, 3), (4 * units, units), (4 * units,)
    arrays = [rng.standard_normal(shape) for shape in (*shapes, *[(batch, units)] * 2)]
    arrays[2] /= units**0.5
    return [array.astype(dtype) for array in arrays]


def both_passes(op, *arrays, **options):
    results, pullback = op.vjp(*arrays, **options)
    return [*results, *pullback(*results)]


@pytest.mark.parametrize(
    ("reverse", "cells"), [(False, [[4, 4], [2, 0], [1, 0]]), (True, [[1, 4], [2, 0], [4, 0]])]
)
def test_gates_of_zero_halve_the_cell_until_each_sequence_ends(ops, reverse, cells):
    x, weight = np.ones((3, 2, 1)), np.zeros((4, 1))
    (y, h, c), pullback = ops["opdeck.lstm"].vjp(
        x, weight, weight, c0=[[8.0], [8.0]], lengths=[3, 1], reverse=reverse
    )
    assert_allclose(y[..., 0], np.tanh(cells) / 2)
    assert_allclose([h, c], [np.tanh([[1], [4]]) / 2, [[1], [4]]])
    _, dweight_ih, *_, dc0 = pullback(None, None, np.ones((2, 1)))
    assert_allclose(dc0, [[1 / 8], [1 / 2]])
    # The forget gate's slope is 1/4, times c_prev * dc, which is 2 or 8. That of g is dc / 2.
    assert_allclose(dweight_ih.ravel(), [0, (3 * 2 + 8) / 4, (1 + 1 / 2 + 1 / 4 + 1) / 2, 0])


def test_padding_is_ignored_even_if_it_is_nan(ops, rng):
    arrays = layer(rng, 3, 2, 2)
    expected = both_passes(ops["opdeck.lstm"], *arrays, [1, 0])
    arrays[0][1:, 0] = arrays[0][:, 1] = np.nan
    for got, wanted in zip(both_passes(ops["opdeck.lstm"], *arrays, [1, 0]), expected, strict=True):
        assert_array_equal(got, wanted)
    assert_array_equal(expected[1][1], arrays[4][1])


@pytest.mark.parametrize(("dtype", "reverse"), [(np.float16, False), (np.float32, True)])
def test_time_may_be_cut_into_spans(kernels, rng, monkeypatch, dtype, reverse):
    monkeypatch.setattr("opdeck.lowering.common.recurrence._SPAN_BYTES", 300)  # Two steps.
    with registry.verifying():
        found = both_passes(
            kernels["opdeck.lstm"], *layer(rng, 5, 2, 2, dtype), [5, 3], reverse=reverse
        )
    assert all(part.any() for part in found)


def test_a_sequence_has_the_same_bits_alone_and_beside_nan(rng):
    x, *learned, h0, c0 = layer(rng, 4, 53, 70)
    x[:, 0] = np.nan
    with threads.forcing(1):
        together = both_passes(opdeck.ops.lstm, x, *learned, h0, c0)
    alone = both_passes(opdeck.ops.lstm, x[:, 1:2], *map(opdeck.freeze, learned), h0[1:2], c0[1:2])
    for part in (0, 1, 2, 3, 7, 8):
        assert together[part][..., 1:2, :].tobytes() == alone[part].tobytes()


@pytest.mark.parametrize(("batch", "reverse"), [(1, False), (3, True)])
def test_threads_that_share_a_steps_units_give_the_same_bits(rng, batch, reverse):
    arrays, results = [*layer(rng, 3, batch, 261), [3, 1, 0][:batch]], []
    for count in (1, 2, 3):
        with threads.forcing(count):
            found = both_passes(opdeck.ops.lstm, *arrays, reverse=reverse)
        results.append([part.tobytes() for part in found])
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("span_bytes", [300, 1 << 20])
def test_a_pullback_keeps_the_last_span_and_gives_the_same_bits(rng, monkeypatch, span_bytes):
    monkeypatch.setattr("opdeck.lowering.common.recurrence._SPAN_BYTES", span_bytes)
    x, *rest = layer(rng, 5, 2, 2)
    arrays = np.asfortranarray(x), *rest, [5, 3]
    results, pullback = opdeck.ops.lstm.vjp(*arrays)
    expected = registry.get("opdeck.lstm_backward")(*results, *arrays)
    monkeypatch.delattr("opdeck.lowering.common.recurrence.Recurrence._record")
    for gradients in (pullback(*results), pullback(*results)):
        assert [part.tobytes() for part in gradients] == [part.tobytes() for part in expected]


def test_a_pullback_ignores_what_was_kept_of_other_arguments(rng):
    x, *rest = layer(rng, 3, 2, 2)
    x = np.asfortranarray(x)  # So that the kernel keeps a copy.
    results, pullback = opdeck.ops.lstm.vjp(x, *rest)
    x *= 2
    expected = registry.get("opdeck.lstm_backward")(*results, x, *rest)
    for gradient, wanted in zip(pullback(*results), expected, strict=True):
        assert_array_equal(gradient, wanted)


def test_a_pullback_keeps_no_large_copy_of_its_arguments(rng, monkeypatch):
    monkeypatch.setattr("opdeck.lowering.common.recurrence._MOST_KEPT", 1000)
    x, *rest = layer(rng, 500, 16, 2)
    x = np.asfortranarray(x)
    opdeck.ops.lstm(x, *rest)
    tracemalloc.start()
    results, _pullback = opdeck.ops.lstm.vjp(x, *rest)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < results[0].nbytes + x.nbytes / 2


def test_a_long_sequence_does_not_drift(rng):
    with registry.verifying():
        y, *_ = both_passes(opdeck.ops.lstm, *layer(rng, 300, 2, 16))
    assert y[-1].all()


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"x": (3, 5)}, r"x has shape \(3, 5\), but must be \(T, B, I\)"),
        ({"weight_hh": (8, 3)}, r"weight_hh has shape \(8, 3\), but must be \(4 \* H, H\)"),
        ({"weight_ih": (8, 4)}, r"weight_ih has shape \(8, 4\), but must be \(8, 5\)"),
        ({"c0": (1, 1, 2)}, r"c0 has shape \(1, 1, 2\), but must be \(1, 2\)"),
        ({"lengths": [4]}, r"lengths\[0\] is 4, but must be from 0 to 3, the steps of x"),
        ({"lengths": [-1]}, r"lengths\[0\] is -1, but must be from 0 to 3"),
    ],
)
def test_bad_arguments_are_named(changed, message):
    given = {"x": (3, 1, 5), "weight_ih": (8, 5), "weight_hh": (8, 2)} | changed
    with pytest.raises(ValueError, match=f"^lstm: {message}"):
        opdeck.ops.lstm(**{n: np.ones(v) if type(v) is tuple else v for n, v in given.items()})
