"""`check`: every trial that a kernel is put through, for every sample of its op."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from ..core import modes
from ..core.arrays import Array, Spec, array_module, require_gpu
from ..core.audit import flaws_of
from ..core.autodiff import floating_outputs
from ..core.backend import Backend, Offer, backends
from ..core.definition import Arguments, Definition, Generator, Samples
from ..core.dispatch import REFERENCE, line_up, obstacle
from ..core.dtypes import installed_dtypes, is_float
from ..core.errors import DispatchError, MismatchError
from ..core.op import Op, ops
from ..core.verification import difference_by_the_largest, in_precision_of
from ..cpu import threads
from .cases import (
    CHANNELS_LAST,
    FORMS,
    HOST_FORMS,
    ExtraSamples,
    Forms,
    arrays_of,
    as_samples,
    backward_arguments,
    backward_samples,
    in_dtype,
    map_arrays,
    outputs_of,
    samples_of,
    with_mixed_magnitudes,
)
from .derivatives import check_derivatives
from .guards import same_bits
from .independence import check_independence
from .runs import DeclinedError, outcome, repeated_outcome

_THREAD_COUNTS = (1, 2, 7)
_FEW_SAMPLES = 4
EMULATOR = "cuda-emulated"
_EMULATED_ELEMENTS = 2**17  # In a workload's arrays. The emulator takes seconds over more.

Part: TypeAlias = int | Literal["gradient", "workload"]
"""One sample by its number, the reference's gradient on them all, or the workload."""


class AllDeclinedError(DispatchError):
    """A kernel has declined every case, so nothing was checked."""


@dataclass(frozen=True)
class Report:
    """What a successful `check` covered.

    Attributes:
        op: The op's name.
        backend: The back end whose kernel was checked.
        passed: The number of cases, forward or backward: a sample in one dtype, or the workload.
        declined: The number of cases that a kernel declined.
        backward: The back end whose backward kernel was checked, or None if none was.
    """

    op: str
    backend: str
    passed: int
    declined: int
    backward: str | None


def check(
    op: Op[..., Any] | str,
    backend: Backend | str | None = None,
    *,
    seed: int = 0,
    samples: ExtraSamples = (),
) -> Report:
    """Hold an op's kernel, and its backward kernel if there is one, to the reference.

    The trials are those of the plugin API that the op or the back end was written for, whichever
    is older. It changes the thread count while it runs, so run one check at a time.

    Args:
        op: An op, or its name.
        backend: A back end or its name. By default the op's pin, or else the one that would run it.
        seed: Seeds the samples.
        samples: More samples than the op's own: dicts of arguments, or a function that yields them
            when given a NumPy `Generator`.

    Raises:
        MismatchError: At the first fault, with the sample that shows it.
        DispatchError: If the back end has no kernel for the op, or declines every sample.
    """
    return check_by_api(op, backend, seed, as_samples(samples))[0]


def check_by_api(
    op: Op[..., Any] | str,
    backend: Backend | str | None,
    seed: int,
    extra: Samples | None = None,
    part: Part | None = None,
) -> tuple[Report, int]:
    """Do the work of `check`, or a part, and also return the oldest API whose trials it used."""
    op = op if isinstance(op, Op) else ops.find(op)
    named = backend if isinstance(backend, Backend) else backends.find(backend) if backend else None
    definition, chosen = op._definition, named or op._backend
    rng = np.random.default_rng(seed)
    forward = pinned(definition, chosen, op.device or "cpu")
    api, device = api_of(forward), str(forward.device)
    samples = samples_of(definition, rng, api, extra)
    if device == "cuda":
        require_gpu()
    numbered = {n: sample for n, sample in enumerate(samples) if part in (None, n)}
    counts = [_check_kernel(forward, numbered)]

    backward, gradient = None, definition.gradient
    if gradient:
        if not gradient.surrogate and part in (None, "gradient"):
            check_derivatives(definition, samples, rng)
        if chosen is None or not obstacle(chosen, gradient.backward, device):
            backward = pinned(gradient.backward, chosen, device)
            api = min(api, api_of(backward))
            if part is None:
                own = dict(enumerate(samples_of(gradient.backward, rng, api_of(backward), extra)))
            else:
                following = backward_samples(gradient.backward, list(numbered.values()), rng)
                own = dict(enumerate(following, min(numbered, default=0)))
            counts.append(_check_kernel(backward, own))
    if api_of(forward) > 1:
        newer = backward if backward and api_of(backward) > 1 else None
        _check_variations(forward, newer, numbered, rng)
        if part in (None, "workload"):
            counts.append(_check_workload(forward, newer, rng))
    passed, declined = map(sum, zip(*counts, strict=True))
    checked = backward.backend if backward else None
    return Report(op.name, str(forward.backend), passed, declined, checked), api


def pinned(definition: Definition, backend: Backend | None, device: str) -> Op[..., Any]:
    """Pin an op to a back end, or to the one that would run it."""
    choices = [backend] if backend else line_up(definition, device, ())
    if not choices:
        raise DispatchError(f"{definition.name} has no {device} kernel to check")
    if backend and (reason := obstacle(backend, definition, backend.device)):
        hints = "".join(f". {flaw}" for flaw in flaws_of(backend) if not flaw.has_op)
        raise DispatchError(f"{definition.name} is pinned to {backend.name}, but {reason}{hints}")
    return Op(definition, choices[0].device, choices[0])


def _offer_of(op: Op[..., Any]) -> Offer | None:
    """Return the kernel that a pinned op is judged by. The reference has none of its own."""
    assert op._backend
    return next(iter(op._backend._offers(op._definition)), None)


def api_of(op: Op[..., Any]) -> int:
    """Return the version of the API whose trials a pinned op gets."""
    offer = _offer_of(op)
    return min(op._definition.api, offer.api) if offer else op._definition.api


def _check_kernel(op: Op[..., Any], samples: dict[int, Arguments]) -> tuple[int, int]:
    """Return how many cases passed, and how many were declined."""
    passed, refusals = 0, []
    for number, sample in samples.items():
        forms = _forms_for(op, number)
        for dtype in installed_dtypes(api_of(op)):
            arguments = in_dtype(op._definition, sample, dtype)
            try:
                with _blaming(op, f"sample {number}", arguments):
                    _check_case(op, arguments, forms if dtype == np.float32 else {})
                passed += 1
            except DeclinedError as refusal:
                refusals.append(refusal)
    if refusals and not passed:
        raise AllDeclinedError(f"{op.name}: {op.backend} declined every sample: {refusals[0]}")
    return passed, len(refusals)


def _forms_for(op: Op[..., Any], number: int) -> Forms:
    """Return the ways of lying in memory in which a sample is tried."""
    # The core copies the others before a kernel sees them, so the slow emulator is spared repeats.
    if op.backend == EMULATOR and api_of(op) > 1 and number >= _FEW_SAMPLES:
        return {CHANNELS_LAST: FORMS[CHANNELS_LAST]}
    return FORMS | HOST_FORMS if op.device == "cpu" else FORMS


@contextmanager
def _blaming(op: Op[..., Any], case: str, arguments: Arguments) -> Iterator[None]:
    """Make any error say which case showed it."""
    try:
        yield
    except MismatchError as error:
        fault = str(error).removeprefix(f"{op.name} on {op.backend}: ")
        raise MismatchError(
            f"{op.name} on {op.backend}: {fault}\n"
            f"  in {case}: {_describe(op._definition, arguments)}"
        ) from None
    except Exception as error:
        error.add_note(f"  in {case}: {_describe(op._definition, arguments)}")
        raise


def _both_passes(
    forward: Op[..., Any], backward: Op[..., Any] | None, arguments: Arguments, rng: Generator
) -> Iterator[tuple[Op[..., Any], Arguments]]:
    """Yield the op with `arguments` in float32, and then its backward op with those that follow."""
    definition = forward._definition
    arguments = in_dtype(definition, arguments, np.float32)
    yield forward, arguments
    if backward and floating_outputs(outputs_of(definition, arguments)):
        following = backward_arguments(Op(definition, "cpu", REFERENCE), arguments, rng)
        yield backward, in_dtype(backward._definition, following, np.float32)


def _check_variations(
    forward: Op[..., Any],
    backward: Op[..., Any] | None,
    samples: dict[int, Arguments],
    rng: Generator,
) -> None:
    """Put each sample through the trials that came with API 2."""
    definition, gradient = forward._definition, forward._definition.gradient
    for number, sample in samples.items():
        mixed = with_mixed_magnitudes(definition, sample, definition.arrays, rng)
        for op, arguments in _both_passes(forward, backward, mixed, rng):
            if gradient and op is backward:
                arguments = with_mixed_magnitudes(op._definition, arguments, gradient.incoming, rng)
            case = f"sample {number}, with mixed magnitudes"
            with suppress(DeclinedError), _blaming(op, case, arguments):
                _verified_outcome(op, arguments)

    # Only the CPU's kernels promise a sample's very bits. Elsewhere a few samples test the claim.
    exact = _runs_on_the_cpu(forward) and _offer_of(forward) is not None
    for number, sample in samples.items():
        if not exact and number >= _FEW_SAMPLES:
            break
        for dtype in (np.float32, np.float64) if exact else (np.float64,):
            arguments = in_dtype(definition, sample, dtype)
            with suppress(DeclinedError), _blaming(forward, f"sample {number}", arguments):
                check_independence(forward, backward, arguments, rng, exact)


def _check_workload(
    forward: Op[..., Any], backward: Op[..., Any] | None, rng: Generator
) -> tuple[int, int]:
    """Return how many passes of the workload were right, and how many were declined."""
    definition, passed, declined = forward._definition, 0, 0
    if definition.workload is None:
        return 0, 0
    workload = definition.workload(rng)
    elements = sum(array.size for array in arrays_of(definition, workload))
    if forward.backend == EMULATOR and elements > _EMULATED_ELEMENTS:
        return 0, 0
    for op, arguments in _both_passes(forward, backward, workload, rng):
        try:
            with _blaming(op, "the workload", arguments):
                _check_case(op, arguments, {})
            passed += 1
        except DeclinedError:
            declined += 1
    return passed, declined


def _runs_on_the_cpu(op: Op[..., Any]) -> bool:
    return op.device == "cpu" and op.backend != EMULATOR


def _verified_outcome(op: Op[..., Any], arguments: Arguments, **how: Any) -> list[Array]:
    with modes.changed(verifying=True):
        return outcome(op, arguments, **how)


def _check_case(op: Op[..., Any], arguments: Arguments, forms: Forms) -> None:
    expected = _verified_outcome(op, arguments, guarded=True)
    # The emulator varies the order of its threads itself.
    for count in _THREAD_COUNTS if _runs_on_the_cpu(op) else ():
        with threads.forcing(count):
            if not all(map(same_bits, outcome(op, arguments), expected)):
                raise MismatchError(f"the bits change when it runs again on {count} threads")
    if op.device == "cuda":
        with array_module("cuda").cuda.Stream(non_blocking=True):
            if not all(map(same_bits, outcome(op, arguments), expected)):
                raise MismatchError("the bits change when it runs again, on another stream")
        if not all(map(same_bits, repeated_outcome(op, arguments), expected)):
            raise MismatchError("the bits change when the call is repeated")
    if (offer := _offer_of(op)) and offer.in_place:
        _check_in_place(op, arguments, expected)
    if forms:
        _check_forms(op, arguments, forms, expected)


def _check_in_place(op: Op[..., Any], arguments: Arguments, expected: list[Array]) -> None:
    """Require the same bits with `out` being each input that is like the result."""
    # `out` is for a result that is one array.
    if not isinstance(outputs_of(op._definition, arguments), Spec):
        return
    for name in op._definition.arrays:
        array = arguments.get(name)
        if isinstance(array, np.ndarray) and _is_like(array, expected[0]):
            (result,) = outcome(op, arguments | {name: array.copy()}, out=name)
            if not same_bits(result, expected[0]):
                raise MismatchError(f"the bits change with out={name}")


def _is_like(first: Array, second: Array) -> bool:
    return bool(first.shape == second.shape and first.dtype == second.dtype)


def _check_forms(
    op: Op[..., Any], arguments: Arguments, forms: Forms, expected: list[Array]
) -> None:
    """Require the same answer however the inputs lie in memory."""
    definition, module = op._definition, array_module(str(op.device))
    roles = definition.roles

    def require(label: str, form: Callable[[str, Array], Array], wanted: list[Array]) -> None:
        try:
            results = outcome(op, arguments, form)
        except DeclinedError:  # A channels-last view can reach a kernel that does not take it.
            return
        for got, other in zip(results, wanted, strict=True):
            # Each side has its own rounding errors.
            ours, theirs = (_as_computed(definition, arguments, side) for side in (got, other))
            if fault := difference_by_the_largest(ours, theirs, 2 * definition.tolerance, scale):
                raise MismatchError(f"with inputs that are {label}, the result {fault}")
        if api_of(op) > 1 and not all(map(same_bits, results, wanted)):
            _verified_outcome(op, arguments, form=form)

    def broadcast(name: str, array: Array) -> Array:
        plain = roles[name] == "data" and name not in definition.mutates and array.ndim
        return module.broadcast_to(array[:1], array.shape) if plain else array

    first = next(iter(arrays_of(definition, arguments)), np.zeros(0))
    scale = float(np.abs(first[np.isfinite(first)]).max(initial=0))
    for label, form in forms.items():
        spared = definition.mutates if label in ("read-only", "exported through DLPack") else ()
        require(label, functools.partial(_unless_named, spared, form), expected)
    require("broadcast", broadcast, outcome(op, arguments, lambda n, a: broadcast(n, a).copy()))


def _as_computed(definition: Definition, arguments: Arguments, result: Array) -> Array:
    """Round a gradient that keeps a wider dtype than the data, as a grid's can, to its sums'."""
    named = {name: arguments.get(name) for name, role in definition.roles.items() if role == "data"}
    data = arrays_of(definition, named)
    is_ours = definition.built_in and definition.forward
    if not (is_ours and data and is_float(data[0].dtype) and is_float(result.dtype)):
        return result
    return in_precision_of(data[0], result)


def _unless_named(
    spared: tuple[str, ...], form: Callable[[Array], Array], name: str, array: Array
) -> Array:
    return array if name in spared else form(array)


def _describe(definition: Definition, arguments: Arguments) -> str:
    shown = map_arrays(definition, arguments, lambda _, a: f"{a.dtype}{list(a.shape)}")
    return ", ".join(f"{name}={value}" for name, value in shown.items())
