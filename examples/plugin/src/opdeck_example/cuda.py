"""The back end "fast-cuda", which launches a block for each row."""

from pathlib import Path
from typing import Any

import opdeck

fast_cuda = opdeck.Backend("fast-cuda", device="cuda", api=4)
module = opdeck.CudaModule(Path(__file__).with_name("cosine.cu"))


@fast_cuda.kernel("cosine_similarity")
def cosines(a: Any, b: Any, *, out: Any, eps: float) -> None:
    """Fill `out`."""
    module.launch("cosines", a, b, out, *a.shape, eps, template=[a.dtype], blocks=len(a))


@fast_cuda.kernel("cosine_similarity_backward")
def cosine_gradients(dy: Any, a: Any, b: Any, *, out: Any, eps: float) -> None:
    """Fill both gradients."""
    arguments = (dy, a, b, *out, *a.shape, eps)
    module.launch("cosine_gradients", *arguments, template=[a.dtype], blocks=len(a))
