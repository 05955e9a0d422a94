"""The peers, as calls that can be timed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import opdeck

from . import device
from .harness import Call


def onnx_runtime(operator: str, *inputs: Any, **attributes: Any) -> dict[str, Call]:
    """Return ONNX Runtime as a peer that runs one operator; on the GPU, no peer."""
    if device.on_gpu:
        return {}
    import onnxruntime
    from onnx import helper

    onnxruntime.set_default_logger_severity(3)
    names = [f"input{number}" for number in range(len(inputs))]
    graph = helper.make_graph(
        [helper.make_node(operator, names, ["output"], **attributes)],
        operator,
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for n, a in zip(names, inputs, strict=True)
        ],
        [helper.make_empty_tensor_value_info("output")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = opdeck.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feed = dict(zip(names, map(np.ascontiguousarray, inputs), strict=True))
    return {"ONNX Runtime": lambda: session.run(None, feed)}


def torch_backward(forward: Callable[..., Any], inputs: list[Any], dy: Any) -> Call:
    """Return a call of PyTorch's backward pass alone."""
    leaves = [device.tensor(array).requires_grad_() for array in inputs]
    y, gradient = forward(*leaves), device.tensor(dy)
    return lambda: torch.autograd.grad(y, leaves, gradient, retain_graph=True)
