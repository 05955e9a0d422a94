"""Classifies a photograph with a real ResNet-18, on NumPy and opdeck alone.

pip install ".[examples]"
python examples/resnet18.py [PHOTO]
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from opdeck import freeze, ops

MODEL = "timm/resnet18.a1_in1k"
LABELS = "microsoft/resnet-50"  # Its configuration names ImageNet's classes.
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

Layers = dict[str, tuple[Any, Any]]


def norm_after(name: str) -> str:
    """Name the batch norm that follows a convolution."""
    return name.replace("conv", "bn").replace("downsample.0", "downsample.1")


def fold_batch_norms(tensors: dict[str, Any]) -> Layers:
    """Return each layer's frozen channels-last weight and its bias, with batch norm folded in."""
    layers = {"fc": (freeze(tensors["fc.weight"]), tensors["fc.bias"])}
    for key, weight in tensors.items():
        if weight.ndim == 4:
            name = key.removesuffix(".weight")
            norm = norm_after(name)
            scale = tensors[f"{norm}.weight"] / np.sqrt(tensors[f"{norm}.running_var"] + 1e-5)
            bias = tensors[f"{norm}.bias"] - tensors[f"{norm}.running_mean"] * scale
            scaled = weight * scale[:, None, None, None]
            layers[name] = (freeze(np.ascontiguousarray(scaled.transpose(0, 2, 3, 1))), bias)
    return layers


def stage(conv: Callable[..., Any], x: Any, number: int) -> Any:
    """Run one of the four stages, given `conv`, which applies a convolution and its batch norm."""
    for block, halves in ((f"layer{number}.0", number > 1), (f"layer{number}.1", False)):
        shortcut = conv(f"{block}.downsample.0", x, stride=2) if halves else x
        x = conv(f"{block}.conv1", x, stride=2 if halves else 1, activation="relu")
        x = conv(f"{block}.conv2", x, shortcut, activation="relu")
    return x


def features(layers: Layers, images: Any, stages: int = 4) -> Any:
    """Take `(N, 3, H, W)` images to a channels-last map: after four stages, 32 times smaller."""

    def conv(name: str, x: Any, residual: Any = None, **options: Any) -> Any:
        weight, bias = layers[name]
        padding = weight.shape[1] // 2
        return ops.fused_conv(
            x, weight, bias, residual, padding=padding, channels_last=True, **options
        )

    x = np.stack([*images.swapaxes(0, 1)], axis=-1)  # Faster than NumPy's copy of a transpose.
    x = conv("conv1", x, stride=2, activation="relu")
    x = ops.max_pool(x, kernel_size=3, stride=2, padding=1, channels_last=True)
    for number in range(1, stages + 1):
        x = stage(conv, x, number)
    return x


def classify(layers: Layers, maps: Any) -> Any:
    """Return the logits of each feature map."""
    pooled = ops.average_pool(maps, kernel_size=maps.shape[1:3], channels_last=True)
    return ops.linear(pooled.reshape(len(maps), -1), *layers["fc"])


def load_tensors() -> dict[str, Any]:
    """Download the weights, or find them in Hugging Face's cache."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def load_photo(path: str | None) -> Any:
    """Return a photograph, or Matplotlib's of Grace Hopper, as a normalised 1x3x224x224 batch."""
    from matplotlib.cbook import get_sample_data
    from PIL import Image, ImageOps

    with Image.open(path or get_sample_data("grace_hopper.jpg", asfileobj=False)) as stored:
        image = ImageOps.fit(ImageOps.exif_transpose(stored).convert("RGB"), (224, 224))
    return ((np.asarray(image, np.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)[None]


def main() -> None:
    """Print the likeliest classes of the whole photograph, and of three regions of its features."""
    import json
    from pathlib import Path

    from huggingface_hub import hf_hub_download

    names = json.loads(Path(hf_hub_download(LABELS, "config.json")).read_text())["id2label"]
    layers = fold_batch_norms(load_tensors())
    maps = features(layers, load_photo(sys.argv[1] if len(sys.argv) > 1 else None))
    boxes = {"top": [48, 0, 176, 64], "middle": [48, 64, 176, 128], "bottom": [0, 144, 224, 224]}
    regions = ops.roi_average_align(
        maps,
        list(boxes.values()),
        output_size=2,
        spatial_scale=1 / 32,
        aligned=True,
        channels_last=True,
    )
    for part, logits in zip(
        ["whole", *boxes], [*classify(layers, maps), *classify(layers, regions)], strict=True
    ):
        odds = np.exp(logits - logits.max())
        best = (
            f"{names[str(i)].split(',')[0]} {odds[i] / odds.sum():.0%}"
            for i in np.argsort(-odds)[:3]
        )
        print(f"{part:>6}: {', '.join(best)}")


if __name__ == "__main__":
    main()
