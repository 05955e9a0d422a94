"""A step of examples/finetune.py, beside the same step in PyTorch."""

import itertools
import runpy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision

from opdeck import ops

from ..harness import Case

EXAMPLES = Path(__file__).parents[2] / "examples"


def load_example() -> dict[str, Any]:
    """Return the example's names. It imports the model from the file beside it."""
    sys.path.insert(0, str(EXAMPLES))
    try:
        return runpy.run_path(str(EXAMPLES / "finetune.py"))
    finally:
        sys.path.remove(str(EXAMPLES))


def in_pytorch(example: dict[str, Any], ours: Any, channels_last: bool) -> Callable[..., float]:
    """Return a step of torchvision's model, from the weights of `ours` and with its dropout."""
    model = torchvision.models.resnet18(num_classes=example["CLASSES"])
    tensors = {name: torch.tensor(a) for name, a in (ours.weights | ours.running).items()}
    state = {name: t.movedim(-1, 1) if t.ndim == 4 else t for name, t in tensors.items()}
    model.to(tensors["fc.bias"].dtype).load_state_dict(state, strict=False)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    stage, head = model.layer4.to(memory_format=layout), model.fc
    learned = [*stage.parameters(), *head.parameters()]
    optimiser = torch.optim.AdamW(
        learned, example["RATE"], weight_decay=example["DECAY"], fused=True
    )
    seeds = itertools.count(1)

    def learn(maps: Any, labels: Any) -> float:
        x = torch.from_numpy(maps).movedim(-1, 1).contiguous(memory_format=layout)
        ones = np.ones((len(maps), head.in_features), maps.dtype)
        mask = ops.dropout(ones, rate=example["DROPOUT"], seed=next(seeds))
        logits = head(stage(x).mean((2, 3)) * torch.from_numpy(mask))
        loss = torch.nn.functional.cross_entropy(
            logits, torch.from_numpy(labels), label_smoothing=example["SMOOTHING"]
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.item()

    return learn


def steps() -> Iterator[Case]:
    """Yield a whole step, AdamW included, at the example's size and at ImageNet's."""
    example, rng = load_example(), np.random.default_rng(0)
    pretrained = example["load_tensors"]()
    for batch, side in ((example["BATCH"], example["SIDE"]), (16, 224)):
        maps = rng.standard_normal((batch, side // 16, side // 16, 256), np.float32).clip(0)
        labels = rng.integers(0, example["CLASSES"], batch)
        model = example["LastStage"](pretrained, rng)

        def step(learn: Callable[..., float], maps: Any = maps, labels: Any = labels) -> Any:
            return np.array(learn(maps, labels))

        peers = {
            "PyTorch": partial(step, in_pytorch(example, model, channels_last=False)),
            "PyTorch channels-last": partial(step, in_pytorch(example, model, channels_last=True)),
        }
        yield Case(f"{batch} images of {side}x{side}", partial(step, model.learn), peers, [])
