"""Parity of the lookups, sparse products and sequence ops with PyTorch and Chainer."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

from .conftest import assert_parity
from .legacy import chainer, functions
from .oracles import by_chainer, by_torch

pytestmark = pytest.mark.filterwarnings("ignore:::chainer")


def test_embedding(ops, rng):
    ids, weight = rng.integers(0, 5, (3, 7)), rng.standard_normal((5, 19))
    peer = by_torch(lambda w: functional.embedding(torch.from_numpy(ids), w))
    assert_parity(ops.embedding, lambda dy, _: peer(dy, weight), ids, weight)
    legacy = by_chainer(lambda w: functions.embed_id(ids - 1, w, ignore_label=-1))
    assert_parity(ops.embedding, lambda dy, _: legacy(dy, weight), ids - 1, weight, ignore_index=-1)


@pytest.mark.parametrize("batch", [(), (3,)])
def test_coo_matmul(ops, rng, batch):
    row, col = np.int32(rng.integers(0, 5, (2, *batch, 11)))
    if batch:  # Chainer allows padding only there.
        row[:, -2:] = col[:, -2:] = -1
    data, b = rng.standard_normal(row.shape), rng.standard_normal((*batch, 5, 7))

    def product(values, dense):
        matrix = chainer.utils.CooMatrix(values.array, row, col, (6, 5))
        matrix.data = values
        return functions.sparse_matmul(matrix, dense)

    peer = by_chainer(product)
    assert_parity(ops.coo_matmul, lambda dy, *_: peer(dy, data, b), data, row, col, b, num_rows=6)


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_permutate(ops, rng, axis, inverse):
    x = rng.standard_normal((5, 7, 2))
    indices = np.int32(rng.permutation(x.shape[axis]))
    peer = by_chainer(functions.permutate, indices, axis=axis, inv=inverse)
    assert_parity(ops.permutate, peer, x, indices, axis=axis, inverse=inverse)


def test_pad_sequence(ops, rng):
    sequences = [rng.standard_normal((length, 3)) for length in (2, 5, 1)]
    y, pullback = ops.pad_sequence.vjp(sequences, fill=-2)
    dy = rng.standard_normal(y.shape)
    for peer in (
        by_torch(lambda *each: torch.nn.utils.rnn.pad_sequence(each, True, -2)),
        by_chainer(lambda *each: functions.pad_sequence(each, padding=-2)),
    ):
        for ours, theirs in zip((y, *pullback(dy)[0]), peer(dy, *sequences), strict=True):
            assert_array_equal(ours, theirs, strict=True)


def test_transpose_sequence(ops, rng):
    sequences = [rng.standard_normal((length, 3)) for length in (5, 2, 2, 1)]
    steps = ops.transpose_sequence(sequences)
    for ours, theirs in zip(steps, functions.transpose_sequence(sequences), strict=True):
        assert_array_equal(ours, theirs.array, strict=True)
    packed = torch.nn.utils.rnn.pack_sequence(list(map(torch.from_numpy, sequences)))
    assert_array_equal(np.concatenate(steps), packed.data.numpy())


def torch_lstm(c_prev, gates):
    """With an identity for its input weights, PyTorch's cell takes its gates as they are."""
    identity = torch.eye(gates.shape[1], dtype=gates.dtype)
    h, c = torch.lstm_cell(
        gates, (0 * c_prev, c_prev), identity, 0 * identity[:, : c_prev.shape[1]]
    )
    return torch.cat([c, h])


@pytest.mark.parametrize(
    ("gate_order", "rows", "peer"),
    [
        ("ifgo", 5, by_torch(torch_lstm)),
        ("interleaved", 5, by_chainer(lambda *a: functions.vstack(functions.lstm(*a)))),
        ("interleaved", 3, by_chainer(lambda *a: functions.vstack(functions.lstm(*a)))),
    ],
)
def test_lstm_cell(ops, rng, gate_order, rows, peer):
    arrays = rng.standard_normal((5, 19)), rng.standard_normal((rows, 4 * 19))
    results, pullback = ops.lstm_cell.vjp(*arrays, gate_order=gate_order)
    dy = rng.standard_normal((5 + rows, 19))
    ours = np.vstack(results), *pullback(dy[:5], dy[5:])
    for got, expected in zip(ours, peer(dy, *arrays), strict=True):
        assert_allclose(got, expected, rtol=0, atol=1e-12, strict=True)
