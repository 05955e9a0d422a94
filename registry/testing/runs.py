"""Running one case on the kernel that an op is pinned to."""

from collections.abc import Callable
from typing import Any

from ..core.arrays import Array, array_module, to_host
from ..core.backend import Kernel
from ..core.definition import Arguments
from ..core.errors import Decline
from ..core.op import Op
from ..core.tree import leaves
from .cases import fresh, map_arrays
from .guards import guard


class DeclinedError(Exception):
    """Carries a kernel's Decline past the dispatcher, which would make an error of it."""


def outcome(
    op: Op[..., Any],
    arguments: Arguments,
    form: Callable[[str, Array], Array] = lambda _, array: array,
    guarded: bool = False,
    out: str | None = None,
) -> list[Array]:
    """Run one case on the op's device, and list all that it returned or updated.

    `out` names an argument to write the result over.
    """
    definition, module = op._definition, array_module(str(op.device))
    placed = map_arrays(
        definition, fresh(definition, arguments), lambda n, a: form(n, module.asarray(a))
    )
    mutated = [placed.get(name) for name in definition.mutates]
    target = placed[out] if out else None

    def watch(_: str, kernel: Kernel) -> Kernel:
        watched = guard(definition, kernel) if guarded else kernel

        def run(*inputs: Any, **keywords: Any) -> Any:
            try:
                return watched(*inputs, **keywords)
            except Decline as reason:
                raise DeclinedError(reason) from None

        return run

    with op._planned((), placed, watch) as (plan, arrays):
        return [to_host(array) for array in leaves([plan.run(arrays, target), mutated])]


def repeated_outcome(op: Op[..., Any], arguments: Arguments) -> list[Array]:
    """Like `outcome`, but of a call that has been made before, and so runs on its kept plan."""
    definition, module = op._definition, array_module(str(op.device))
    for _ in range(2):
        placed = map_arrays(
            definition, fresh(definition, arguments), lambda _, a: module.asarray(a)
        )
        mutated = [placed.get(name) for name in definition.mutates]
        results = leaves([op(**placed), mutated])
        found = list(map(to_host, results))
        for array in results:  # Or the next call could be given memory that holds its answer.
            array.fill(1)
    return found
