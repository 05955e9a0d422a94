"""Trains a small SegNet to find coins in a photograph, and tests it on a part that is held out.

The photograph ships in scikit-image: Greek coins from Pompeii, from the Brooklyn Museum's
collection. It is model-labelled here, by a watershed, and pixels on a coin's rim are ignored.
"""

import numpy as np
from matplotlib.figure import SubFigure
from scipy import ndimage
from skimage import data, filters, segmentation
from training import Array, Chain, Weights, kernels, read_options, report, train

from opdeck import ops

IGNORED = -1
SPLIT = 243  # The first column that is held out.
BATCH, CROP = 8, 63  # Pooling rounds 63 up to 32, so unpooling has to be told the size.
LAYERS = {"in": (1, 16), "down": (16, 32), "middle": (32, 32), "up": (32, 16), "out": (16, 16)}


def coins() -> tuple[Array, Array]:
    """Return the photograph, from -1 to 1, and its labels: 1 for a coin and 0 for the table."""
    photograph = data.coins()
    seeds = (photograph < 30) + 2 * (photograph > 150)
    found = segmentation.watershed(filters.sobel(photograph), seeds) == 2
    is_coin = ndimage.binary_opening(ndimage.binary_fill_holes(found), iterations=5)
    is_rim = ndimage.binary_dilation(is_coin) & ~ndimage.binary_erosion(is_coin)
    return np.float32(photograph / 127.5 - 1), np.where(is_rim, IGNORED, is_coin)


def initial_weights(rng: np.random.Generator) -> Weights:
    """Return the weights and the running statistics."""
    weights = {"classes": kernels(rng, 2, 16, 1, 1), "bias": np.zeros(2, np.float32)}
    for name, (inputs, outputs) in LAYERS.items():
        weights[name] = kernels(rng, outputs, inputs, 3, 3)
        for part, value in {"gamma": 1, "beta": 0, "mean": 0, "var": 1}.items():
            weights[f"{name}.{part}"] = np.full(outputs, value, np.float32)
    return weights


def segment(chain: Chain, images: Array, training: bool) -> Array:
    """Return each pixel's logits."""

    def layer(name: str, x: Array) -> Array:
        x = chain(ops.conv.vjp, x, name, padding=1)
        parts = (f"{name}.{part}" for part in ("gamma", "beta", "mean", "var"))
        return chain(ops.relu.vjp, chain(ops.batch_norm.vjp, x, *parts, training=training))

    x, pooled = images[:, None], []
    for name in ("in", "down"):
        size, x = x.shape[2:], layer(name, x)
        x, indices = chain(ops.max_pool.vjp, x, kernel_size=2, ceil_mode=True, return_indices=True)
        pooled.append({"indices": indices, "output_size": size})
    for name in ("middle", "up"):
        x = chain(ops.max_unpool.vjp, layer(name, x), **pooled.pop())
    return chain(ops.conv.vjp, layer("out", x), "classes", "bias")


def main() -> None:
    """Train on the left of the photograph, and test on the right."""
    options, rng = read_options(__doc__, "segnet", steps=300), np.random.default_rng(0)
    (image, labels), weights = coins(), initial_weights(rng)

    def loss_of(chain: Chain) -> Array:
        corners = rng.integers(0, (len(image) - CROP, SPLIT - CROP), (BATCH, 2), endpoint=True)
        crops = [np.s_[top : top + CROP, left : left + CROP] for top, left in corners]
        logits = segment(chain, np.stack([image[crop] for crop in crops]), training=True)
        truth = np.stack([labels[crop] for crop in crops])
        return chain(ops.softmax_cross_entropy.vjp, logits, labels=truth, ignore_index=IGNORED)

    losses = train(weights, loss_of, options.steps, lr=0.005)
    unseen, truth = image[:, SPLIT:], labels[:, SPLIT:]
    found = segment(Chain(weights), unseen[None], training=False)[0].argmax(axis=0)

    def draw(figure: SubFigure) -> None:
        panels = {"held out": unseen, "labels, ignored in black": truth, "SegNet": found}
        for axes, (title, picture) in zip(figure.subplots(1, 3), panels.items(), strict=True):
            axes.imshow(picture, cmap="gray", vmin=-1, vmax=1)
            axes.set(title=title, xticks=[], yticks=[])

    right = np.mean(found == truth, where=truth != IGNORED)
    report(options, weights, losses, f"{right:.1%} of the held-out pixels are right", draw)


if __name__ == "__main__":
    main()
