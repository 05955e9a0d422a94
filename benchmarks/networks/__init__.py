"""Whole networks: at batch 1 with frozen weights, and a step of fine-tuning."""

from collections.abc import Iterator

from ..harness import Case, Group
from . import convolutional, encoders, finetuning, pretrained


def _standard() -> Iterator[Case]:
    yield convolutional.resnet50()
    yield convolutional.mobilenet_v2()
    yield encoders.vit()
    yield encoders.minilm()


GROUPS = [
    Group("whole networks", _standard, main=False),
    Group("DETR", pretrained.detr, main=False),
    Group("wav2vec 2.0", pretrained.wav2vec2, main=False),
    Group("fine-tuning ResNet-18", finetuning.steps, main=False),
]
