"""Importing a library that opdeck does not depend on."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Add the name of the extra to an import that fails in the block."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{error}: install opdeck\'s extra {extra}, as in pip install ".[{extra}]"',
            name=error.name,
        ) from error
