"""What a built-in kernel keeps from a call of `vjp`, to spare its backward kernel some work.

A memo is only a cache: the backward kernel gives the same bits without it. Another kernel may have
called either of the two on other arrays, so it must check that the memo is of its own arguments.
"""

from contextvars import ContextVar
from typing import Any

memo: ContextVar[dict[str, Any] | None] = ContextVar("opdeck.memo", default=None)
"""During `vjp` and its pullback, a dict that lasts as long as the pullback does."""
