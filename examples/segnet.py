"""Trains a small SegNet to find coins in a photograph, and tests it on a part that is held out.

The photograph ships in scikit-image: Greek coins from Pompeii, from the Brooklyn Museum's
collection. It is model-labelled here, by a watershed, and pixels on a coin's rim are ignored.
"""

import numpy as np
from matplotlib.figure import SubFigure
from scipy import ndimage
from skimage import data, filters, segmentation
from training import Array, Weights, kernels, read_options, report, train

from opdeck.compat.autograd import wrap

IGNORED = -1
SPLIT = 243  # The first column that is held out.
BATCH, CROP = 8, 63  # Pooling rounds 63 up to 32, so unpooling has to be told the size.
LAYERS = {"in": (1, 16), "down": (16, 32), "middle": (32, 32), "up": (32, 16), "out": (16, 16)}

conv, batch_norm, relu = wrap("conv"), wrap("batch_norm"), wrap("relu")
max_pool, max_unpool = wrap("max_pool"), wrap("max_unpool")
cross_entropy = wrap("softmax_cross_entropy")


def coins() -> tuple[Array, Array]:
    """Return the photograph, from -1 to 1, and its labels: 1 for a coin and 0 for the table."""
    photograph = data.coins()
    seeds = (photograph < 30) + 2 * (photograph > 150)
    found = segmentation.watershed(filters.sobel(photograph), seeds) == 2
    is_coin = ndimage.binary_opening(ndimage.binary_fill_holes(found), iterations=5)
    is_rim = ndimage.binary_dilation(is_coin) & ~ndimage.binary_erosion(is_coin)
    return np.float32(photograph / 127.5 - 1), np.where(is_rim, IGNORED, is_coin)


def initial_weights(rng: np.random.Generator) -> tuple[Weights, Weights]:
    """Return the weights, and the batch norms' running statistics."""
    weights = {"classes": kernels(rng, 2, 16, 1, 1), "bias": np.zeros(2, np.float32)}
    running = {}
    for name, (inputs, outputs) in LAYERS.items():
        zeros, ones = np.zeros((2, outputs), np.float32), np.ones((2, outputs), np.float32)
        weights[name] = kernels(rng, outputs, inputs, 3, 3)
        weights[f"{name}.beta"], running[f"{name}.mean"] = zeros
        weights[f"{name}.gamma"], running[f"{name}.var"] = ones
    return weights, running


def segment(weights: Weights, running: Weights, images: Array, training: bool) -> Array:
    """Return each pixel's logits."""

    def layer(name: str, x: Array) -> Array:
        learned = weights[f"{name}.gamma"], weights[f"{name}.beta"]
        statistics = running[f"{name}.mean"], running[f"{name}.var"]
        x = conv(x, weights[name], padding=1)
        return relu(batch_norm(x, *learned, *statistics, training=training))

    x, pooled = images[:, None], []
    for name in ("in", "down"):
        size, x = x.shape[2:], layer(name, x)
        x, indices = max_pool(x, kernel_size=2, ceil_mode=True, return_indices=True)
        pooled.append({"indices": indices, "output_size": size})
    for name in ("middle", "up"):
        x = max_unpool(layer(name, x), **pooled.pop())
    return conv(layer("out", x), weights["classes"], weights["bias"])


def main() -> None:
    """Train on the left of the photograph, and test on the right."""
    options, rng = read_options(__doc__, "segnet", steps=300), np.random.default_rng(0)
    (image, labels), (weights, running) = coins(), initial_weights(rng)

    def loss_of(weights: Weights) -> Array:
        corners = rng.integers(0, (len(image) - CROP, SPLIT - CROP), (BATCH, 2), endpoint=True)
        crops = [np.s_[top : top + CROP, left : left + CROP] for top, left in corners]
        images = np.stack([image[crop] for crop in crops])
        truth = np.stack([labels[crop] for crop in crops])
        logits = segment(weights, running, images, training=True)
        return cross_entropy(logits, truth, ignore_index=IGNORED)

    losses = train(weights, loss_of, options.steps, lr=0.005)
    unseen, truth = image[:, SPLIT:], labels[:, SPLIT:]
    found = segment(weights, running, unseen[None], training=False)[0].argmax(axis=0)

    def draw(figure: SubFigure) -> None:
        panels = {"held out": unseen, "labels, ignored in black": truth, "SegNet": found}
        for axes, (title, picture) in zip(figure.subplots(1, 3), panels.items(), strict=True):
            axes.imshow(picture, cmap="gray", vmin=-1, vmax=1)
            axes.set(title=title, xticks=[], yticks=[])

    right = np.mean(found == truth, where=truth != IGNORED)
    summary = f"{right:.1%} of the held-out pixels are right"
    report(options, weights | running, losses, summary, draw)


if __name__ == "__main__":
    main()
