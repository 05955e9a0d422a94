"""What the functions with PyTorch's and torchvision's arguments share.

TorchScript and `torch.fx` cannot follow their Python. So each function is also an operator,
`torch.ops.opdeck_functions.<name>`, which it calls when it meets either, and which calls it back
on real tensors. Saved graphs hold those operators' schemas, so they cannot change.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ...core.op import Op
from ._wrap import wrap

F = TypeVar("F", bound=Callable[..., Any])

_library = torch.library.Library("opdeck_functions", "DEF")


def scriptable(parameters: str) -> Callable[[F], F]:
    """Register the decorated function as an operator with these parameters."""

    def register(function: F) -> F:
        name = function.__name__.removeprefix("_")
        _library.define(f"{name}({parameters}) -> Tensor")
        _library.impl(name, function, "CompositeImplicitAutograd")
        return function

    return register


@torch.jit.unused  # type: ignore[untyped-decorator]
def has_proxy(arguments: Any) -> bool:
    """Tell whether `torch.fx` is tracing any of a tuple of arguments."""
    if isinstance(arguments, (list, tuple)):
        return any(map(has_proxy, arguments))
    return isinstance(arguments, torch.fx.Proxy)


class RefusalError(ValueError, RuntimeError):
    """A bad argument, for which opdeck raises ValueError, and PyTorch's operators RuntimeError."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args  # A pickle names no private class.


class BoxShapeError(RefusalError, AssertionError):
    """Boxes of the wrong shape, which torchvision refuses with an assertion."""


def wrap_with_their_errors(op: Op[..., Any]) -> Callable[..., Any]:
    """Wrap an op so that what catches PyTorch's refusals catches its own."""
    wrapped = wrap(op)

    def function(*tensors: Any, **options: Any) -> Any:
        try:
            return wrapped(*tensors, **options)
        except ValueError as error:
            raise RefusalError(*error.args) from None

    return function
