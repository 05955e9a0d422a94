"""Whose op a name means, when opdeck and a plugin may both have one of that name.

A reserved name always means opdeck's op. Any other means a plugin's or a program's if one
declares it, and otherwise opdeck's. A prefix settles the matter whatever is installed.
"""

from typing import TYPE_CHECKING, Any, TypeVar

from .._reserved import RESERVED_OPS
from .catalogue import Catalogue
from .errors import UnknownNameError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

T = TypeVar("T")

# Pickles hold names with these prefixes, so they cannot change.
BUILT_IN = "opdeck."
PLUGIN = "plugin."
BACKWARD = "_backward"
RESERVED = frozenset(name + suffix for name in RESERVED_OPS for suffix in ("", BACKWARD))


def qualify(name: str, built_in: bool) -> str:
    """Return the name that finds an op, and no other, whatever plugins are installed."""
    return name if name in RESERVED else (BUILT_IN if built_in else PLUGIN) + name


class OpCatalogue(Catalogue[T]):
    """The ops. A backward op goes with its op: whoever has the one name has the other."""

    def is_reserved(self, name: str) -> bool:
        """Tell whether a name is one that no plugin may take."""
        return name in RESERVED or name.startswith((BUILT_IN, PLUGIN))

    def is_built_in(self, name: str) -> bool:
        """Tell whether a name finds an op of opdeck's own."""
        return name.removeprefix(BUILT_IN) in self._built_in and not self._is_claimed(name)

    def declared(self, qualified_name: str) -> list[T]:
        """List the ops of a qualified name that have been declared so far, importing nothing."""
        if qualified_name.startswith(PLUGIN):
            return list(self._claims(qualified_name.removeprefix(PLUGIN)).values())
        return [self.find(qualified_name)] if self.is_built_in(qualified_name) else []

    def shadowed(self) -> list[str]:
        """List the built-in ops' names that a plugin or a program has taken."""
        return sorted(filter(self._is_claimed, self._built_in.copy()))

    def names(self) -> list[str]:
        """List a name for every op, importing no plugin."""
        built_in = self._built_in.copy()
        own = (BUILT_IN + name if self._is_claimed(name) else name for name in built_in)
        return sorted({*own, *self._declared.copy(), *self._entry_points()})

    def origin(self, name: str) -> str:
        """Name the package, or failing that the module, that an op comes from."""
        return super().origin(name) or super().origin(name.removeprefix(PLUGIN))

    def _is_claimed(self, name: str) -> bool:
        # The reserved names are told first, so that they need no scan for plugins.
        return not self.is_reserved(name) and any(
            key in self._declared or key in self._entry_points()
            for key in (name, name.removesuffix(BACKWARD))
        )

    def _find_built_in(self, name: str) -> T:
        return super()._find_built_in(name.removeprefix(BUILT_IN))

    def _find_declared(self, name: str) -> T:
        bare = name.removeprefix(PLUGIN)
        if bare != name and not self._is_claimed(bare):
            raise UnknownNameError(
                f"there is no op {bare!r} of a plugin or a program: install or import its declarer"
            )
        return super()._find_declared(bare)

    def _entries_for(self, name: str) -> list["EntryPoint"]:
        return super()._entries_for(name) or super()._entries_for(name.removesuffix(BACKWARD))


catalogue: OpCatalogue[Any] = OpCatalogue("op", "opdeck.ops")
"""Of `Op`s, a class that the modules below `op.py` cannot name."""
