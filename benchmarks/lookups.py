"""Embeddings and sparse products."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from opdeck import ops

from . import device
from .device import place, random, tensor
from .harness import Call, Case, Group
from .peers import onnx_operator, pytorch, torch_backward

IDS, TABLE = 16_384, (50_000, 256)
ENTRIES, NODES, COLUMNS = 200_000, 20_000, 64


def _ids(crowded: bool) -> Any:
    ids = np.random.default_rng(0).integers(0, TABLE[0], IDS)
    return place(np.where(crowded & (np.arange(IDS) % 2 == 0), 7, ids))


def _embedding() -> Iterator[Case]:
    ids, weight = _ids(crowded=False), random(TABLE)
    peers = pytorch(functional.embedding, ids, weight) | onnx_operator("Gather", weight, ids)
    peers["CuPy" if device.on_gpu else "NumPy"] = partial(weight.take, ids, axis=0)
    ours = partial(ops.embedding, ids, weight)
    yield Case("16,384 of 50,000x256", ours, peers, [weight[:IDS]])


def _embedding_backward(workload: str, crowded: bool) -> Iterator[Case]:
    ids, weight = _ids(crowded), random(TABLE)
    dy, (_, pullback) = random((IDS, TABLE[1])), ops.embedding.vjp(ids, weight)
    peer = torch_backward(partial(functional.embedding, tensor(ids)), [weight], dy)
    yield Case(workload, partial(pullback, dy), {"PyTorch": peer}, [dy])


def _coo_matmul() -> Iterator[Case]:
    entries = np.random.default_rng(0).integers(0, NODES, (2, ENTRIES))
    indices, data, b = place(entries), random((ENTRIES,)), random((NODES, COLUMNS))
    # The peers' matrices are built, and their indices checked, outside the timing.
    with warnings.catch_warnings(action="ignore"):
        matrix = torch.sparse_coo_tensor(tensor(indices), tensor(data), (NODES, NODES))
    peers: dict[str, Call] = {"PyTorch": partial(torch.sparse.mm, matrix, tensor(b))}
    if not device.on_gpu:
        from scipy import sparse

        peers["SciPy"] = partial(sparse.coo_array((data, entries), (NODES, NODES)).dot, b)
    ours = partial(ops.coo_matmul, data, *indices, b, num_rows=NODES)
    yield Case("200,000 entries, 64 columns", ours, peers, [data, indices, b])


GROUPS = [
    Group("embedding", _embedding, main=False),
    Group("embedding, backward", partial(_embedding_backward, "16,384 of 50,000x256", False)),
    Group(
        "embedding, backward, crowded",
        partial(_embedding_backward, "half are one id", True),
        main=False,
    ),
    Group("coo_matmul", _coo_matmul),
]
