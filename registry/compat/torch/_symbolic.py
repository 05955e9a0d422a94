"""Symbolic execution of shape functions, which are written for plain ints.

Given PyTorch's symbolic sizes, a function would tie the graph to the outcome of every comparison
that it makes, and fail on a size that depends on data. But most comparisons only choose whether to
raise an error, which the op raises anyway when it runs. So each way through the function is tried,
and the graph is guarded only against those that give another result.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...core.arrays import SymbolicSize

T = TypeVar("T")
Lift: TypeAlias = Callable[[Any], Any]
"""Makes a symbolic size fit for a shape function, and leaves any other value as it is."""

_MOST_PATHS = 256  # Pooling a volume takes under a hundred.
_UNKNOWN_SIZE = 8  # Stands in for a size that depends on data.
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def example(value: Any) -> Any:
    """Return what a symbolic value is for the inputs being traced, without guarding on it."""
    if not isinstance(value, _SYMBOLS):
        return value
    node = value.node
    if node.hint is not None:
        return node.hint
    environment = node.shape_env
    known = getattr(environment, "backed_var_to_val", None)  # Older releases have the other name.
    expression = node.expr.subs(environment.var_to_val if known is None else known)
    return node.pytype(expression.subs(dict.fromkeys(expression.free_symbols, _UNKNOWN_SIZE)))


class _Decision(NamedTuple):
    condition: Any
    outcome: bool

    @property
    def fact(self) -> Any:
        return self.condition if self.outcome else torch.sym_not(self.condition)


class _Path:
    """One way through a function: the outcomes that are `forced`, and then the example's."""

    def __init__(self, forced: Sequence[bool]) -> None:
        self.forced = forced
        self.decisions: list[_Decision] = []
        self._known: dict[Any, bool] = {}

    def lift(self, value: Any) -> Any:
        return _Size(value, self) if isinstance(value, _SYMBOLS) else value

    def decide(self, condition: Any) -> bool:
        if isinstance(condition, bool):
            return condition
        negation = torch.sym_not(condition)
        if statically_known_true(condition) or statically_known_true(negation):
            return bool(statically_known_true(condition))
        if condition.node.expr not in self._known:
            depth = len(self.decisions)
            outcome = self.forced[depth] if depth < len(self.forced) else bool(example(condition))
            self.decisions.append(_Decision(condition, outcome))
            self._known |= {condition.node.expr: outcome, negation.node.expr: not outcome}
        return self._known[condition.node.expr]

    def branches(self) -> Iterator[list[bool]]:
        """Yield the start of each path that leaves this one where it was not forced."""
        outcomes = [decision.outcome for decision in self.decisions]
        for depth in range(len(self.forced), len(outcomes)):
            yield [*outcomes[:depth], not outcomes[depth]]

    def equates(self, first: Any, second: Any) -> bool:
        """Tell whether two values are sure to be equal on this path."""
        if not isinstance(first, _SYMBOLS) and not isinstance(second, _SYMBOLS):
            return bool(first == second)
        if first is None or second is None:
            return False
        facts = (decision.fact.node.expr for decision in self.decisions)
        equalities = [fact.args for fact in facts if fact.is_Equality]
        difference = first - second
        return bool(difference.node.expr.subs(equalities) == 0)


def _arithmetic(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: "_Size", *others: Any) -> Any:
        operands = [self.symbol, *map(lower, others)]
        if not all(isinstance(operand, (int, float, *_SYMBOLS)) for operand in operands):
            return NotImplemented
        return self.path.lift(function(*(reversed(operands) if reflected else operands)))

    return method


def _both_ways(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _arithmetic(function), _arithmetic(function, reflected=True)


def _comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: "_Size", other: Any) -> Any:
        other = lower(other.item() if getattr(other, "ndim", None) == 0 else other)
        if not isinstance(other, (int, float, *_SYMBOLS)):
            return NotImplemented
        return self.path.decide(function(self.symbol, other))

    return method


class _Size(SymbolicSize):
    """A symbolic number, whose comparisons its path decides."""

    def __init__(self, symbol: Any, path: _Path) -> None:
        self.symbol, self.path = symbol, path

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __neg__ = _arithmetic(operator.pow), _arithmetic(operator.neg)
    __floor__, __ceil__ = _arithmetic(math.floor), _arithmetic(math.ceil)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __bool__(self) -> bool:
        return self.path.decide(self.symbol != 0)

    def __index__(self) -> int:
        if self.path.forced:
            raise NotImplementedError("only the example's path may fix a size")
        return int(self.symbol)  # PyTorch guards the graph on this value.

    def __float__(self) -> float:
        return float(self.symbol if isinstance(self.symbol, torch.SymFloat) else int(self))

    def __hash__(self) -> int:
        return hash(float(self))

    def __repr__(self) -> str:
        return str(self.symbol)


def lower(value: Any) -> Any:
    """Undo a `Lift`."""
    return value.symbol if isinstance(value, _Size) else value


def _fixed(value: Any) -> Any:
    return int(value) if isinstance(value, torch.SymInt) else value


def execute(function: Callable[[Lift], T], summary: Callable[[T], list[Any]]) -> T:
    """Return a shape function's result, and guard the graph so that it holds wherever the op runs.

    `summary` lists the sizes and other values that tell one result from another. A function that
    cannot work on symbols gets plain ints, and the graph is then guarded on those.
    """
    path = _Path([])
    try:
        result = function(path.lift)
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError):
        return function(_fixed)
    except ValueError:
        # The stand-in for a size that depends on data may be all that is wrong.
        guesses = [d for d in path.decisions if d.condition.node.hint is None]
        if not guesses:
            return function(_fixed)
        torch._check(torch.sym_not(guesses[-1].fact))
        if not statically_known_true(torch.sym_not(guesses[-1].fact)):
            raise
        return execute(function, summary)
    expected, budget = summary(result), iter(range(_MOST_PATHS))

    def is_harmless(forced: list[bool]) -> bool:
        """Tell whether every path that starts so is refused, or gives the same result."""
        if next(budget, None) is None:
            return False
        other = _Path(forced)
        try:
            pairs = itertools.zip_longest(summary(function(other.lift)), expected)
            if not all(itertools.starmap(other.equates, pairs)):
                return False
        except ValueError:
            pass
        except Exception:  # The path may be one that no sizes can take, and so may fail anyhow.
            return False
        return all(map(is_harmless, other.branches()))

    needed = [not is_harmless(branch) for branch in path.branches()]
    for decision in itertools.compress(path.decisions, needed):
        torch._check(decision.fact)
    return result
