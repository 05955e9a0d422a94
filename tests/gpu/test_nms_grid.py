"""The GPU's grid of kept boxes, which only calls too large for the emulator use unprompted."""

import numpy as np
import pytest

from opdeck import registry


@pytest.mark.usefixtures("emulator")
@pytest.mark.parametrize(("box_format", "threshold"), [("xywh", 0), ("cxcywhr", 0.2)])
def test_the_grid_finds_rivals_of_other_sizes(rng, monkeypatch, box_format, threshold):
    settings = {"LARGEST_SLAB": 32, "MOST_COUNTED": 0, "HASHED": [96], "BOXES_PER_STEP": 1}
    for name, value in settings.items():
        monkeypatch.setattr(f"opdeck.gpu.detection._{name}", value)
    sides = np.exp(rng.uniform(1.5, 3.5, (96, 2)))
    boxes = np.c_[rng.uniform(-40, 40, (96, 2)), sides, rng.uniform(0, 180, 96)]
    boxes[70, 2:4], boxes[5, 2] = 500, 0
    with registry.verifying():
        kept = registry.get("nms", backend="cuda-emulated")(
            boxes[:, : 4 + (box_format == "cxcywhr")],
            -np.arange(96.0),
            np.arange(96) % 2,
            iou_threshold=threshold,
            box_format=box_format,
        )
    assert 0 < (kept >= 32).sum() < 60
