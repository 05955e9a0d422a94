"""What differs from PyTorch without an error, and the ways to match it, as the docs give them."""

import numpy as np
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

from .oracles import by_torch


def torch_steps(optimiser, start, grad, rates, **settings):
    """Return a single parameter after a step at each of the rates."""
    param = torch.tensor([start], dtype=torch.float64)
    stepper = optimiser([param], **settings)
    for rate in rates:
        stepper.param_groups[0]["lr"], param.grad = rate, torch.full_like(param, grad)
        stepper.step()
    return param.item()


def test_adams_decay_is_adamws_over_the_learning_rate(ops):
    def decayed(weight_decay):
        param, m, v = np.array([[1.0], [0], [0]])
        ops.adam(param, [0.0], m, v, step=1, lr=1e-3, weight_decay=weight_decay)
        return param[0]

    adamw = torch_steps(torch.optim.AdamW, 1, 0, [1e-3], weight_decay=0.01)
    assert_allclose((1 - decayed(0.01)) / (1 - adamw), 1000)
    assert_allclose(decayed(1e-3 * 0.01), adamw, rtol=1e-15)
    # As a gradient, any decay makes a whole step of Adam's.
    assert_allclose(1 - torch_steps(torch.optim.Adam, 1, 0, [1e-3], weight_decay=0.01), 1e-3, 1e-5)


def test_momentum_keeps_past_steps_at_their_own_rates(ops):
    def stepped(rescaling):
        param, v = np.zeros((2, 1))
        ops.momentum_sgd(param, [1.0], v, lr=1)
        v *= rescaling
        ops.momentum_sgd(param, [1.0], v, lr=0.1)
        return param[0]

    theirs = torch_steps(torch.optim.SGD, 0, 1, [1, 0.1], momentum=0.9)
    assert_allclose([stepped(1), theirs], [-2.0, -1.19])
    assert_allclose(stepped(0.1), theirs)


def test_an_ignored_row_is_zeros_where_pytorchs_padding_is_the_row(ops):
    weight, ids, dy = np.array([[1.0, 2], [3, 4]]), np.array([1, 0]), np.ones((2, 2))
    y, pullback = ops.embedding.vjp(ids, weight, ignore_index=0)
    peer = by_torch(lambda w: functional.embedding(torch.from_numpy(ids), w, padding_idx=0))
    theirs, dweight = peer(dy, weight)
    assert_array_equal([y, theirs], [[[3, 4], [0, 0]], [[3, 4], [1, 2]]])
    assert_array_equal(pullback(dy)[0], dweight)


def test_an_even_lrn_window_is_pytorchs_mirrored(ops):
    x, shared = np.array([[[1.0], [2], [4]]]), {"size": 2, "k": 0, "beta": 1}
    theirs = functional.local_response_norm(torch.from_numpy(x), alpha=2, **shared).numpy()
    assert_allclose(x / ops.local_response_norm(x, alpha=1, **shared), [[[1 + 4], [4 + 16], [16]]])
    assert_allclose(x / theirs, [[[1], [1 + 4], [4 + 16]]])
    assert_allclose(ops.local_response_norm(x[:, ::-1], alpha=1, **shared)[:, ::-1], theirs)


def test_an_image_with_no_batch_axis_is_a_batch_of_signals(ops, rng):
    x = rng.standard_normal((3, 8, 8))
    as_signals = functional.max_pool1d(torch.from_numpy(x), 2)
    as_image = functional.max_pool2d(torch.from_numpy(x), 2)
    assert (as_signals.shape, as_image.shape) == ((3, 8, 4), (3, 4, 4))
    assert_array_equal(ops.max_pool(x, kernel_size=2), as_signals)
    assert_array_equal(ops.max_pool(x[None], kernel_size=2)[0], as_image)
