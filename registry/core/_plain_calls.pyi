"""Compiled from pyx/runtime/_plain_calls.pyx."""

from collections.abc import Sequence
from typing import Any

def describe(
    arrays: Sequence[Any], options: dict[str, Any]
) -> tuple[bytes, tuple[bytes]] | None: ...
