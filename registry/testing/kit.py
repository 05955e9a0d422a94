"""`check`: every trial that a kernel is put through, for every sample of its op."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core import modes
from ..core.arrays import Array, Spec, array_module, require_gpu, to_host
from ..core.backend import Kernel, Offer, backends
from ..core.definition import Arguments, Definition
from ..core.dispatch import line_up, obstacle
from ..core.dtypes import installed_dtypes
from ..core.errors import Decline, DispatchError, MismatchError
from ..core.op import Op, ops
from ..core.reference import first_difference
from ..core.tree import leaves
from ..cpu import threads
from .cases import FORMS, HOST_FORMS, arrays_of, fresh, in_dtype, map_arrays, outputs_of, samples_of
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

    The trials are those of the plugin API that the op or the back end was written for, whichever
    is older. It changes the thread count while it runs, so run one check at a time.

    Args:
        op: An op, or its name.
        backend: The back end to check. By default the op's pin, or else the one that would run it.
        seed: Seeds the samples.

    Raises:
        MismatchError: At the first fault, with the sample that shows it.
        DispatchError: If the back end has no kernel for the op, or declines every sample.
    """
    return check_by_api(op, backend, seed)[0]


def check_by_api(op: Op[..., Any] | str, backend: str | None, seed: int) -> tuple[Report, int]:
    """Do the work of `check`, and also return the oldest API whose trials it used."""
    op = op if isinstance(op, Op) else ops.find(op)
    definition, name = op._definition, backend or op.backend
    rng = np.random.default_rng(seed)
    forward = _pinned(definition, name, op.device or "cpu")
    api, device = _api_of(forward), str(forward.device)
    samples = samples_of(definition, rng, api)
    if device == "cuda":
        require_gpu()
    passed, declined = _check_kernel(forward, samples)

    backward, gradient = None, definition.gradient
    if gradient:
        if not gradient.surrogate:
            check_derivatives(definition, samples, rng)
        if name is None or not obstacle(backends.find(name), gradient.backward, device):
            backward = _pinned(gradient.backward, name, device)
            counts = _check_kernel(backward, samples_of(gradient.backward, rng, _api_of(backward)))
            passed, declined = passed + counts[0], declined + counts[1]
            api = min(api, _api_of(backward))
    checked = backward.backend if backward else None
    return Report(op.name, str(forward.backend), passed, declined, checked), api


def _pinned(definition: Definition, name: str | None, device: str) -> Op[..., Any]:
    choices = [backends.find(name)] if name else line_up(definition, device, ())
    if not choices:
        raise DispatchError(f"{definition.name} has no {device} kernel to check")
    return Op(definition, choices[0].device, choices[0])


def _offer_of(op: Op[..., Any]) -> Offer | None:
    """Return the kernel that a pinned op is judged by. The reference has none of its own."""
    assert op._backend
    return next(iter(op._backend._offers(op._definition)), None)


def _api_of(op: Op[..., Any]) -> int:
    """Return the version of the API whose trials a pinned op gets."""
    offer = _offer_of(op)
    return min(op._definition.api, offer.api) if offer else op._definition.api


def _check_kernel(op: Op[..., Any], samples: list[Arguments]) -> tuple[int, int]:
    """Return how many cases passed, and how many were declined."""
    passed, refusals = 0, []
    for number, sample in enumerate(samples):
        for dtype in installed_dtypes(_api_of(op)):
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
    if (offer := _offer_of(op)) and offer.in_place:
        _check_in_place(op, arguments, expected)
    if with_forms:
        _check_forms(op, arguments, expected)


def _check_in_place(op: Op[..., Any], arguments: Arguments, expected: list[Array]) -> None:
    """Require the same bits with `out` being each input that is like the result."""
    # `out` is for a result that is one array.
    if not isinstance(outputs_of(op._definition, arguments), Spec):
        return
    for name in op._definition.arrays:
        array = arguments.get(name)
        if isinstance(array, np.ndarray) and _is_like(array, expected[0]):
            (result,) = _outcome(op, arguments | {name: array.copy()}, out=name)
            if not same_bits(result, expected[0]):
                raise MismatchError(f"the bits change with out={name}")


def _is_like(first: Array, second: Array) -> bool:
    return bool(first.shape == second.shape and first.dtype == second.dtype)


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
    out: str | None = None,
) -> list[Array]:
    """Run one case on the op's device, and list all that it returned or updated.

    `out` names an argument to write the result over.
    """
    definition, module = op._definition, array_module(str(op.device))
    placed = map_arrays(
        definition, fresh(definition, arguments), lambda n, a: form(n, module.asarray(a))
    )
    mutated = [placed.get(name) for name in definition.mutates]
    target = placed[out] if out else None

    def watch(_: str, kernel: Kernel) -> Kernel:
        watched = guard(definition, kernel) if guarded else kernel

        def run(*inputs: Any, **keywords: Any) -> Any:
            try:
                return watched(*inputs, **keywords)
            except Decline as reason:
                raise _DeclinedError(reason) from None

        return run

    with op._planned((), placed, watch) as (plan, arrays):
        return [to_host(array) for array in leaves([plan.run(arrays, target), mutated])]


def _describe(definition: Definition, arguments: Arguments) -> str:
    shown = map_arrays(definition, arguments, lambda _, a: f"{a.dtype}{list(a.shape)}")
    return ", ".join(f"{name}={value}" for name, value in shown.items())
