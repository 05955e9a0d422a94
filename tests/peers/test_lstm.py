"""The LSTM layer beside PyTorch."""

import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn.utils import rnn


@pytest.mark.parametrize("reverse", [False, True])
def test_lstm_is_one_direction_of_torchs_on_packed_sequences(ops, rng, reverse):
    torch.manual_seed(0)
    peer, lengths, side = torch.nn.LSTM(3, 7, bidirectional=True).double(), [2, 5, 1], int(reverse)
    x, h0, c0 = (
        torch.tensor(rng.standard_normal(shape), requires_grad=True)
        for shape in ((5, 3, 3), (3, 7), (3, 7))
    )
    packed = rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    y, (h, c) = peer(packed, (h0.expand(2, -1, -1), c0.expand(2, -1, -1)))
    theirs = rnn.pad_packed_sequence(y)[0].chunk(2, dim=2)[side], h[side], c[side]
    weight_ih, weight_hh, bias_ih, bias_hh = peer.all_weights[side]
    tensors = x, weight_ih, weight_hh, bias_ih + bias_hh, h0, c0
    arrays = [tensor.detach().numpy() for tensor in tensors]
    ours, pullback = ops["opdeck.lstm"].vjp(*arrays, lengths, reverse=reverse)
    incoming = [rng.standard_normal(part.shape) for part in ours]
    leaves = x, weight_ih, weight_hh, bias_ih, h0, c0
    gradients = torch.autograd.grad(theirs, leaves, list(map(torch.from_numpy, incoming)))
    for got, expected in zip((*ours, *pullback(*incoming)), (*theirs, *gradients), strict=True):
        assert_allclose(got, expected.detach().numpy(), rtol=0, atol=1e-12, strict=True)
