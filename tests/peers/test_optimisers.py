"""The optimisers beside Chainer's and PyTorch's, over twenty steps."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from .legacy import chainer

pytestmark = pytest.mark.filterwarnings("ignore:::chainer")

STEPS, SIZE = 20, 37
ADAM = {"beta1": 0.8, "beta2": 0.9, "eps": 1e-3, "eta": 0.7}
either_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def problem(dtype):
    """Return a parameter, and gradients that shrink, so that AMSGrad's maximum matters."""
    start, *grads = np.random.default_rng(0).standard_normal((STEPS + 1, SIZE))
    return start.astype(dtype), np.array([g * 0.8**i for i, g in enumerate(grads)], dtype)


def assert_same_path(op, states, options, dtype, peer_step):
    """Compare the parameter after every step with the one that `peer_step(grad)` returns."""
    param, grads = problem(dtype)
    state = np.zeros((states, SIZE), dtype)
    for step, grad in enumerate(grads, start=1):
        op(param, grad, *state, **options, **({"step": step} if op.name.startswith("adam") else {}))
        assert_allclose(param, peer_step(grad), rtol=0, atol=30 * np.finfo(dtype).eps)


@either_dtype
@pytest.mark.parametrize(
    ("name", "states", "options", "peer", "theirs"),
    [
        ("sgd", 0, {}, "SGD", {}),
        ("momentum_sgd", 1, {}, "MomentumSGD", {}),
        ("nesterov_ag", 1, {}, "NesterovAG", {}),
        ("nesterov_ag", 1, {"lr": 0.1, "momentum": 0.5}, "NesterovAG", {}),
        ("adagrad", 1, {}, "AdaGrad", {}),
        ("adagrad", 1, {"lr": 0.1, "eps": 0.01}, "AdaGrad", {}),
        ("adadelta", 2, {}, "AdaDelta", {}),
        ("adadelta", 2, {"rho": 0.7, "eps": 0.01}, "AdaDelta", {}),
        ("adam", 2, {}, "Adam", {}),
        ("adam", 2, ADAM | {"weight_decay": 0.1}, "Adam", ADAM | {"weight_decay_rate": 0.1}),
        ("adam", 3, ADAM | {"lr": 0.1}, "Adam", ADAM | {"alpha": 0.1, "amsgrad": True}),
    ],
)
def test_chainer(ops, name, states, options, peer, theirs, dtype):
    link = chainer.Link()
    with link.init_scope():
        link.param = chainer.Parameter(problem(dtype)[0])
    optimiser = getattr(chainer.optimizers, peer)(**theirs or options).setup(link)

    def step(grad):
        link.param.grad = grad
        optimiser.update()
        return link.param.array

    assert_same_path(ops[name], states, options, dtype, step)


@either_dtype
@pytest.mark.parametrize(
    ("name", "states", "options", "peer", "theirs"),
    [
        ("momentum_sgd", 1, {}, "SGD", {"lr": 0.01, "momentum": 0.9}),
        ("momentum_sgd", 1, {"nesterov": 1}, "SGD", {"lr": 0.01, "momentum": 0.9, "nesterov": 1}),
        ("adagrad", 1, {"lr": 0.1}, "Adagrad", {"lr": 0.1, "eps": 1e-8}),
        ("adadelta", 2, {}, "Adadelta", {"rho": 0.95}),
        ("adamw", 2, {}, "AdamW", {}),
        (
            *(
                "adamw",
                2,
                {"lr": 0.1, "beta1": 0.8, "beta2": 0.9, "eps": 0.01, "weight_decay": 0.2},
            ),
            *("AdamW", {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.2}),
        ),
        # It adds eps elsewhere, and multiplies the decay by the learning rate.
        (
            *("adam", 3, {"lr": 0.1, "eps": 0, "weight_decay": 0.02}),
            *("AdamW", {"lr": 0.1, "eps": 0, "weight_decay": 0.2, "amsgrad": True}),
        ),
    ],
)
def test_torch(ops, name, states, options, peer, theirs, dtype):
    param = torch.from_numpy(problem(dtype)[0])
    optimiser = getattr(torch.optim, peer)([param], **theirs)

    def step(grad):
        param.grad = torch.from_numpy(grad)
        optimiser.step()
        return param.numpy()

    assert_same_path(ops[name], states, options, dtype, step)
