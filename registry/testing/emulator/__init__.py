"""The back end "cuda-emulated": the kernel that a GPU would get, run and judged on the CPU."""

from typing import Any

import numpy as np

from ...core import modes
from ...core.backend import BuiltInBackend, Kernel, Offer
from ...core.definition import Definition
from ...core.dispatch import line_up
from ...core.errors import MismatchError
from ...core.tree import leaves
from ...gpu.module import stand_in
from .launcher import ORDERS, Launcher


class _Emulator(BuiltInBackend):
    def _offers(self, definition: Definition) -> list[Offer]:
        return [
            offer._replace(kernel=_emulated(definition, offer.kernel), replay=None)
            for backend in line_up(definition, "cuda", modes.current.get().preferred)
            for offer in backend._offers(definition)
        ]


def _emulated(definition: Definition, kernel: Kernel) -> Kernel:
    def run(*arrays: Any, out: Any, **options: Any) -> Any:
        named = zip(definition.arrays, arrays, strict=True)
        mutated = leaves([array for name, array in named if name in definition.mutates])
        originals = [array.copy() for array in mutated]
        first = None
        for order in ORDERS:
            for array, original in zip(mutated, originals, strict=True):
                np.copyto(array, original)
            launcher = Launcher(order)
            token = stand_in.set(launcher)
            try:
                with np.errstate(all="ignore"):  # CuPy's arithmetic never warns.
                    returned = kernel(*arrays, out=out, **options)
            finally:
                stand_in.reset(token)
            # A race is a fault in itself, so only atomics can make the order matter.
            if not launcher.used_atomics:
                break
            bits = [array.tobytes() for array in leaves([out, returned, mutated])]
            if bits != (first := first or bits):
                raise MismatchError(f"the bits change when blocks and threads run {order}")
        return returned

    return run


backend = _Emulator("cuda-emulated", device="cpu")
