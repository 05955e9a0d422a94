"""Finds the objects in a photograph with a real DETR, on NumPy and opdeck alone.

pip install ".[examples]"
python examples/detect.py PHOTO [PICTURE]
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from opdeck import freeze, ops

MODEL = "facebook/detr-resnet-50"
BACKBONE = "backbone.conv_encoder.model."
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
BLOCKS, LAYERS, HEADS, WIDTH = (3, 4, 6, 3), 6, 8, 256
SURE = 0.9

Layers = dict[str, tuple[Any, Any]]


def prepare(tensors: dict[str, Any]) -> Layers:
    """Return each layer's frozen weight and its bias, with the batch norms folded in."""
    tensors = {key.removeprefix("model."): value for key, value in tensors.items()}
    layers = {}
    for name in (key.removesuffix(".weight") for key in tensors if key.endswith(".weight")):
        weight, bias = tensors[f"{name}.weight"], tensors.get(f"{name}.bias")
        if name.startswith(BACKBONE) and weight.ndim == 4:
            own = name.removeprefix(BACKBONE)
            norm = BACKBONE + own.replace("conv", "bn").replace("downsample.0", "downsample.1")
            scale = tensors[f"{norm}.weight"] / np.sqrt(tensors[f"{norm}.running_var"] + 1e-5)
            bias = tensors[f"{norm}.bias"] - tensors[f"{norm}.running_mean"] * scale
            weight = weight * scale[:, None, None, None]
        if weight.ndim == 4:
            weight = np.ascontiguousarray(weight.transpose(0, 2, 3, 1))
        layers[name.removeprefix(BACKBONE)] = freeze(weight), bias
    return layers


def backbone(layers: Layers, image: Any) -> Any:
    """Take a `(1, H, W, 3)` image through ResNet-50, to a map that is 32 times smaller."""

    def conv(name: str, x: Any, skip: Any = None, **options: Any) -> Any:
        weight, bias = layers[name]
        options = {"activation": "relu", "padding": weight.shape[1] // 2} | options
        return ops.fused_conv(x, weight, bias, skip, channels_last=True, **options)

    x = conv("conv1", image, stride=2)
    x = ops.max_pool(x, kernel_size=3, stride=2, padding=1, channels_last=True)
    for stage, count in enumerate(BLOCKS, start=1):
        for number in range(count):
            block, stride = f"layer{stage}.{number}", 2 if stage > 1 and not number else 1
            y = conv(f"{block}.conv2", conv(f"{block}.conv1", x), stride=stride)
            if not number:
                x = conv(f"{block}.downsample.0", x, stride=stride, activation=None)
            x = conv(f"{block}.conv3", y, x)
    return conv("input_projection", x, activation=None)[0]


def positions(height: int, width: int) -> Any:
    """Return each pixel's sines and cosines, of its row and then of its column."""
    places = (np.indices((height, width)).reshape(2, -1).T + 1) / (height, width)
    angles = 2 * np.pi * places[..., None] / 10_000 ** (np.arange(0, WIDTH // 2, 2) / (WIDTH // 2))
    return np.stack([np.sin(angles), np.cos(angles)], -1).reshape(-1, WIDTH).astype(np.float32)


def detect(layers: Layers, image: Any) -> tuple[Any, Any]:
    """Return each query's logits, and its box's centre and size as shares of the image's."""

    def dense(name: str, x: Any, skip: Any = None, activation: str | None = None) -> Any:
        return ops.linear(x, *layers[name], skip, activation=activation)

    def attend(name: str, skip: Any, *sources: Any) -> Any:
        q, k, v = (
            dense(f"{name}.{part}_proj", x).reshape(len(x), HEADS, -1).swapaxes(0, 1)
            for part, x in zip("qkv", sources, strict=True)
        )
        y = dense(
            f"{name}.out_proj", ops.attention(q, k, v).swapaxes(0, 1).reshape(-1, WIDTH), skip
        )
        return ops.layer_norm(y, *layers[f"{name}_layer_norm"])

    def feed_forward(name: str, x: Any) -> Any:
        y = dense(f"{name}.fc2", dense(f"{name}.fc1", x, activation="relu"), x)
        return ops.layer_norm(y, *layers[f"{name}.final_layer_norm"])

    features = backbone(layers, image)
    pixels, places = features.reshape(-1, WIDTH), positions(*features.shape[:2])
    for name in (f"encoder.layers.{number}" for number in range(LAYERS)):
        placed = pixels + places
        pixels = feed_forward(name, attend(f"{name}.self_attn", pixels, placed, placed, pixels))

    queries, placed = layers["query_position_embeddings"][0], pixels + places
    x = np.zeros(queries.shape, np.float32)
    for name in (f"decoder.layers.{number}" for number in range(LAYERS)):
        x = attend(f"{name}.self_attn", x, x + queries, x + queries, x)
        x = feed_forward(name, attend(f"{name}.encoder_attn", x, x + queries, placed, pixels))
    boxes = x = ops.layer_norm(x, *layers["decoder.layernorm"])
    for number, activation in enumerate(("relu", "relu", None)):
        boxes = dense(f"bbox_predictor.layers.{number}", boxes, activation=activation)
    return dense("class_labels_classifier", x), ops.sigmoid(boxes)


def as_input(photo: Any) -> Any:
    """Return a PIL image normalised, with a short side of 800 unless the long one passes 1,333."""
    scale = min(800 / min(photo.size), 1333 / max(photo.size))
    resized = photo.resize([round(side * scale) for side in photo.size], resample=2)  # Bilinear.
    return ((np.asarray(resized, np.float32) / 255 - MEAN) / DEVIATION)[None]


def load() -> tuple[Layers, dict[str, str]]:
    """Download the weights and the classes' names, or find them in Hugging Face's cache."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    names = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())["id2label"]
    return prepare(load_file(hf_hub_download(MODEL, "model.safetensors"))), names


def main(source: str, picture: str = "detections.png") -> None:
    """Print the objects that the model is sure of, and draw their boxes."""
    from PIL import Image, ImageDraw, ImageOps

    if Path(picture).exists() and Path(picture).samefile(source):
        sys.exit(f"{picture} is the photograph itself: name another file for the picture")
    with Image.open(source) as stored:
        photo = ImageOps.exif_transpose(stored).convert("RGB")
    layers, names = load()
    logits, boxes = detect(layers, as_input(photo))
    pen, size = ImageDraw.Draw(photo), max(12, min(photo.size) // 25)
    # The last class is "no object".
    for chances, box in zip(ops.softmax(logits)[:, :-1], boxes, strict=True):
        if chances.max() >= SURE:
            label = f"{names[str(chances.argmax())]} {chances.max():.0%}"
            centre, sides = box.reshape(2, 2) * photo.size
            corners = np.append(centre - sides / 2, centre + sides / 2).clip(0).round().tolist()
            pen.rectangle(corners, outline="lime", width=size // 6)
            corner = corners[0] + size / 3, corners[1] + size / 6
            pen.text(corner, label, "white", font_size=size, stroke_width=2, stroke_fill="black")
            print(label, "at", *map(int, corners))
    photo.save(picture)
    print(f"Wrote {picture}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if 2 <= len(sys.argv) <= 3 else sys.exit(__doc__)
