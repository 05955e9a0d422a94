"""The example plugin's op, beside PyTorch, and beside the same kernel built into opdeck."""

import functools
import importlib.machinery
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import opdeck
from opdeck.cpu import builds, threads
from opdeck.cpu.replay import replay

from .harness import Case, Group

_ROOT = Path(__file__).parents[1]
_EXAMPLE = _ROOT / "examples" / "plugin"
_SHAPES = {"4,096x384": (4096, 384), "256x768": (256, 768), "65,536x128": (65536, 128)}


def _run(folder: Path, *arguments: Any) -> None:
    environment = os.environ | {"OPDECK_BUILDS": builds.current_build()}
    command = [sys.executable, *arguments]
    subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)


@functools.cache
def _folder() -> Any:
    return tempfile.TemporaryDirectory()


@functools.cache
def _plugin() -> Any:
    """Install the example in a folder of its own, and return its op."""
    folder = Path(_folder().name)
    source = shutil.copytree(_EXAMPLE, folder / "plugin")
    _run(source, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "-t", "site", ".")
    sys.path.append(str(source / "site"))
    importlib.import_module("opdeck_example.cpu")
    return opdeck.registry.get("cosine_similarity")


def _built_in_kernels() -> dict[str, Any]:
    """Run opdeck's own build on a copy of it whose only family is the example's file."""
    source = Path(_folder().name, "opdeck")
    shutil.copytree(_ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.so", "*.pyx"))
    shutil.copytree(_ROOT / "pyx/runtime", source / "pyx/runtime", dirs_exist_ok=True)
    shutil.copy(_EXAMPLE / "src/opdeck_example/cosine.pyx", source / "pyx")
    _run(source, "setup.py", "build_ext", "--inplace")
    name = f"kernels_{builds.current_build()}_float32"
    spec = importlib.machinery.PathFinder.find_spec(name, [str(source / "registry/cpu/_native")])
    return builds.runtime.kernels_of(importlib.util.module_from_spec(spec))


@functools.cache
def _built_in() -> Any:
    """Return the op on those kernels, registered as a built-in family registers its own."""
    op, kernels = _plugin(), _built_in_kernels()
    backend = opdeck.Backend("built-in", device="cpu", api=4)

    @backend._registrar(op.name, specialise=replay)
    def forward(a: Any, b: Any, *, out: Any, eps: float) -> None:
        kernels["cosines"](a, b, out, eps, threads.threads_for(2 * a.size))

    @backend.kernel(f"{op.name}_backward")
    def backward(dy: Any, a: Any, b: Any, *, out: Any, eps: float) -> None:
        kernels["cosine_gradients"](dy, a, b, *out, eps, threads.threads_for(2 * a.size))

    return opdeck.registry.get(op.name, backend=backend.name)


def _ours(op: Any, a: Any, b: Any, dy: Any) -> Callable[[], Any]:
    return partial(op, a, b) if dy is None else partial(op.vjp(a, b)[1], dy)


def _composed(a: Any, b: Any) -> Any:
    lengths = torch.linalg.vector_norm(a, dim=1) * torch.linalg.vector_norm(b, dim=1)
    return torch.linalg.vecdot(a, b) / lengths


def _torch(function: Callable[..., Any], a: Any, b: Any, dy: Any) -> Callable[[], Any]:
    pair = [torch.from_numpy(array).requires_grad_(dy is not None) for array in (a, b)]
    if dy is None:
        return torch.inference_mode()(partial(function, *pair))
    return partial(torch.autograd.grad, function(*pair), pair, torch.from_numpy(dy), True)


def _cases(against_built_in: bool) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    plugin = opdeck.registry.get(_plugin().name, backend="fast")
    for name, shape in _SHAPES.items():
        a, b = rng.standard_normal((2, *shape), np.float32)
        for suffix, dy in (("", None), (", backward", rng.standard_normal(len(a), np.float32))):
            if against_built_in:
                peers = {"built in": _ours(_built_in(), a, b, dy)}
            else:
                peers = {
                    "PyTorch": _torch(torch.cosine_similarity, a, b, dy),
                    "PyTorch composed": _torch(_composed, a, b, dy),
                }
            yield Case(name + suffix, _ours(plugin, a, b, dy), peers, [a, b])


GROUPS = [
    Group("a plugin's cosine_similarity", partial(_cases, False), main=False),
    Group("a plugin's kernel, beside the same built in", partial(_cases, True), main=False),
]
