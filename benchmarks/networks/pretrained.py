"""The pretrained examples, beside the same weights in `transformers`."""

import runpy
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..harness import Case
from ..peers import pytorch

TOLERANCE = 1e-3  # After some hundred layers in float32.


def _example(name: str) -> dict[str, Any]:
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def detr() -> Iterator[Case]:
    """Yield DETR on a photograph."""
    from PIL import Image
    from skimage.data import coffee
    from transformers import DetrForObjectDetection

    example = _example("detect")
    image = example["as_input"](Image.fromarray(coffee()))
    model = DetrForObjectDetection.from_pretrained(example["MODEL"])

    def theirs(pixels: Any) -> Any:
        found = model(pixels)
        return found.logits[0], found.pred_boxes[0]

    last = image.transpose(0, 3, 1, 2)
    peers = {
        "transformers": pytorch(theirs, last.copy())["PyTorch"],
        "transformers channels-last": pytorch(theirs, last)["PyTorch"],
    }
    ours = partial(example["detect"], example["load"]()[0], image)
    yield Case("800x1200", ours, peers, [], tolerance=TOLERANCE)


def wav2vec2() -> Iterator[Case]:
    """Yield wav2vec 2.0 on noise."""
    from transformers import Wav2Vec2ForCTC

    example = _example("transcribe")
    samples = np.random.default_rng(0).standard_normal(5 * example["RATE"], np.float32)
    model = Wav2Vec2ForCTC.from_pretrained(example["MODEL"])
    theirs = pytorch(lambda sound: model(sound[None]).logits[0], samples)["PyTorch"]
    ours = partial(example["logits_of"], example["load"]()[0], samples)
    yield Case("5 s of sound", ours, {"transformers": theirs}, [], tolerance=TOLERANCE)
