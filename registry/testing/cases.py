"""An op's sample arguments, and the variations that the kit makes of them."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from ..core.abstract_eval import abstract_eval
from ..core.arrays import Array, channels_to_first, channels_to_last
from ..core.autodiff import floating_outputs, run_forward
from ..core.definition import Arguments, Definition, Generator, Samples
from ..core.dispatch import REFERENCE
from ..core.dtypes import arithmetic_dtype, is_float
from ..core.errors import API_VERSION, INPUT_ERRORS
from ..core.op import Op
from ..core.tree import leaves, map_leaves

ExtraSamples: TypeAlias = Samples | Iterable[Arguments]

_SMALL = 1e-4  # Two axes make values that are too small to change a float32 sum.


def map_arrays(
    definition: Definition, arguments: Arguments, function: Callable[[str, Array], Array]
) -> Arguments:
    """Replace each NumPy array among `arguments` by `function(name, array)`."""

    def visit(name: str, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return function(name, value)
        return [visit(name, item) for item in value] if name in definition.lists else value

    arrays = {n: v for n, v in arguments.items() if n in definition.arrays and v is not None}
    return arguments | {name: visit(name, value) for name, value in arrays.items()}


def fresh(definition: Definition, arguments: Arguments) -> Arguments:
    """Return `arguments` with copies of those that a call would change."""
    return map_arrays(
        definition, arguments, lambda name, a: a.copy() if name in definition.mutates else a
    )


def in_dtype(definition: Definition, arguments: Arguments, dtype: npt.DTypeLike) -> Arguments:
    """Return `arguments` with the floating-point data in `dtype`."""

    def convert(name: str, array: Array) -> Array:
        if definition.roles[name] == "state":
            return array.astype(arithmetic_dtype(np.dtype(dtype)))
        follows = is_float(array.dtype) and definition.roles[name] in ("data", "shape", "any")
        return array.astype(dtype) if follows else array

    with np.errstate(over="ignore"):
        return map_arrays(definition, arguments, convert)


def with_mixed_magnitudes(
    definition: Definition, arguments: Arguments, names: Collection[str], rng: Generator
) -> Arguments:
    """Shrink a quarter of the slices along each axis of the data in `names`, if the op takes that.

    Whole rows and channels then have small results, where an error could hide behind the others.
    """

    def mix(name: str, array: Array) -> Array:
        if name not in names or definition.roles[name] != "data" or not is_float(array.dtype):
            return array
        factors = (np.where(rng.random(size) < 0.25, _SMALL, 1) for size in array.shape)
        return np.asarray(array * math.prod(np.ix_(*factors)), array.dtype)

    mixed = map_arrays(definition, arguments, mix)
    return mixed if is_taken(definition, mixed) else arguments


def is_taken(definition: Definition, arguments: Arguments) -> bool:
    """Tell whether the values of a call pass the op's checks."""
    if definition.check_values is None:
        return True
    options = dict(arguments)
    arrays = definition.bind_arrays((), options)
    named = dict(zip(definition.arrays, arrays, strict=True))
    try:
        definition.check_values(named | abstract_eval(definition, arrays, options).options)
    except INPUT_ERRORS:
        return False
    return True


def backward_arguments(forward: Op[..., Any], arguments: Arguments, rng: Generator) -> Arguments:
    """Return arguments for the backward op of `forward`, with random gradients."""
    definition = forward._definition
    assert definition.gradient
    complete = dict.fromkeys(definition.arrays) | definition.options | arguments
    result, saved = outputs_of(definition, complete), complete
    if definition.gradient.forward or any(None in spec.shape for spec in leaves(result)):
        result, saved = run_forward(definition, forward, fresh(definition, complete))
    incoming = map_leaves(lambda y: rng.standard_normal(y.shape), floating_outputs(result))
    return dict(zip(definition.gradient.incoming, incoming, strict=True)) | saved | complete


def outputs_of(definition: Definition, arguments: Arguments) -> Any:
    """Return the Specs of a call's result, nested as it is."""
    options = dict(arguments)
    arrays = definition.bind_arrays((), options)
    return abstract_eval(definition, arrays, options).outputs


def as_samples(given: ExtraSamples) -> Samples:
    """Read a function like an op's `samples`, or the samples themselves, as such a function."""
    if callable(given):
        return given
    samples = list(given)
    if not all(isinstance(sample, dict) for sample in samples):
        raise TypeError(
            "samples must be a list of dicts of arguments, or a function that gives one"
        )
    return lambda rng: samples


def samples_of(
    definition: Definition, rng: Generator, api: int = API_VERSION, extra: Samples | None = None
) -> list[Arguments]:
    """Return the samples that an op had in a version of the API, any extra ones, and an empty one.

    A backward op's come from its forward op's.
    """
    if definition.forward:
        return backward_samples(definition, samples_of(definition.forward, rng, api, extra), rng)
    sources = [definition.samples, *(a.samples for a in definition.additions if a.api <= api)]
    samples = [sample for source in (*sources, extra) if source for sample in source(rng)]
    if not samples:
        raise ValueError(f"{definition.name} has no samples: declare some with samples=")
    return samples + list(_emptied(definition, samples[0]))


def backward_samples(
    definition: Definition, samples: list[Arguments], rng: Generator
) -> list[Arguments]:
    """Return the samples of a backward op that follow from some of its forward op's."""
    assert definition.forward
    forward: Op[..., Any] = Op(definition.forward, "cpu", REFERENCE)
    # An op that keeps any dtype can have samples that give only integers.
    differentiable = (s for s in samples if floating_outputs(outputs_of(forward._definition, s)))
    complete = [backward_arguments(forward, sample, rng) for sample in differentiable]
    return complete + [one for s in complete[:1] for one in _asking_for_one_gradient(definition, s)]


def _asking_for_one_gradient(definition: Definition, sample: Arguments) -> Iterator[Arguments]:
    if "wrt" in definition.options and definition.forward and definition.forward.gradient:
        yield from (sample | {"wrt": (name,)} for name in definition.forward.gradient.wrt)


def _emptied(definition: Definition, sample: Arguments) -> Iterator[Arguments]:
    """Yield `sample` with a batch of none, if the op's reference can take that."""
    first = next(iter(arrays_of(definition, sample)), np.zeros(()))
    empty = map_arrays(
        definition, sample, lambda _, a: a[:0] if a.ndim and a.shape[:1] == first.shape[:1] else a
    )
    try:
        Op(definition, "cpu", REFERENCE)(**fresh(definition, empty))
    except (ArithmeticError, IndexError, RuntimeWarning, ValueError):
        return
    yield empty


def arrays_of(definition: Definition, arguments: Arguments) -> list[Array]:
    """List the NumPy arrays among `arguments`, in the signature's order."""
    values: Iterable[Any] = leaves([arguments.get(name) for name in definition.arrays])
    return [value for value in values if isinstance(value, np.ndarray)]


# Each form takes a NumPy or CuPy array, and returns equal values that lie otherwise in memory.


def _strided(array: Array) -> Array:
    return array.repeat(2, axis=-1)[..., ::2] if array.ndim else array


def _reversed(array: Array) -> Array:
    backwards = (*[slice(None, None, -1)] * array.ndim, ...)
    return array[backwards].copy()[backwards]


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _unaligned(array: Array) -> Array:
    shifted = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    shifted[...] = array
    return shifted


class _Exporter:
    """Offers an array through DLPack alone, as another library's tensor does."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()


Forms: TypeAlias = dict[str, Callable[[Array], Array]]

CHANNELS_LAST = "channels-last in memory"
FORMS: Forms = {
    "exported through DLPack": _Exporter,
    "strided": _strided,
    "reversed": _reversed,
    CHANNELS_LAST: lambda a: channels_to_first(channels_to_last(a).copy(order="C")),
}
HOST_FORMS: Forms = {
    "read-only": _read_only,
    "unaligned": _unaligned,
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
}
