"""Where the benchmarks run: on the CPU, or after `use_gpu` on the GPU."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

on_gpu = False


def use_gpu() -> None:
    """Put the workloads on the GPU from now on. PyTorch and CuPy share its default stream."""
    global on_gpu
    on_gpu = True


def without_tf32() -> AbstractContextManager[Any]:
    """Return a context for comparing results. By default, cuDNN rounds float32 to 10 bits."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def place(array: Any) -> Any:
    """Return a NumPy array on the device, in the same memory order."""
    if not on_gpu:
        return array
    import cupy

    return cupy.from_dlpack(torch.from_numpy(array).cuda())


def random(shape: Sequence[int], channels_last: bool = False, seed: int = 0) -> Any:
    """Return float32 data on the device. Channels-last is a transposed view, as in PyTorch."""
    if on_gpu:
        import cupy

        generator = torch.Generator("cuda").manual_seed(seed)
        values = cupy.from_dlpack(torch.randn(tuple(shape), generator=generator, device="cuda"))
    else:
        values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return np.moveaxis(np.moveaxis(values, 1, -1).copy(), -1, 1) if channels_last else values


def tensor(array: Any) -> torch.Tensor:
    """View a NumPy or CuPy array as a tensor."""
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)


def floor(reads: Sequence[Any], results: Sequence[Any]) -> Callable[[], Any]:
    """Return a call that only reads the inputs and writes fresh outputs.

    On the GPU that is a copy which moves as many bytes.
    """
    if on_gpu:
        moved = sum(array.nbytes for array in (*reads, *results))
        return torch.empty(moved // 2, dtype=torch.uint8, device="cuda").clone
    inputs = [torch.from_numpy(a.ravel(order="K").view(np.float32)) for a in reads]
    sizes = [result.nbytes // 4 for result in results]

    def touch() -> None:
        for array in inputs:
            array.sum()
        for size in sizes:
            torch.from_numpy(np.empty(size, np.float32)).fill_(1)

    return touch
