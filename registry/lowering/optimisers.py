"""The optimisers, as the rules of cuda/formulas/optimisers.h and their coefficients."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from ..core.arrays import Array
from ..core.backend import Kernel
from .common.binding import Lowering
from .common.declarations import Enum

Step: TypeAlias = tuple[str, tuple[float, ...]]
"""A rule's name, and its coefficients."""

_RULES = Enum("formulas/optimisers.h", "OptimiserRule")


def _adam(
    step: int, lr: float, beta1: float, beta2: float, eps: float, eta: float, weight_decay: float
) -> Step:
    rate = eta * lr * math.sqrt(1 - beta2**step) / (1 - beta1**step)
    return "ADAM", (rate, 1 - beta1, 1 - beta2, eps, eta * weight_decay)


def _adamw(
    step: int, lr: float, beta1: float, beta2: float, eps: float, weight_decay: float
) -> Step:
    return _adam(step, lr, beta1, beta2, eps * math.sqrt(1 - beta2**step), 1, lr * weight_decay)


_STEPS: dict[str, Callable[..., Step]] = {
    "sgd": lambda lr: ("SGD", (lr,)),
    "momentum_sgd": lambda lr, momentum, nesterov: (
        ("LOOK_AHEAD", (lr, momentum, momentum, lr)) if nesterov else ("MOMENTUM", (lr, momentum))
    ),
    "nesterov_ag": lambda lr, momentum: (
        "LOOK_AHEAD",
        (lr, momentum, momentum**2, (1 + momentum) * lr),
    ),
    "adagrad": lambda lr, eps: ("ADAGRAD", (lr, eps)),
    "adadelta": lambda rho, eps: ("ADADELTA", (1 - rho, eps)),
    "adam": _adam,
    "adamw": _adamw,
}


class Optimisers(Lowering):
    """The family's kernels."""

    @abstractmethod
    def update(
        self,
        rule: int,
        param: Array,
        grad: Array,
        state: tuple[Array, ...],
        coefficients: tuple[float, ...],
    ) -> None:
        """Update `param`, which may be empty, and its state. Adam's last state may be None."""

    def kernels(self) -> Iterator[tuple[str, Kernel]]:
        """Yield each op's name with its kernel."""
        for op, step in _STEPS.items():
            yield op, self._kernel(step)

    def _kernel(self, step: Callable[..., Step]) -> Kernel:
        def kernel(param: Array, grad: Array, *state: Array, out: None, **options: Any) -> None:
            if grad is not None:
                rule, coefficients = step(**options)
                if rule == "ADAM" and len(state) == 3 and state[2] is not None:
                    rule = "AMSGRAD"
                self.update(_RULES[rule], param, grad, state, coefficients)

        return kernel
