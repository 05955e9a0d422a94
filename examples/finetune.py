"""Teaches a ResNet-18 that knows ImageNet to read handwritten digits, by training its last stage.

pip install ".[examples]" scikit-learn
python examples/finetune.py

The digits ship in scikit-learn: E. Alpaydin and C. Kaynak's Optical Recognition of Handwritten
Digits, from the UCI Machine Learning Repository.
"""

from typing import Any

import numpy as np
from autograd import value_and_grad
from resnet18 import features, fold_batch_norms, load_tensors, norm_after, stage
from tqdm import tqdm, trange

from opdeck import ops
from opdeck.compat.autograd import wrap

SIDE, CLASSES, BATCH, STEPS = 64, 10, 32, 150
RATE, DECAY, DROPOUT, SMOOTHING = 1e-3, 0.05, 0.2, 0.1

conv, batch_norm, relu, linear = map(wrap, (ops.conv, ops.batch_norm, ops.relu, ops.linear))
pool, dropout = wrap(ops.adaptive_average_pool), wrap(ops.dropout)
cross_entropy = wrap(ops.softmax_cross_entropy)

Tensors = dict[str, Any]


class LastStage:
    """The part of the network that learns: its fourth stage, and a new classifier."""

    def __init__(self, pretrained: Tensors, rng: np.random.Generator) -> None:
        self.weights = {
            "fc.weight": rng.standard_normal((CLASSES, 512), np.float32) / 50,
            "fc.bias": np.zeros(CLASSES, np.float32),
        }
        self.running: Tensors = {}  # The batch norms' statistics, which have no gradient.
        for name, tensor in pretrained.items():
            if name.startswith("layer4") and tensor.ndim:
                group = self.running if "running" in name else self.weights
                group[name] = (np.moveaxis(tensor, 1, -1) if tensor.ndim == 4 else tensor).copy()
        self.moments = {name: np.zeros((2, *w.shape), w.dtype) for name, w in self.weights.items()}
        self.steps = 0

    def logits(self, weights: Tensors, maps: Any, training: bool) -> Any:
        """Score each class, given the third stage's maps."""

        def layer(
            name: str, x: Any, shortcut: Any = None, stride: int = 1, activation: str = ""
        ) -> Any:
            kernel, norm = weights[f"{name}.weight"], norm_after(name)
            learned = weights[f"{norm}.weight"], weights[f"{norm}.bias"]
            statistics = self.running[f"{norm}.running_mean"], self.running[f"{norm}.running_var"]
            x = conv(x, kernel, stride=stride, padding=kernel.shape[1] // 2, channels_last=True)
            x = batch_norm(x, *learned, *statistics, training=training, channels_last=True)
            x = x if shortcut is None else x + shortcut
            return relu(x) if activation else x

        x = pool(stage(layer, maps, 4), output_size=1, channels_last=True).reshape(len(maps), -1)
        x = dropout(x, rate=DROPOUT, seed=self.steps) if training else x
        return linear(x, weights["fc.weight"], weights["fc.bias"])

    def loss(self, weights: Tensors, maps: Any, labels: Any) -> Any:
        """Return the cross entropy of a batch. autograd differentiates it by its first argument."""
        logits = self.logits(weights, maps, training=True)
        return cross_entropy(logits, labels, label_smoothing=SMOOTHING)

    def learn(self, maps: Any, labels: Any, rate: float = RATE) -> float:
        """Take one step of AdamW, and return the loss before it."""
        self.steps += 1
        loss, gradients = value_and_grad(self.loss)(self.weights, maps, labels)
        for name, weight in self.weights.items():
            m, v = self.moments[name]
            ops.adamw(weight, gradients[name], m, v, step=self.steps, lr=rate, weight_decay=DECAY)
        return float(loss)


def third_stage_maps(pretrained: Tensors, digits: Any) -> Any:
    """Enlarge 8x8 digits, and run them through the stages that do not learn: once is enough."""
    layers, maps = fold_batch_norms(pretrained), []
    for start in tqdm(range(0, len(digits), BATCH), unit="batch", leave=False):
        grey = np.float32(digits[start : start + BATCH, None] / 4 - 2)  # From 0..16 to -2..2.
        images = ops.resize(grey, output_size=SIDE).repeat(3, axis=1)
        maps.append(features(layers, images, stages=3))
    return np.concatenate(maps)


def main() -> None:
    """Train on four fifths of the digits, and test on the others."""
    from sklearn.datasets import load_digits

    rng, pretrained = np.random.default_rng(0), load_tensors()
    digits = load_digits()
    maps, labels = third_stage_maps(pretrained, digits.images), digits.target
    unseen, seen = np.split(rng.permutation(len(labels)), [len(labels) // 5])

    model = LastStage(pretrained, rng)
    for step in (progress := trange(STEPS, unit="step")):
        batch = rng.choice(seen, BATCH, replace=False)
        loss = model.learn(maps[batch], labels[batch], rate=RATE * (1 - step / STEPS))
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)

    guesses = model.logits(model.weights, maps[unseen], training=False).argmax(axis=1)
    print(f"{np.mean(guesses == labels[unseen]):.1%} of the held-out digits are right")


if __name__ == "__main__":
    main()
