"""Error scales of the optimisers. Each leaves them in the arrays that its op updates."""

import math

import numpy as np

from ...core.arrays import Array


def sgd(param: Array, grad: Array | None, lr: float) -> None:
    """The parameter and its step."""
    if grad is not None:
        param[...] = np.abs(param) + lr * np.abs(grad)


def momentum_sgd(
    param: Array, grad: Array | None, v: Array, lr: float, momentum: float, nesterov: bool
) -> None:
    """The old velocity can cancel the gradient."""
    if grad is not None:
        v[...] = momentum * np.abs(v) + lr * np.abs(grad)
        param[...] = np.abs(param) + (momentum * v + lr * np.abs(grad) if nesterov else v)


def nesterov_ag(param: Array, grad: Array | None, v: Array, lr: float, momentum: float) -> None:
    """The old velocity can cancel the gradient."""
    if grad is not None:
        v[...] = momentum * np.abs(v) + lr * np.abs(grad)
        param[...] = np.abs(param) + momentum**2 * v + (1 + momentum) * lr * np.abs(grad)


def adagrad(param: Array, grad: Array | None, h: Array, lr: float, eps: float) -> None:
    """Nothing cancels in the sum of squares."""
    if grad is not None:
        param[...] = np.abs(param) + lr * np.abs(grad) / (np.sqrt(h + grad**2) + eps)


def adadelta(
    param: Array, grad: Array | None, msg: Array, msdx: Array, rho: float, eps: float
) -> None:
    """A running mean moves by a share of a difference, so its whole old value is a term."""
    if grad is not None:
        square = rho * msg + (1 - rho) * grad**2
        msg += (1 - rho) * grad**2
        step = np.sqrt((msdx + eps) * (msg + eps)) / (square + eps) * np.abs(grad)
        msdx += (1 - rho) * step**2
        param[...] = np.abs(param) + step


def adam(
    param: Array,
    grad: Array | None,
    m: Array,
    v: Array,
    vhat: Array | None,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    eta: float,
    weight_decay: float,
) -> None:
    """A running mean moves by a share of a difference, so its whole old value is a term."""
    if grad is not None:
        square = beta2 * v + (1 - beta2) * grad**2
        m[...] = np.abs(m) + (1 - beta1) * np.abs(grad)
        v += (1 - beta2) * grad**2
        if vhat is not None:
            square = np.maximum(vhat, square)
            np.maximum(vhat, v, out=vhat)
        rate = lr * math.sqrt(1 - beta2**step) / (1 - beta1**step)
        move = rate * m / (np.sqrt(square) + eps) * np.fmax(v / square, 1)
        param[...] = np.abs(param) * (1 + eta * weight_decay) + eta * move


def adamw(
    param: Array,
    grad: Array | None,
    m: Array,
    v: Array,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    """The terms are Adam's, with `eps` and the decay in its units."""
    eps *= math.sqrt(1 - beta2**step)
    adam(param, grad, m, v, None, step, lr, beta1, beta2, eps, 1, lr * weight_decay)
