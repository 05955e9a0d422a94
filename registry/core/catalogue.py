"""Finding things by name, among those declared so far and those of installed plugins."""

import importlib
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from .errors import PluginError, UnknownNameError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

T = TypeVar("T")


def is_built_in(module: str) -> bool:
    """Tell whether a module is one of opdeck's."""
    return module.partition(".")[0] == __name__.partition(".")[0]


@cache
def _installed() -> Any:
    # The import and the scan take longer than the rest of opdeck, and built-ins need neither.
    from importlib.metadata import entry_points

    return entry_points()


def _package(entry: "EntryPoint") -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.module


class Catalogue(Generic[T]):
    """Everything of one kind that has a name.

    Any thread may declare at any time, so a dict is changed in one step and copied for a loop. A
    lock could be left held by a fork, or deadlock with the one under which a plugin is imported.

    Args:
        noun: What messages call an item.
        group: The group of entry points in which plugins list theirs.

    Attributes:
        state: Is replaced at every change. A thread can add to a cache just after another has
            cleared it, so the cache's keys hold the state from before each value was worked out.
    """

    def __init__(self, noun: str, group: str) -> None:
        self.state = object()
        self._noun = noun
        self._group = group
        self._built_in: dict[str, T] = {}
        self._homes: dict[str, str] = {}
        self._declared: dict[str, dict[str, T]] = {}
        self._entries: dict[str, list[EntryPoint]] | None = None
        self._failures: dict[str, BaseException] = {}
        self._listeners: list[Callable[[], None]] = []

    def declare(self, name: str, module: str, item: T) -> None:
        """Add `item`. A module may declare a name again, as a notebook's cell does when rerun."""
        if is_built_in(module):
            self._built_in[name] = item
        elif self.is_reserved(name):
            raise PluginError(f"{module} cannot take the name of the built-in {self._noun} {name}")
        else:
            self._declared.setdefault(name, {module: item})[module] = item
        self.changed()

    def reserve(self, name: str, module: str) -> None:
        """Note a built-in name whose module is imported only when it is first needed."""
        self._homes[name] = module

    def on_change(self, listener: Callable[[], None]) -> None:
        """Have `listener` called whenever an item is added or altered, as a cache needs."""
        self._listeners.append(listener)

    def changed(self) -> None:
        """Tell the listeners that an item was added or altered."""
        self.state = object()
        for listener in self._listeners:
            listener()

    def is_reserved(self, name: str) -> bool:
        """Tell whether a name is one that no plugin may take."""
        return self.is_built_in(name)

    def is_built_in(self, name: str) -> bool:
        """Tell whether a name finds an item of opdeck's own."""
        return name in self._built_in or name in self._homes

    def names(self) -> list[str]:
        """List every name, importing no plugin."""
        kinds = self._built_in, self._homes, self._declared, self._entry_points()
        return sorted({name for kind in kinds for name in kind.copy()})

    def find(self, name: str) -> T:
        """Return the item of this name, importing its plugin if need be."""
        if not isinstance(name, str):
            raise TypeError(f"the name of the {self._noun} must be a string, not {name!r}")
        return self._find_built_in(name) if self.is_built_in(name) else self._find_declared(name)

    def origin(self, name: str) -> str:
        """Name the package, or failing that the module, that an item comes from."""
        if self.is_built_in(name):
            return "opdeck"
        return ", ".join(map(_package, self._entries_for(name))) or ", ".join(self._claims(name))

    def problems(self) -> list[PluginError]:
        """Load every plugin, and return what is wrong with them."""
        found = [
            PluginError(
                f"{_package(entry)} claims the name of the built-in {self._noun} {name}, "
                "and is ignored there"
            )
            for name in filter(self.is_reserved, self.names())
            for entry in self._entry_points().get(name, [])
        ]
        for name in self.names():
            try:
                if self.is_built_in(name) or not self.is_reserved(name):
                    self.find(name)
            except PluginError as error:
                found.append(error)
        return found

    def _find_built_in(self, name: str) -> T:
        if name in self._homes:
            importlib.import_module(self._homes[name])
        return self._built_in[name]

    def _find_declared(self, name: str) -> T:
        entries = self._entries_for(name)
        if len({entry.value for entry in entries}) > 1:
            raise self._clash(name, [_package(entry) for entry in entries])
        if entries:
            self._load(entries[0])
        claims = self._claims(name)
        if len(claims) > 1:
            raise self._clash(name, list(claims))
        if not claims:
            raise self._unknown(name)
        return next(iter(claims.values()))

    def _claims(self, name: str) -> dict[str, T]:
        """Return the items that have been declared with a name, by their modules."""
        return self._declared.get(name, {}).copy()

    def _entry_points(self) -> dict[str, list["EntryPoint"]]:
        if self._entries is None:
            entries = defaultdict(list)
            for entry in _installed().select(group=self._group):
                entries[entry.name].append(entry)
            self._entries = dict(entries)
        return self._entries

    def _entries_for(self, name: str) -> list["EntryPoint"]:
        """Return the entry points that lead to a name."""
        return self._entry_points().get(name, [])

    def _load(self, entry: "EntryPoint") -> None:
        if entry.name not in self._failures:
            try:
                item = entry.load()
                if not any(item is own for own in self._claims(entry.name).values()):
                    raise TypeError(f"{entry.value} is no {self._noun} called {entry.name}")
                return
            except (Exception, SystemExit) as error:
                self._failures[entry.name] = error
        cause = self._failures[entry.name]
        raise PluginError(
            f"the {self._noun} {entry.name} from {_package(entry)} cannot be loaded: "
            f"{type(cause).__name__}: {cause}"
        ) from cause

    def _clash(self, name: str, claimants: list[str]) -> PluginError:
        return PluginError(
            f"the {self._noun} {name} is claimed by {' and '.join(sorted(claimants))}: "
            "remove all but one"
        )

    def _unknown(self, name: str) -> UnknownNameError:
        from difflib import get_close_matches

        near = get_close_matches(name, self.names())
        hint = f"did you mean {' or '.join(near)}?" if near else "`opdeck list` shows them all"
        return UnknownNameError(f"there is no {self._noun} {name!r}; {hint}")
