"""Optimisers: each call makes one step, in place."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from ..core.arrays import Array, Converted, Spec
from ..core.definition import ErrorScale, Reader
from ..core.dtypes import float_type
from ..core.op import Op, op
from .common.checks import flag, integer, non_negative, proportion
from .samples import optimisers as samples
from .scales import optimisers as scales

P = ParamSpec("P")

# Checks


def _below_one(name: str, value: Any) -> float:
    if (number := proportion(name, value)) == 1:
        raise ValueError(f"{name} is 1.0, but must be below 1")
    return number


def _check_shapes(param: Spec, **arguments: Any) -> None:
    for name, other in arguments.items():
        if isinstance(other, Spec) and other.shape != param.shape:
            raise ValueError(f"{name} has shape {other.shape}, but param has shape {param.shape}")


def _check_precision(name: str, state: Spec | None) -> None:
    # Squares of ordinary gradients round to 0 in float16, and the steps then blow up. A running
    # mean in bfloat16 has too few digits to move.
    row = float_type(state.source) if isinstance(state, Converted) else None
    if row and row.name != row.arithmetic:
        raise TypeError(f"{name} has dtype {row.name}, but state must be float32 or float64")


def _optimiser(
    *state: str, error_scale: ErrorScale, given: dict[str, Any] | None = None, **readers: Reader
) -> Callable[[Callable[P, None]], Op[P, None]]:
    """Declare an optimiser with the arrays `state`, whose options can all change at every step.

    `given` holds options for its samples.
    """

    def check(param: Spec, **arguments: Any) -> None:
        _check_shapes(param, **arguments)
        for name in state:
            _check_precision(name, arguments[name])

    return op(
        check=check,
        outputs=lambda: None,
        roles=dict.fromkeys(state, "state"),
        mutates=("param", *state),
        mutates_if="grad",
        varying=readers,
        error_scale=error_scale,
        samples=functools.partial(samples.steps, state, given or {}),
        workload=functools.partial(samples.layer, state, given or {}),
    )


# The ops


@_optimiser(lr=non_negative, error_scale=scales.sgd)
def sgd(param: Array, grad: Array | None, *, lr: float = 0.01) -> None:
    """Step against the gradient: `param -= lr * grad`.

    Args:
        param: Updated in place.
        grad: Shaped like `param`, or None to do nothing.
        lr: The learning rate.

    Example:
        >>> import numpy as np
        >>> param = np.array([1.0, 2.0])
        >>> sgd(param, [1.0, -1.0], lr=0.5)
        >>> param
        array([0.5, 2.5])
    """
    if grad is not None:
        param -= lr * grad


@_optimiser(
    "v",
    given={"nesterov": True},
    lr=non_negative,
    momentum=proportion,
    nesterov=flag,
    error_scale=scales.momentum_sgd,
)
def momentum_sgd(
    param: Array,
    grad: Array | None,
    v: Array,
    *,
    lr: float = 0.01,
    momentum: float = 0.9,
    nesterov: bool = False,
) -> None:
    """Step with a velocity: `v = momentum * v - lr * grad`, and then `param += v`.

    Args:
        param: Updated in place.
        grad: Shaped like `param`, or None to do nothing.
        v: The velocity, updated in place. It starts as zeros.
        lr: The learning rate.
        momentum: The share of the velocity that is kept.
        nesterov: Look ahead, with `param += momentum * v - lr * grad`.

    Example:
        >>> import numpy as np
        >>> param, v = np.zeros(1), np.zeros(1)
        >>> momentum_sgd(param, [1.0], v, lr=1, nesterov=True)
        >>> param, v
        (array([-1.9]), array([-1.]))
    """
    if grad is not None:
        v[...] = momentum * v - lr * grad
        param += momentum * v - lr * grad if nesterov else v


@_optimiser("v", lr=non_negative, momentum=proportion, error_scale=scales.nesterov_ag)
def nesterov_ag(
    param: Array, grad: Array | None, v: Array, *, lr: float = 0.01, momentum: float = 0.9
) -> None:
    """Make a step of Chainer's `NesterovAG`, which is not the textbook's method.

    `v = momentum * v - lr * grad`, and then `param += momentum^2 * v - (1 + momentum) * lr * grad`.
    With `lr` and `grad` of 1, its first step is -2.71, where the textbook's is -1.9. For that, use
    `momentum_sgd` with `nesterov=True`.

    Args:
        param: Updated in place.
        grad: Shaped like `param`, or None to do nothing.
        v: The velocity, updated in place. It starts as zeros.
        lr: The learning rate.
        momentum: The share of the velocity that is kept.

    Example:
        >>> import numpy as np
        >>> param = np.zeros(1)
        >>> nesterov_ag(param, [1.0], np.zeros(1), lr=1)
        >>> param
        array([-2.71])
    """
    if grad is not None:
        v[...] = momentum * v - lr * grad
        param += momentum**2 * v - (1 + momentum) * lr * grad


@_optimiser("h", lr=non_negative, eps=non_negative, error_scale=scales.adagrad)
def adagrad(
    param: Array, grad: Array | None, h: Array, *, lr: float = 0.001, eps: float = 1e-8
) -> None:
    """Make a step of AdaGrad: `h += grad^2`, and then `param -= lr * grad / (sqrt(h) + eps)`.

    Args:
        param: Updated in place.
        grad: Shaped like `param`, or None to do nothing.
        h: The sum of squared gradients, updated in place. It starts as zeros.
        lr: The learning rate.
        eps: Keeps the divisor above 0.

    Example:
        >>> import numpy as np
        >>> param, h = np.zeros(1), np.array([9.0])
        >>> adagrad(param, [4.0], h, lr=1)
        >>> param, h
        (array([-0.8]), array([25.]))
    """
    if grad is not None:
        h += grad**2
        param -= lr * grad / (np.sqrt(h) + eps)


@_optimiser("msg", "msdx", rho=proportion, eps=non_negative, error_scale=scales.adadelta)
def adadelta(
    param: Array,
    grad: Array | None,
    msg: Array,
    msdx: Array,
    *,
    rho: float = 0.95,
    eps: float = 1e-6,
) -> None:
    """Make a step of AdaDelta: `param -= sqrt((msdx + eps) / (msg + eps)) * grad`.

    Args:
        param: Updated in place.
        grad: Shaped like `param`, or None to do nothing.
        msg: The running mean of squared gradients, updated before the step. It starts as zeros.
        msdx: The running mean of squared steps, updated after it. It starts as zeros.
        rho: The share of each mean that is kept.
        eps: Sets the size of the first steps.

    Example:
        >>> import numpy as np
        >>> param, msg, msdx = np.zeros((3, 1))
        >>> adadelta(param, [2.0], msg, msdx, rho=0.25, eps=1)
        >>> param, msg, msdx
        (array([-1.]), array([3.]), array([0.75]))
    """
    if grad is not None:
        msg[...] = rho * msg + (1 - rho) * grad**2
        dx = np.sqrt((msdx + eps) / (msg + eps)) * grad
        msdx[...] = rho * msdx + (1 - rho) * dx**2
        param -= dx


@_optimiser(
    *("m", "v", "vhat"),
    given={"step": 3, "eta": 0.7, "weight_decay": 0.1},
    step=integer,
    lr=non_negative,
    beta1=_below_one,
    beta2=_below_one,
    eps=non_negative,
    eta=non_negative,
    weight_decay=non_negative,
    error_scale=scales.adam,
)
def adam(
    param: Array,
    grad: Array | None,
    m: Array,
    v: Array,
    vhat: Array | None = None,
    *,
    step: int,
    lr: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    eta: float = 1.0,
    weight_decay: float = 0.0,
) -> None:
    """Make a step of Adam: `param -= eta * (rate * m / (sqrt(v) + eps) + weight_decay * param)`.

    `rate` is `lr * sqrt(1 - beta2^step) / (1 - beta1^step)`. As in Chainer, and unlike in PyTorch,
    `eps` is added before that correction, and the decay is not multiplied by `lr`. For settings
    that are copied from PyTorch, use `adamw`.

    Args:
        param: Updated in place.
        grad: Shaped like `param`, or None to do nothing.
        m: The running mean of gradients, updated before the step. It starts as zeros.
        v: Likewise, of squared gradients.
        vhat: Turns on AMSGrad: the largest `v` so far, which then takes its place in the step.
        step: The number of this step, counting from 1.
        lr: The learning rate.
        beta1: The share of `m` that is kept.
        beta2: The share of `v` that is kept.
        eps: Keeps the divisor above 0.
        eta: Multiplies the whole step, for a schedule.
        weight_decay: The rate of decoupled decay.

    Example:
        >>> import numpy as np
        >>> param, m, v = np.zeros((3, 2))
        >>> adam(param, [30.0, -2.0], m, v, step=1, lr=0.5, eps=0)
        >>> param
        array([-0.5,  0.5])
    """
    if grad is not None:
        m += (1 - beta1) * (grad - m)
        v += (1 - beta2) * (grad**2 - v)
        square = v if vhat is None else np.maximum(vhat, v, out=vhat)
        rate = lr * math.sqrt(1 - beta2**step) / (1 - beta1**step)
        param -= eta * (rate * m / (np.sqrt(square) + eps) + weight_decay * param)


@_optimiser(
    *("m", "v"),
    given={"step": 3, "lr": 0.1, "eps": 0.01, "weight_decay": 0.5},
    step=integer,
    lr=non_negative,
    beta1=_below_one,
    beta2=_below_one,
    eps=non_negative,
    weight_decay=non_negative,
    error_scale=scales.adamw,
)
def adamw(
    param: Array,
    grad: Array | None,
    m: Array,
    v: Array,
    *,
    step: int,
    lr: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
) -> None:
    """Make a step of PyTorch's AdamW: `param -= lr * (M / (sqrt(V) + eps) + weight_decay * param)`.

    `M` is `m / (1 - beta1^step)`, and `V` is `v / (1 - beta2^step)`.

    Args:
        param: Updated in place.
        grad: Shaped like `param`, or None to do nothing.
        m: The running mean of gradients, updated before the step. It starts as zeros.
        v: Likewise, of squared gradients.
        step: The number of this step, counting from 1.
        lr: The learning rate.
        beta1: The share of `m` that is kept.
        beta2: The share of `v` that is kept.
        eps: Keeps the divisor above 0.
        weight_decay: The rate of decoupled decay, for each unit of `lr`.

    Example:
        >>> import numpy as np
        >>> param, m, v = np.array([10.0, 10.0]), np.zeros(2), np.zeros(2)
        >>> adamw(param, [30.0, -2.0], m, v, step=1, lr=0.5, eps=0, weight_decay=0.2)
        >>> param
        array([8.5, 9.5])
    """
    if grad is not None:
        m += (1 - beta1) * (grad - m)
        v += (1 - beta2) * (grad**2 - v)
        mean, square = m / (1 - beta1**step), v / (1 - beta2**step)
        param -= lr * (mean / (np.sqrt(square) + eps) + weight_decay * param)
