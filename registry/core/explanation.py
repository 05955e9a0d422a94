"""The answer of `registry.explain`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .backend import Kernel, backends
from .definition import Arguments
from .dispatch import objection
from .errors import INPUT_ERRORS, Decline, DispatchError, PluginError, raise_named
from .op import Op
from .tree import map_leaves


@dataclass(frozen=True)
class Explanation:
    """Which back end would run a call. Printing it gives a line for each.

    Attributes:
        op: The op's name.
        backend: The back end that would run it, or None if none would.
        reasons: For each other back end, why it would not.
    """

    op: str
    backend: str | None
    reasons: dict[str, str]

    def __str__(self) -> str:
        verdict = f"runs on {self.backend}" if self.backend else "has no kernel for this call"
        others = (f"  not {name}: {reason}" for name, reason in self.reasons.items())
        return "\n".join([f"{self.op} {verdict}", *others])


def explain(op: Op[..., Any], arrays: Sequence[Any], options: Arguments) -> Explanation:
    """Do the work of `registry.explain`."""
    definition = op._definition
    tried: dict[str, str | None] = {}

    def watched(name: str, kernel: Kernel) -> Kernel:
        def run(*arguments: Any, **keywords: Any) -> Any:
            tried[name] = None
            try:
                return kernel(*arguments, **keywords)
            except Decline as reason:
                tried[name] = f"it declined: {reason}"
                raise

        return run

    try:
        options.pop("out", None)
        with op._planned(arrays, options, watched) as (plan, taken):
            named = zip(definition.arrays, taken, strict=True)
            spared = [
                map_leaves(lambda a: a.copy(order="A"), value)
                if key in definition.mutates
                else value
                for key, value in named
            ]
            with suppress(DispatchError):
                plan.run(spared)
    except INPUT_ERRORS as error:
        raise_named(op.name, error)

    chosen = next((name for name, refusal in tried.items() if refusal is None), None)

    def reason(name: str) -> str:
        try:
            barred = objection(backends.find(name), plan.call)
        except PluginError as error:
            return str(error)
        if name in plan.offers:
            return tried.get(name) or f"{chosen} comes first"
        return barred or "it runs only through backend= or registry.prefer"

    return Explanation(op.name, chosen, {n: reason(n) for n in backends.names() if n != chosen})
