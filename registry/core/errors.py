"""The exceptions that opdeck adds to Python's own, and the version of the plugin API."""

from typing import NoReturn

API_VERSION = 4
"""Rises whenever a dtype is added, or a released op takes more. Version 2 brought bfloat16."""

INPUT_ERRORS = (IndexError, MemoryError, TypeError, ValueError)
"""What bad arguments raise. `raise_named` puts the op's name in front of these."""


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


class PublishedVersion(int):
    """`opdeck.API_VERSION`: an int that can be told from one that a plugin's author wrote."""

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


def declared_api(claimant: str, api: int) -> int:
    """Return the plugin API that a declaration was written for, refusing one that is too new."""
    # `api=opdeck.API_VERSION` rises with opdeck while the plugin's code stays as it was, so the
    # only version that such a plugin is sure to handle is the first.
    if isinstance(api, PublishedVersion):
        return 1
    if type(api) is not int or api < 1:
        raise ValueError(f"{claimant}: api is {api!r}, but must be a positive integer")
    if api > API_VERSION:
        raise PluginError(
            f"{claimant} was written for plugin API {api}, but this opdeck offers up to "
            f"{API_VERSION}: upgrade opdeck"
        )
    return api
