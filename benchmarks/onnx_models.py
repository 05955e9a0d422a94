"""Published ONNX models through `opdeck.compat.onnx`, beside ONNX Runtime."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .harness import Case, Group
from .peers import runtimes

TOLERANCE = 1e-3  # After some hundred nodes in float32.


def rapidocr(name: str) -> bytes:
    """Return one of RapidOCR's models. Importing its package would need OpenCV."""
    package = importlib.util.find_spec("rapidocr_onnxruntime")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("rapidocr-onnxruntime is not installed")
    return (Path(package.origin).parent / "models" / f"{name}_infer.onnx").read_bytes()


def minilm() -> bytes:
    """Return all-MiniLM-L6-v2, which is downloaded once."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")).read_bytes()


def pages(count: int, height: int, width: int) -> list[Any]:
    """Return the input of RapidOCR's models: images of lines of text, from -1 to 1."""
    from PIL import Image, ImageDraw

    images = [Image.new("RGB", (width, height), "white") for _ in range(count)]
    for number, image in enumerate(images):
        for top in range(0, height, 64):
            line = f"Page {number}, row {top}: the quick brown fox jumps"
            ImageDraw.Draw(image).text((8, top + 6), line, "black", font_size=30)
    return [np.ascontiguousarray(np.float32(images).transpose(0, 3, 1, 2) / 127.5 - 1)]


def sentences(count: int, length: int) -> list[Any]:
    """Return MiniLM's ids, mask and token types. Each sentence is shorter than the last."""
    ids = np.random.default_rng(0).integers(1000, 30000, (count, length))
    mask = np.arange(length) < np.linspace(length, length // 2, count)[:, None]
    return [ids * mask, mask.astype(np.int64), np.zeros_like(ids)]


def _case(workload: str, load: Callable[[bytes], Any], model: bytes, inputs: list[Any]) -> Case:
    evaluator = load(model)
    ours = partial(evaluator.run, None, dict(zip(evaluator.input_names, inputs, strict=True)))
    return Case(workload, ours, runtimes(model, inputs, "ONNX Runtime"), [], tolerance=TOLERANCE)


def _models(load: Callable[[bytes], Any]) -> Iterator[Case]:
    yield _case("text detector, 736x736", load, rapidocr("ch_PP-OCRv4_det"), pages(1, 736, 736))
    yield _case("recogniser, 6 of 48x320", load, rapidocr("ch_PP-OCRv4_rec"), pages(6, 48, 320))
    yield _case("MiniLM, 128 tokens", load, minilm(), sentences(1, 128))
    yield _case("MiniLM, 8 of 128 tokens", load, minilm(), sentences(8, 128))


def _optimised() -> Iterator[Case]:
    from opdeck.compat.onnx import Evaluator

    return _models(Evaluator)


def _node_by_node(model: bytes) -> Any:
    from onnx.reference import ReferenceEvaluator

    from opdeck.compat.onnx import OPERATORS

    return ReferenceEvaluator(model, new_ops=OPERATORS)


def _suppression() -> Iterator[Case]:
    from onnx import TensorProto, helper, numpy_helper

    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 560, (1, 8400, 2))
    boxes = np.float32(np.concatenate([corners, corners + rng.uniform(8, 160, corners.shape)], 2))
    inputs = {"boxes": boxes, "scores": rng.random((1, 80, 8400), np.float32)}
    settings = {"most": np.int64([20]), "iou": np.float32([0.5])}
    graph = helper.make_graph(
        [helper.make_node("NonMaxSuppression", [*inputs, *settings], ["kept"])],
        "suppression",
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, a.shape) for n, a in inputs.items()],
        [helper.make_empty_tensor_value_info("kept")],
        [numpy_helper.from_array(array, name) for name, array in settings.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=9)
    workload = "8,400 boxes, 80 classes, 20 kept of each"
    yield _case(workload, _node_by_node, model.SerializeToString(), list(inputs.values()))


GROUPS = [
    Group("ONNX models, Evaluator", _optimised, main=False),
    Group("ONNX models, OPERATORS", partial(_models, _node_by_node), main=False),
    Group("ONNX NonMaxSuppression", _suppression, main=False),
]
