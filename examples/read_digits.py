"""Trains a convolution, an LSTM and CTC to read strings of digits, and tests them on unseen digits.

The digits ship in scikit-learn: E. Alpaydin and C. Kaynak's Optical Recognition of Handwritten
Digits, from the UCI Machine Learning Repository. All arrays are channels-last.
"""

import numpy as np
from matplotlib.figure import SubFigure
from sklearn.datasets import load_digits
from training import Array, Weights, kernels, read_options, report, train

from opdeck import ops
from opdeck.compat.autograd import wrap

BATCH, LONGEST, WIDTH, UNITS, BLANK = 32, 6, 64, 64, 10

conv, group_norm, max_pool, relu = map(wrap, (ops.conv, ops.group_norm, ops.max_pool, ops.relu))
lstm, linear, ctc_loss = map(wrap, (ops.lstm, ops.linear, ops.ctc_loss))


def strings(
    rng: np.random.Generator, images: Array, digits: Array, count: int
) -> tuple[Array, ...]:
    """Join three to six digits, unevenly spaced. Return pictures, padded labels and lengths."""
    pictures, labels = np.zeros((count, 8, WIDTH, 1), np.float32), np.full((count, LONGEST), -1)
    lengths = rng.integers(3, LONGEST, count, endpoint=True)
    for picture, label, length in zip(pictures, labels, lengths, strict=True):
        chosen, ends = rng.choice(len(digits), length), rng.integers(8, 11, length).cumsum()
        label[:length] = digits[chosen]
        for image, end in zip(images[chosen], ends, strict=True):
            picture[:, end - 8 : end, 0] = image / 16
    return pictures, labels, lengths


def initial_weights(rng: np.random.Generator) -> Weights:
    """Return every layer's weights and biases."""
    shapes = {
        "strokes": (32, 3, 3, 1),
        "glyphs": (96, 4, 5, 32),
        "gates": (4 * UNITS, 96),
        "classes": (BLANK + 1, UNITS),
    }
    weights = {name: kernels(rng, *shape) for name, shape in shapes.items()}
    weights |= {f"{name}.bias": np.zeros(shape[0], np.float32) for name, shape in shapes.items()}
    weights["gamma"] = np.ones(96, np.float32)
    return weights | {"recurrent": kernels(rng, 4 * UNITS, UNITS) / 4}


def read(weights: Weights, pictures: Array) -> Array:
    """Return the logits of every second column, as `(T, B, classes)`."""
    x = conv(pictures, weights["strokes"], weights["strokes.bias"], padding=1, channels_last=True)
    x = max_pool(relu(x), kernel_size=2, channels_last=True)
    x = conv(x, weights["glyphs"], padding=(0, 2), channels_last=True)
    x = relu(group_norm(x, weights["gamma"], weights["glyphs.bias"], groups=96, channels_last=True))
    columns = x.squeeze(1).swapaxes(0, 1)
    x, _, _ = lstm(columns, weights["gates"], weights["recurrent"], weights["gates.bias"])
    return linear(x, weights["classes"], weights["classes.bias"])


def main() -> None:
    """Train on four fifths of the digits, and test on strings of the others."""
    options, rng = read_options(__doc__, "read_digits", steps=700), np.random.default_rng(0)
    digits, weights = load_digits(), initial_weights(rng)
    unseen, seen = np.split(rng.permutation(len(digits.target)), [len(digits.target) // 5])
    tests, truth, _ = strings(rng, digits.images[unseen], digits.target[unseen], 1000)

    def loss_of(weights: Weights) -> Array:
        pictures, labels, lengths = strings(rng, digits.images[seen], digits.target[seen], BATCH)
        return ctc_loss(read(weights, pictures), labels, label_lengths=lengths, blank=BLANK)

    losses = train(weights, loss_of, options.steps, lr=0.005)
    found, lengths = ops.ctc_greedy_decode(read(weights, tests), blank=BLANK)
    exact = (found[:, :LONGEST] == truth).all(axis=1) & (lengths <= LONGEST)

    def draw(figure: SubFigure) -> None:
        for i, axes in enumerate(figure.subplots(5, 3).flat):
            axes.imshow(tests[i], cmap="gray_r")
            axes.set_title(
                "".join(map(str, found[i, : lengths[i]])), color="k" if exact[i] else "r"
            )
            axes.set(xticks=[], yticks=[])

    summary = f"{exact.mean():.1%} of the held-out strings are read exactly"
    report(options, weights, losses, summary, draw)


if __name__ == "__main__":
    main()
