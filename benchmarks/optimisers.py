"""One step on ten million parameters, beside PyTorch's fused optimisers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from opdeck import ops

from .device import place, random, tensor
from .harness import Case, Group

SIZE = 10**7


def _step(name: str, states: int, options: dict[str, Any], peer: Any) -> Iterator[Case]:
    # Gradients keep away from 0, where the two ways of adding Adam's eps differ.
    param, grad = random([SIZE]), abs(random([SIZE], seed=1)) + 0.1
    state = [place(np.zeros(SIZE, np.float32)) for _ in range(states)]
    leaf = tensor(param.copy())
    leaf.grad = tensor(grad)
    op, optimiser = getattr(ops, name), peer([leaf], lr=0.001, fused=True)

    def ours() -> Any:
        op(param, grad, *state, lr=0.001, **options)
        return param[:1000]

    def theirs() -> Any:
        optimiser.step()
        return leaf[:1000]

    # Only a slice is returned, since the floor allocates whatever is. So it counts only reads.
    yield Case("10^7 parameters", ours, {"PyTorch": theirs}, [param, grad, *state])


GROUPS = [
    Group("adam", partial(_step, "adam", 2, {"step": 1}, torch.optim.Adam)),
    Group("adamw", partial(_step, "adamw", 2, {"step": 1}, torch.optim.AdamW)),
    Group(
        "momentum_sgd",
        partial(_step, "momentum_sgd", 1, {}, partial(torch.optim.SGD, momentum=0.9)),
        main=False,
    ),
]
