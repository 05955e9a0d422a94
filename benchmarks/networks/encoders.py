"""ViT-B/16 and all-MiniLM-L6-v2, with seeded weights, beside the models in `transformers`."""

from functools import partial
from typing import Any

import numpy as np
import torch

from opdeck import freeze, ops

from ..device import random
from ..harness import Case
from ..peers import exported, pytorch, runtimes

TOLERANCE = 1e-4
HEADS = 12
EPS = 1e-12

Pair = tuple[Any, Any]


class _Encoder(torch.nn.Module):
    """A model that takes one tensor and returns one, as the exporter wants."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.eval().requires_grad_(False)

    def forward(self, x: Any) -> Any:
        return self.model(x).last_hidden_state[0]


def _case(name: str, model: _Encoder, ours: Any, x: Any) -> Case:
    peers = pytorch(model, x) | runtimes(exported(model, x), [x])
    return Case(name, partial(ours, x), peers, [], tolerance=TOLERANCE)


def _pairs(model: torch.nn.Module, kind: type) -> list[Pair]:
    """Return the weight and bias of each layer of a kind, in the order of their definition."""
    layers = (layer for layer in model.modules() if isinstance(layer, kind))
    return [(layer.weight.numpy(), layer.bias.numpy()) for layer in layers]


def _blocks(model: torch.nn.Module) -> list[list[Pair]]:
    """Return each block's four frozen dense layers, of which the first makes q, k and v."""
    dense, blocks = _pairs(model, torch.nn.Linear), []
    for start in range(0, len(dense), 6):
        qkv = tuple(map(np.concatenate, zip(*dense[start : start + 3], strict=True)))
        blocks.append([(freeze(w), bias) for w, bias in (qkv, *dense[start + 3 : start + 6])])
    return blocks


def _norms(model: torch.nn.Module) -> list[Any]:
    pairs = _pairs(model, torch.nn.LayerNorm)
    return [partial(ops.layer_norm, gamma=gamma, beta=beta, eps=EPS) for gamma, beta in pairs]


def _attend(x: Any, qkv: Pair, output: Pair, residual: Any) -> Any:
    q, k, v = ops.linear(x, *qkv).reshape(len(x), 3, HEADS, -1).transpose(1, 2, 0, 3)
    return ops.linear(ops.attention(q, k, v).swapaxes(0, 1).reshape(x.shape), *output, residual)


def _feed_forward(x: Any, up: Pair, down: Pair, residual: Any) -> Any:
    return ops.linear(ops.linear(x, *up, activation="gelu"), *down, residual)


def vit() -> Case:
    """Return ViT-B/16 on one image."""
    from transformers import ViTConfig, ViTModel

    torch.manual_seed(0)
    model = _Encoder(ViTModel(ViTConfig(), add_pooling_layer=False))
    ((patches, bias),), blocks = _pairs(model, torch.nn.Conv2d), _blocks(model)
    patches = freeze(np.ascontiguousarray(patches.transpose(0, 2, 3, 1)))
    norms = _norms(model)
    embeddings = model.model.embeddings
    first, places = embeddings.cls_token[0].numpy(), embeddings.position_embeddings[0].numpy()

    def encode(image: Any) -> Any:
        x = ops.conv(image.transpose(0, 2, 3, 1), patches, bias, stride=16, channels_last=True)
        x = np.concatenate([first, x.reshape(-1, len(bias))]) + places
        for number, (qkv, output, up, down) in enumerate(blocks):
            x = _attend(norms[2 * number](x), qkv, output, x)
            x = _feed_forward(norms[2 * number + 1](x), up, down, x)
        return norms[-1](x)

    return _case("ViT-B/16", model, encode, random((1, 3, 224, 224)))


def minilm() -> Case:
    """Return all-MiniLM-L6-v2 on 128 tokens."""
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    sizes = BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    model = _Encoder(BertModel(sizes, add_pooling_layer=False))
    blocks = _blocks(model)
    norms = _norms(model)
    words, places, kinds = (
        layer.weight.numpy() for layer in model.modules() if isinstance(layer, torch.nn.Embedding)
    )

    def encode(ids: Any) -> Any:
        x = norms[0](ops.embedding(ids[0], words) + places[: ids.size] + kinds[0])
        for number, (qkv, output, up, down) in enumerate(blocks):
            x = norms[2 * number + 1](_attend(x, qkv, output, x))
            x = norms[2 * number + 2](_feed_forward(x, up, down, x))
        return x

    ids = np.random.default_rng(0).integers(len(words), size=(1, 128))
    return _case("all-MiniLM-L6-v2, 128 tokens", model, encode, ids)
