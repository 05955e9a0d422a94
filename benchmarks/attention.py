"""Attention, in a vision transformer, a speech encoder and a language model."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from torch.nn import functional

from opdeck import ops

from . import device
from .device import random
from .harness import Call, Case, Group
from .peers import pytorch, runtimes, torch_backward


class Layer(NamedTuple):
    """The sizes of one layer, whose heads are 64 wide."""

    batch: int
    heads: int
    queries: int
    keys: int
    causal: bool = False

    def arrays(self) -> list[Any]:
        """Return q, k and v."""
        lengths = enumerate((self.queries, self.keys, self.keys))
        return [random((self.batch, self.heads, rows, 64), seed=seed) for seed, rows in lengths]


LAYERS = {
    "8x12 heads, 197 tokens": Layer(8, 12, 197, 197),
    "6 heads, 1,500 tokens": Layer(1, 6, 1500, 1500),
    "12 heads, 1,024 tokens, causal": Layer(1, 12, 1024, 1024, causal=True),
}
DECODING = {"12 heads, 1 query on 2,048 keys": Layer(1, 12, 1, 2048)}


def _runtimes(arrays: list[Any], causal: bool) -> dict[str, Call]:
    if device.on_gpu:
        return {}
    from onnx import TensorProto, helper

    inputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape)
        for name, array in zip("qkv", arrays, strict=True)
    ]
    node = helper.make_node("Attention", list("qkv"), ["y"], is_causal=int(causal))
    graph = helper.make_graph(
        [node], "Attention", inputs, [helper.make_empty_tensor_value_info("y")]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    return runtimes(model.SerializeToString(), arrays)


def _forward(layers: dict[str, Layer]) -> Iterator[Case]:
    for title, layer in layers.items():
        arrays, causal = layer.arrays(), layer.causal
        peers = pytorch(functional.scaled_dot_product_attention, *arrays, is_causal=causal)
        ours = partial(ops.attention, *arrays, causal=causal)
        yield Case(title, ours, peers | _runtimes(arrays, causal), arrays)


def _backward() -> Iterator[Case]:
    for title, layer in LAYERS.items():
        arrays = layer.arrays()
        y, pullback = ops.attention.vjp(*arrays, causal=layer.causal)
        dy = random(y.shape, seed=3)
        forward = partial(functional.scaled_dot_product_attention, is_causal=layer.causal)
        peers = {"PyTorch": torch_backward(forward, arrays, dy)}
        yield Case(title, partial(pullback, dy), peers, [*arrays, dy])


GROUPS = [
    Group("attention", partial(_forward, LAYERS)),
    Group("attention, backward", _backward),
    Group("attention, one query", partial(_forward, DECODING), main=False),
]
