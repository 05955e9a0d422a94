"""The settings of the `with registry...` blocks, which belong to one thread or task."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple


class Modes(NamedTuple):
    """How calls are dispatched and checked."""

    preferred: tuple[str, ...] = ()
    verifying: bool = False
    unchecked: bool = False


current: ContextVar[Modes] = ContextVar("opdeck.modes", default=Modes())  # noqa: B039 (immutable)


@contextmanager
def changed(**changes: Any) -> Iterator[None]:
    """Change some modes for the length of a block."""
    token = current.set(current.get()._replace(**changes))
    try:
        yield
    finally:
        current.reset(token)


@contextmanager
def preferring(backend: str) -> Iterator[None]:
    """Put a back end before those preferred so far, for the length of a block."""
    with changed(preferred=(backend, *current.get().preferred)):
        yield
