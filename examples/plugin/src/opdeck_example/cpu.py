"""The back end "fast": compiled kernels for the new op, and one in NumPy for a built-in op."""

from typing import Any

import numpy as np

import opdeck

fast = opdeck.Backend("fast", device="cpu", api=4)
module = opdeck.CpuModule("opdeck_example.kernels")


@fast.kernel("cosine_similarity")
def cosines(a: Any, b: Any, *, out: Any, eps: float) -> None:
    """Read each pair of rows once."""
    module.run("cosines", a, b, out, eps, dtype=a.dtype, work=2 * a.size)


@fast.kernel("cosine_similarity_backward")
def cosine_gradients(dy: Any, a: Any, b: Any, *, out: Any, eps: float) -> None:
    """Fill both gradients while a pair of rows is in the cache."""
    module.run("cosine_gradients", dy, a, b, *out, eps, dtype=a.dtype, work=2 * a.size)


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
