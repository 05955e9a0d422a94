"""The exceptions that opdeck adds to Python's own."""

from typing import NoReturn

API_VERSION = 2


class Decline(Exception):  # noqa: N818 (an answer, not an error)
    """Raised by a kernel, before it writes anything, to pass a call on to the next one."""


class DispatchError(RuntimeError):
    """No kernel can run a call. The message says why not, for each back end tried."""


class PluginError(RuntimeError):
    """A plugin cannot be loaded, is too new, or clashes with another."""


class MismatchError(AssertionError):
    """A kernel does not behave as its op's reference does."""


class UnknownNameError(KeyError, ValueError):
    """No op or back end has the name asked for."""

    def __str__(self) -> str:
        # KeyError would put the message in quotes.
        return str(self.args[0])


def raise_named(op_name: str, error: Exception) -> NoReturn:
    """Raise `error` again with the op's name in front, so that no check has to know it."""
    if isinstance(error, MemoryError):
        raise MemoryError(f"{op_name}: {error}") from None
    if len(error.args) == 1 and not str(error).startswith(f"{op_name}: "):
        error.args = (f"{op_name}: {error}",)
    raise error


def require_api(claimant: str, api: int) -> None:
    """Refuse a declaration that was written for a plugin API this release does not have."""
    if type(api) is not int or api < 1:
        raise ValueError(f"{claimant}: api is {api!r}, but must be a positive integer")
    if api > API_VERSION:
        raise PluginError(
            f"{claimant} was written for plugin API {api}, but this opdeck offers up to "
            f"{API_VERSION}: upgrade opdeck"
        )
