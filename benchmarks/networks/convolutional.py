"""ResNet-50 and MobileNetV2, with seeded weights, beside torchvision's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torchvision
from torch.fx.experimental.optimization import fuse

from opdeck import freeze, ops

from ..device import random
from ..harness import Case
from ..peers import image_model

TOLERANCE = 1e-3  # After fifty layers in float32.

Layer = Callable[..., Any]


def _seeded(make: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    """Return a model whose batch norms fit its weights, so that no activation dies or blows up."""
    torch.manual_seed(0)
    model = make().requires_grad_(False)
    torch.optim.swa_utils.update_bn([torch.randn(2, 3, 224, 224)], model)
    return model.eval()


def _convolutions(model: torch.nn.Module) -> dict[str, Layer]:
    """Return a folded model's convolutions by name, as channels-last calls of opdeck."""

    def convolve(layer: torch.nn.Conv2d) -> Layer:
        weight = freeze(np.ascontiguousarray(layer.weight.detach().permute(0, 2, 3, 1).numpy()))
        bias = layer.bias.detach().numpy()
        options = {"stride": layer.stride, "padding": layer.padding, "groups": layer.groups}
        return lambda x, activation=None, residual=None: ops.fused_conv(
            x, weight, bias, residual, activation=activation, channels_last=True, **options
        )

    layers = model.named_modules()
    return {name: convolve(layer) for name, layer in layers if isinstance(layer, torch.nn.Conv2d)}


def _case(name: str, folded: torch.nn.Module, features: Layer, head: torch.nn.Linear) -> Case:
    weight, bias = freeze(head.weight.numpy()), head.bias.numpy()

    def classify(images: Any) -> Any:
        maps = features(np.stack([*images.swapaxes(0, 1)], axis=-1))
        pooled = ops.average_pool(maps, kernel_size=maps.shape[1:3], channels_last=True)
        return ops.linear(pooled.reshape(len(maps), -1), weight, bias)

    x = random((1, 3, 224, 224))
    return Case(name, partial(classify, x), image_model(folded, x), [], tolerance=TOLERANCE)


def resnet50() -> Case:
    """Return ResNet-50 on one image."""
    model = _seeded(torchvision.models.resnet50)
    conv = _convolutions(folded := fuse(model))
    blocks = [name.removesuffix(".conv3") for name in conv if name.endswith(".conv3")]

    def features(x: Any) -> Any:
        x = conv["conv1"](x, "relu")
        x = ops.max_pool(x, kernel_size=3, stride=2, padding=1, channels_last=True)
        for block in blocks:
            shortcut = conv[f"{block}.downsample.0"](x) if block.endswith(".0") else x
            x = conv[f"{block}.conv2"](conv[f"{block}.conv1"](x, "relu"), "relu")
            x = conv[f"{block}.conv3"](x, "relu", shortcut)
        return x

    return _case("ResNet-50", folded, features, model.fc)


def mobilenet_v2() -> Case:
    """Return MobileNetV2 on one image."""
    model = _seeded(torchvision.models.mobilenet_v2)
    conv = _convolutions(folded := fuse(model))
    stem, *_, last = conv.values()
    blocks = [
        ([conv[name] for name in conv if name.startswith(f"features.{n}.")], block.use_res_connect)
        for n, block in enumerate(model.features[1:-1], start=1)
    ]

    def features(x: Any) -> Any:
        x = stem(x, "relu6")
        for (*widening, projection), has_residual in blocks:
            y = x
            for layer in widening:
                y = layer(y, "relu6")
            x = projection(y, None, x if has_residual else None)
        return last(x, "relu6")

    return _case("MobileNetV2", folded, features, model.classifier[1])
