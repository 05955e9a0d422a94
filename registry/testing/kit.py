"""`check`: every trial that a kernel is put through, for every sample of its op."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core import modes
from ..core.arrays import Array, array_module, require_gpu, to_host
from ..core.catalogue import backends, ops
from ..core.definition import Arguments, Definition
from ..core.dispatch import line_up, obstacle
from ..core.dtypes import installed_dtypes
from ..core.errors import Decline, DispatchError, MismatchError
from ..core.op import Op
from ..core.reference import first_difference
from ..core.tree import leaves
from ..cpu import threads
from .cases import FORMS, HOST_FORMS, arrays_of, fresh, in_dtype, map_arrays, samples_of
from .derivatives import check_derivatives
from .guards import guard, same_bits

_THREAD_COUNTS = (1, 2, 7)


@dataclass(frozen=True)
class Report:
    """What a successful `check` covered.

    Attributes:
        op: The op's name.
        backend: The back end whose kernel was checked.
        passed: The number of cases, each a sample in one dtype, forward or backward.
        declined: The number of cases that a kernel declined.
        backward: The back end whose backward kernel was checked, or None if none was.
    """

    op: str
    backend: str
    passed: int
    declined: int
    backward: str | None


def check(op: Op[..., Any] | str, backend: str | None = None, *, seed: int = 0) -> Report:
    """Hold an op's kernel, and its backward kernel if there is one, to the reference.

    It changes the thread count while it runs, so run one check at a time.

    Args:
        op: An op, or its name.
        backend: The back end to check. By default the op's pin, or else the one that would run it.
        seed: Seeds the samples.

    Raises:
        MismatchError: At the first fault, with the sample that shows it.
        DispatchError: If the back end has no kernel for the op, or declines every sample.
    """
    op = op if isinstance(op, Op) else ops.find(op)
    definition, name = op._definition, backend or op.backend
    rng = np.random.default_rng(seed)
    samples = samples_of(definition, rng)
    forward = _pinned(definition, name, op.device or "cpu")
    if forward.device == "cuda":
        require_gpu()
    passed, declined = _check_kernel(forward, samples)

    backward, gradient = None, definition.gradient
    if gradient:
        if not gradient.surrogate:
            check_derivatives(definition, samples, rng)
        if name is None or not obstacle(
            backends.find(name), gradient.backward, str(forward.device)
        ):
            backward = _pinned(gradient.backward, name, str(forward.device))
            counts = _check_kernel(backward, samples_of(gradient.backward, rng))
            passed, declined = passed + counts[0], declined + counts[1]
    return Report(
        op.name, str(forward.backend), passed, declined, backward.backend if backward else None
    )


def _pinned(definition: Definition, name: str | None, device: str) -> Op[..., Any]:
    choices = [backends.find(name)] if name else line_up(definition, device, ())
    if not choices:
        raise DispatchError(f"{definition.name} has no {device} kernel to check")
    return Op(definition, choices[0].device, choices[0])


def _check_kernel(op: Op[..., Any], samples: list[Arguments]) -> tuple[int, int]:
    """Return how many cases passed, and how many were declined."""
    passed, refusals = 0, []
    for number, sample in enumerate(samples):
        for dtype in installed_dtypes(min(op._definition.api, backends.find(str(op.backend))._api)):
            arguments = in_dtype(op._definition, sample, dtype)
            try:
                _check_case(op, arguments, with_forms=dtype == np.float32)
                passed += 1
            except _DeclinedError as refusal:
                refusals.append(refusal)
            except MismatchError as error:
                fault = str(error).removeprefix(f"{op.name} on {op.backend}: ")
                raise MismatchError(
                    f"{op.name} on {op.backend}: {fault}\n"
                    f"  in sample {number}: {_describe(op._definition, arguments)}"
                ) from None
            except Exception as error:
                error.add_note(f"  in sample {number}: {_describe(op._definition, arguments)}")
                raise
    if not passed:
        raise DispatchError(f"{op.name}: {op.backend} declined every sample: {refusals[0]}")
    return passed, len(refusals)


def _check_case(op: Op[..., Any], arguments: Arguments, with_forms: bool) -> None:
    with modes.changed(verifying=True):
        expected = _outcome(op, arguments, guarded=True)
    # The emulator varies the order of its threads itself.
    for count in _THREAD_COUNTS if op.device == "cpu" and op.backend != "cuda-emulated" else ():
        with threads.forcing(count):
            if not all(map(same_bits, _outcome(op, arguments), expected)):
                raise MismatchError(f"the bits change when it runs again on {count} threads")
    if op.device == "cuda":
        with array_module("cuda").cuda.Stream(non_blocking=True):
            if not all(map(same_bits, _outcome(op, arguments), expected)):
                raise MismatchError("the bits change when it runs again, on another stream")
    if with_forms:
        _check_forms(op, arguments, expected)


def _check_forms(op: Op[..., Any], arguments: Arguments, expected: list[Array]) -> None:
    """Require the same answer however the inputs lie in memory."""
    definition, module = op._definition, array_module(str(op.device))
    roles = definition.roles

    def require(label: str, form: Callable[[str, Array], Array], wanted: list[Array]) -> None:
        try:
            outcome = _outcome(op, arguments, form)
        except _DeclinedError:  # A channels-last view can reach a kernel that does not take it.
            return
        for got, other in zip(outcome, wanted, strict=True):
            # Each side has its own rounding errors.
            if fault := first_difference(got, other, 2 * definition.tolerance, scale):
                raise MismatchError(f"with inputs that are {label}, the result {fault}")

    def broadcast(name: str, array: Array) -> Array:
        plain = roles[name] == "data" and name not in definition.mutates and array.ndim
        return module.broadcast_to(array[:1], array.shape) if plain else array

    first = next(iter(arrays_of(definition, arguments)), np.zeros(0))
    scale = float(np.abs(first[np.isfinite(first)]).max(initial=0))
    for label, form in (FORMS | HOST_FORMS if op.device == "cpu" else FORMS).items():
        spared = definition.mutates if label in ("read-only", "exported through DLPack") else ()
        require(label, functools.partial(_unless_named, spared, form), expected)
    require("broadcast", broadcast, _outcome(op, arguments, lambda n, a: broadcast(n, a).copy()))


def _unless_named(
    spared: tuple[str, ...], form: Callable[[Array], Array], name: str, array: Array
) -> Array:
    return array if name in spared else form(array)


class _DeclinedError(Exception):
    """Carries a kernel's Decline past the dispatcher, which would make an error of it."""


def _outcome(
    op: Op[..., Any],
    arguments: Arguments,
    form: Callable[[str, Array], Array] = lambda _, array: array,
    guarded: bool = False,
) -> list[Array]:
    """Run one case on the op's device, and list all that it returned or updated."""
    definition, module = op._definition, array_module(str(op.device))
    placed = map_arrays(
        definition, fresh(definition, arguments), lambda n, a: form(n, module.asarray(a))
    )
    mutated = [placed.get(name) for name in definition.mutates]
    with op._planned((), placed) as (plan, arrays):
        ((name, kernel),) = plan.kernels
        watched = guard(definition, kernel) if guarded else kernel

        def run(*inputs: Any, **keywords: Any) -> Any:
            try:
                return watched(*inputs, **keywords)
            except Decline as reason:
                raise _DeclinedError(reason) from None

        plan.kernels = [(name, run)]
        return [to_host(array) for array in leaves([plan.run(arrays), mutated])]


def _describe(definition: Definition, arguments: Arguments) -> str:
    shown = map_arrays(definition, arguments, lambda _, a: f"{a.dtype}{list(a.shape)}")
    return ", ".join(f"{name}={value}" for name, value in shown.items())
