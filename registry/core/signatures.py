"""Whether a kernel's parameters are those that its op calls it with."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from .definition import Definition


def misfit(definition: Definition, kernel: Callable[..., Any], api: int) -> str | None:
    """Say why a kernel written for `api` cannot be called for an op, or return None if it can."""
    # Only a plain function's signature is sure to be true.
    if not inspect.isfunction(kernel) or hasattr(kernel, "__signature__"):
        return None
    return _misfit(definition, kernel, api)


@functools.lru_cache(maxsize=1024)
def _misfit(definition: Definition, kernel: Callable[..., Any], api: int) -> str | None:
    later = {name for addition in definition.additions_after(api) for name in addition.arguments}
    arrays = [name for name in definition.arrays if name not in later]
    options = ["out", *(name for name in definition.options if name not in later)]
    signature = inspect.signature(kernel, follow_wrapped=False)
    # A plugin's check can add options of its own, which only a call can tell.
    may_add = not definition.built_in and (definition.forward or definition).check
    try:
        (signature.bind_partial if may_add else signature.bind)(*arrays, **dict.fromkeys(options))
    except TypeError as error:
        takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        lacking = [name for name in options if name not in signature.parameters and not takes_any]
        fault = f"lacks {', '.join(lacking)}" if lacking else f"does not fit its op ({error})"
        return f"{fault}: write it as {kernel.__name__}({', '.join([*arrays, '*', *options])})"
    return None
