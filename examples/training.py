"""What the examples that train from scratch share: a loop of Adam, and a command line."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from autograd import value_and_grad
from matplotlib.figure import Figure, SubFigure
from tqdm import trange

from opdeck import ops

Array = Any
Weights = dict[str, Array]


def kernels(rng: np.random.Generator, *shape: int) -> Array:
    """Return a layer's weights, whose variance suits `relu`."""
    return np.float32(rng.standard_normal(shape) * np.sqrt(2 / np.prod(shape[1:])))


def train(
    weights: Weights, loss_of: Callable[[Weights], Array], steps: int, lr: float
) -> list[float]:
    """Take steps of Adam, at a rate that falls from `lr` to 0, and return the losses."""
    moments = {name: np.zeros((2, *weight.shape), np.float32) for name, weight in weights.items()}
    losses = []
    for step in (progress := trange(steps, unit="step")):
        loss, gradients = value_and_grad(loss_of)(weights)
        losses.append(float(loss))
        rate = lr * (1 - step / steps)
        for name, gradient in gradients.items():
            ops.adam(weights[name], gradient, *moments[name], step=step + 1, lr=rate)
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses


def read_options(description: str, name: str, steps: int) -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=steps, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, default=f"{name}.png", help="default: %(default)s")
    parser.add_argument("--weights", type=Path, help="an .npz file to save them in")
    return parser.parse_args()


def report(
    options: argparse.Namespace,
    weights: Weights,
    losses: list[float],
    summary: str,
    draw: Callable[[SubFigure], None],
) -> None:
    """Print `summary`, plot the losses beside what `draw` draws, and save what was asked for."""
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    figure.suptitle(summary)
    left, right = figure.subfigures(1, 2, width_ratios=(1, 2))
    left.add_subplot(xlabel="step", ylabel="loss", yscale="log").plot(losses, linewidth=0.7)
    draw(right)
    figure.savefig(options.plot)
    if options.weights:
        np.savez(options.weights, **weights)
    print(f"{summary}. The plot is in {options.plot}")
