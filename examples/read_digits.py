"""Trains a convolution, an LSTM and CTC to read strings of digits, and tests them on unseen digits.

The digits ship in scikit-learn: E. Alpaydin and C. Kaynak's Optical Recognition of Handwritten
Digits, from the UCI Machine Learning Repository. All arrays are channels-last.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.figure import SubFigure
from sklearn.datasets import load_digits
from training import Array, Chain, Weights, kernels, read_options, report, train

from opdeck import ops

BATCH, LONGEST, WIDTH, UNITS, BLANK = 32, 6, 64, 64, 10
conv = partial(ops.conv.vjp, channels_last=True)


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


def lstm(inputs: Array, recurrent: Array) -> tuple[Array, Callable[..., tuple[Array, Array]]]:
    """Scan `(B, 1, T, 4 * UNITS)` shares of the gates. Like `vjp`, this returns a pullback too."""
    c = h = np.zeros((len(inputs), UNITS), np.float32)
    outputs, pullbacks = [], []
    for share in inputs[:, 0].swapaxes(0, 1):
        # This is `h @ recurrent.T`, but without BLAS, whose threads would fight ours for the cores.
        fed_back, product = conv(h[None, None], recurrent)
        (c, h), cell = ops.lstm_cell.vjp(c, share + fed_back[0, 0])
        outputs.append(h)
        pullbacks.append((product, cell))

    def pullback(dy: Array) -> tuple[Array, Array]:
        dc, dh, d_inputs, d_recurrent = None, 0, np.empty_like(inputs), np.zeros_like(recurrent)
        for t, (product, cell) in reversed(list(enumerate(pullbacks))):
            dc, d_gates = cell(dc, dy[:, 0, t] + dh)
            ((dh,),), d_weight, _ = product(d_gates[None, None])
            d_inputs[:, 0, t] = d_gates
            d_recurrent += d_weight
        return d_inputs, d_recurrent

    return np.stack(outputs, axis=1)[:, None], pullback


def time_first(x: Array) -> tuple[Array, Callable[..., tuple[Array]]]:
    """Turn `(B, 1, T, C)` into CTC's `(T, B, C)`, with a pullback."""
    return x[:, 0].swapaxes(0, 1), lambda dy: (dy.swapaxes(0, 1)[:, None],)


def initial_weights(rng: np.random.Generator) -> Weights:
    """Return the convolutions' weights and biases, and the LSTM's."""
    shapes = {
        "strokes": (32, 3, 3, 1),
        "glyphs": (96, 4, 5, 32),
        "gates": (4 * UNITS, 1, 1, 96),
        "classes": (BLANK + 1, 1, 1, UNITS),
    }
    weights = {name: kernels(rng, *shape) for name, shape in shapes.items()}
    weights |= {f"{name}.bias": np.zeros(shape[0], np.float32) for name, shape in shapes.items()}
    weights["gamma"] = np.ones(96, np.float32)
    return weights | {"recurrent": kernels(rng, 4 * UNITS, 1, 1, UNITS) / 4}


def read(chain: Chain, pictures: Array) -> Array:
    """Return the logits of every second column."""
    x = chain(ops.relu.vjp, chain(conv, pictures, "strokes", "strokes.bias", padding=1))
    x = chain(ops.max_pool.vjp, x, kernel_size=2, channels_last=True)
    x = chain(conv, x, "glyphs", padding=(0, 2))
    x = chain(ops.group_norm.vjp, x, "gamma", "glyphs.bias", groups=96, channels_last=True)
    x = chain(ops.relu.vjp, x)
    x = chain(lstm, chain(conv, x, "gates", "gates.bias"), "recurrent")
    return chain(time_first, chain(conv, x, "classes", "classes.bias"))


def main() -> None:
    """Train on four fifths of the digits, and test on strings of the others."""
    options, rng = read_options(__doc__, "read_digits", steps=700), np.random.default_rng(0)
    digits, weights = load_digits(), initial_weights(rng)
    unseen, seen = np.split(rng.permutation(len(digits.target)), [len(digits.target) // 5])
    tests, truth, _ = strings(rng, digits.images[unseen], digits.target[unseen], 1000)

    def loss_of(chain: Chain) -> Array:
        pictures, labels, lengths = strings(rng, digits.images[seen], digits.target[seen], BATCH)
        logits = read(chain, pictures)
        return chain(ops.ctc_loss.vjp, logits, labels=labels, label_lengths=lengths, blank=BLANK)

    losses = train(weights, loss_of, options.steps, lr=0.005)
    found, lengths = ops.ctc_greedy_decode(read(Chain(weights), tests), blank=BLANK)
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
