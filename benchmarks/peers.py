"""The peers, as calls that can be timed."""

import copy
import io
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

import opdeck

from . import device
from .harness import Call


def runtimes(model: bytes, inputs: Sequence[Any], *names: str) -> dict[str, Call]:
    """Return ONNX Runtime and OpenVINO, or those named, as peers that run an ONNX model."""
    loaders = {"ONNX Runtime": _onnx_runtime, "OpenVINO": _openvino}
    return {name: loaders[name](model, inputs) for name in names or loaders}


def _onnx_runtime(model: bytes, inputs: Sequence[Any]) -> Call:
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = opdeck.get_num_threads()
    session = onnxruntime.InferenceSession(model, options)
    feed = {given.name: array for given, array in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)


@cache
def _openvino_core() -> Any:
    """Return the only one. Freeing several unmaps the signal stack, and a signal then crashes."""
    import openvino

    return openvino.Core()


def _openvino(model: bytes, inputs: Sequence[Any]) -> Call:
    return openvino_model(_openvino_core().read_model(model), inputs)


def openvino_model(model: Any, inputs: Sequence[Any]) -> Call:
    """Return a call of one of OpenVINO's own models."""
    core = _openvino_core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    # Left to itself, it takes one thread for each physical core.
    settings |= {"INFERENCE_NUM_THREADS": str(opdeck.get_num_threads())}
    settings |= {"ENABLE_HYPER_THREADING": "YES", "ENABLE_CPU_PINNING": "NO"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    feed = list(inputs)
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()


def onnx_operator(
    operator: str,
    *inputs: Any,
    constants: Sequence[Any] = (),
    outputs: int = 1,
    only: Sequence[str] = (),
    opset: int = 19,
    **attributes: Any,
) -> dict[str, Call]:
    """Return the runtimes as peers that run one operator; on the GPU, no peer.

    `constants` follow `inputs`, and None leaves one out. If the first input is a view of
    channels-last memory, the model takes that memory as it lies, and gives its results likewise.
    """
    if device.on_gpu:
        return {}
    from onnx import helper, numpy_helper

    names = [f"input{number}" for number in range(len(inputs))]
    held = {f"constant{n}": array for n, array in enumerate(constants) if array is not None}
    given = [*names, *(f"constant{n}" * (a is not None) for n, a in enumerate(constants))]
    results = [f"output{number}" for number in range(outputs)]
    x, rank = inputs[0], inputs[0].ndim
    channels_last = not x.flags.c_contiguous
    if channels_last:
        nodes = [
            helper.make_node(
                "Transpose", names[:1], ["x"], perm=[0, rank - 1, *range(1, rank - 1)]
            ),
            helper.make_node(operator, ["x", *given[1:]], ["y"], **attributes),
            helper.make_node("Transpose", ["y"], results, perm=[0, *range(2, rank), 1]),
        ]
        inputs = (np.moveaxis(x, 1, -1), *inputs[1:])
    else:
        nodes = [helper.make_node(operator, given, results, **attributes)]
    graph = helper.make_graph(
        nodes,
        operator,
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for n, a in zip(names, inputs, strict=True)
        ],
        list(map(helper.make_empty_tensor_value_info, results)),
        [numpy_helper.from_array(np.ascontiguousarray(a), name) for name, a in held.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    peers = runtimes(model.SerializeToString(), inputs, *only)
    return viewing(peers, lambda y: np.moveaxis(y, -1, 1)) if channels_last else peers


def viewing(peers: dict[str, Call], view: Callable[[Any], Any]) -> dict[str, Call]:
    """Return the runtimes with their first result seen through `view`, as opdeck lays it out."""
    return {name: lambda call=call: view(call()[0]) for name, call in peers.items()}


def pytorch(function: Callable[..., Any], *arrays: Any, **options: Any) -> dict[str, Call]:
    """Return PyTorch as a peer that runs a function of these arrays in inference mode."""
    call = partial(function, *map(device.tensor, arrays), **options)
    return {"PyTorch": torch.inference_mode()(call)}


def exported(model: torch.nn.Module, *inputs: Any) -> bytes:
    """Return a PyTorch model as an ONNX one, for inputs of these shapes."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, tuple(map(device.tensor, inputs)), file, dynamo=False)
    return file.getvalue()


def image_model(model: torch.nn.Module, x: Any) -> dict[str, Call]:
    """Return every peer on a model whose batch norms are folded, and PyTorch in both layouts."""
    last = copy.deepcopy(model).to(memory_format=torch.channels_last)
    peers = pytorch(model, x)
    peers["PyTorch channels-last"] = pytorch(
        lambda images: last(images.contiguous(memory_format=torch.channels_last)), x
    )["PyTorch"]
    if device.on_gpu:
        return peers
    return peers | runtimes(exported(model, x), [x])


def torch_backward(forward: Callable[..., Any], inputs: list[Any], dy: Any) -> Call:
    """Return a call of PyTorch's backward pass alone."""
    leaves = [device.tensor(array).requires_grad_() for array in inputs]
    y, gradient = forward(*leaves), device.tensor(dy)
    return lambda: torch.autograd.grad(y, leaves, gradient, retain_graph=True)
