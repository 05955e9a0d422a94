"""An opdeck plugin: the op `rms_norm` with a CUDA kernel, and a CPU kernel for `max_pool`."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import opdeck


def check(x: opdeck.Spec, weight: opdeck.Spec, eps: float) -> dict[str, Any]:
    """Refuse bad shapes, and normalise the options. opdeck puts the op's name in the error."""
    if x.ndim == 0 or weight.shape != x.shape[-1:]:
        raise ValueError(f"weight has shape {weight.shape}, but must match x's last axis {x.shape}")
    return {"eps": float(eps)}


def rows(rng: np.random.Generator) -> Iterator[dict[str, Any]]:
    """Yield inputs for the conformance kit, with sizes that differ and fit no vector."""
    for shape in [(3, 37), (2, 5, 300)]:
        yield {"x": rng.standard_normal(shape), "weight": rng.standard_normal(shape[-1])}


@opdeck.op(outputs=lambda x: x, check=check, samples=rows, api=1)
def rms_norm(x: Any, weight: Any, *, eps: float = 1e-6) -> Any:
    """Scale each row to a root mean square of 1, and then by `weight`."""
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * weight


@rms_norm.backward(wrt=("x", "weight"))
def rms_norm_backward(dy: Any, x: Any, weight: Any, *, eps: float) -> tuple[Any, Any]:
    """Return the gradients of `x` and `weight`."""
    scale = 1 / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps)
    unit, d_unit = x * scale, dy * weight
    dx = scale * (d_unit - unit * np.mean(d_unit * unit, axis=-1, keepdims=True))
    return dx, (dy * unit).sum(axis=tuple(range(x.ndim - 1)))


fast = opdeck.Backend("fast", device="cpu", api=1)


@fast.kernel("max_pool")
def max_pool(x: Any, *, out: Any, **options: Any) -> None:
    """Pool 2x2 windows as the maximum of four strided views."""
    plain = {"kernel_size": (2, 2), "stride": (2, 2), "padding": ((0, 0), (0, 0))}
    plain |= {"dilation": (1, 1)}
    if any(value != plain.get(name, False) for name, value in options.items()):
        raise opdeck.Decline("only plain 2x2 windows")
    height, width = 2 * out.shape[2], 2 * out.shape[3]
    pairs = np.maximum(x[..., 0:height:2, :], x[..., 1:height:2, :])
    np.maximum(pairs[..., 0:width:2], pairs[..., 1:width:2], out=out)


fast_cuda = opdeck.Backend("fast-cuda", device="cuda", api=1)
module = opdeck.CudaModule(Path(__file__).with_name("rms_norm.cu"))


@fast_cuda.kernel("rms_norm")
def rms_norm_cuda(x: Any, weight: Any, *, out: Any, eps: float) -> None:
    """Launch a block for each row."""
    count = math.prod(x.shape[:-1])
    arguments = (x, weight, out, count, len(weight), eps)
    module.launch("rms_norm", *arguments, template=[x.dtype], blocks=count)
