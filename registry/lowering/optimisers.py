"""Turns each optimiser into a rule of cuda/formulas/optimisers.h and its coefficients."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from ..core.arrays import Array
from ..core.backend import Backend

Step: TypeAlias = tuple[int, tuple[float, ...]]
Update: TypeAlias = Callable[[int, Array, Array, tuple[Array, ...], tuple[float, ...]], None]
"""Takes the rule, the parameter, its gradient, its state and the coefficients."""

_SGD, _MOMENTUM, _LOOK_AHEAD, _ADAGRAD, _ADADELTA, _ADAM, _AMSGRAD = range(7)


def _adam(
    step: int, lr: float, beta1: float, beta2: float, eps: float, eta: float, weight_decay: float
) -> Step:
    rate = eta * lr * math.sqrt(1 - beta2**step) / (1 - beta1**step)
    return _ADAM, (rate, 1 - beta1, 1 - beta2, eps, eta * weight_decay)


_STEPS: dict[str, Callable[..., Step]] = {
    "sgd": lambda lr: (_SGD, (lr,)),
    "momentum_sgd": lambda lr, momentum, nesterov: (
        (_LOOK_AHEAD, (lr, momentum, momentum, lr)) if nesterov else (_MOMENTUM, (lr, momentum))
    ),
    "nesterov_ag": lambda lr, momentum: (
        _LOOK_AHEAD,
        (lr, momentum, momentum**2, (1 + momentum) * lr),
    ),
    "adagrad": lambda lr, eps: (_ADAGRAD, (lr, eps)),
    "adadelta": lambda rho, eps: (_ADADELTA, (1 - rho, eps)),
    "adam": _adam,
}


def bind(backend: Backend, update: Update) -> None:
    """Give `backend` a kernel for each optimiser."""

    def kernel_for(step: Callable[..., Step]) -> Callable[..., None]:
        def kernel(param: Array, grad: Array, *state: Array, out: None, **options: Any) -> None:
            if grad is not None:
                rule, coefficients = step(**options)
                if rule == _ADAM and state[-1] is not None:
                    rule = _AMSGRAD
                update(rule, param, grad, state, coefficients)

        return kernel

    for name, step in _STEPS.items():
        backend.kernel(name)(kernel_for(step))
