"""The ops' checks of values, each as one launch of cuda/value_checks.cu and one wait.

The rules here must refuse all that an op's `check_values` does. An op with no rules has its values
copied to the host, which is also one wait.
"""

import functools
import math
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.abstract_eval import AbstractCall
from ..core.arrays import Array, Spec, array_module
from ..core.backend import Screen
from ..core.definition import ByName
from ..core.dtypes import is_float
from ..core.errors import DispatchError
from ..core.names import BACKWARD, qualify
from ..lowering.common.declarations import SOURCES, Enum, Struct
from ..ops.common.boxes import LARGEST_COORDINATE, Scales, column_scales
from ..ops.common.layout import split_shape
from .common.launching import backend, blocks_for, float_number, is_wide
from .module import CudaModule
from .replay import addresses_of, steps_of, trace_of

_module = CudaModule(SOURCES / "value_checks.cu")
_KINDS = Enum("value_checks.cu", "RuleKind")
_RULE = Struct("value_checks.cu", "Rule")
_RULES = Struct("value_checks.cu", "Rules")
_MOST_RULES, _MOST_SCALES = 4, 6  # As in value_checks.cu.
ALARM_BYTES = 1024  # One for each block.
_QUIET = bytes(ALARM_BYTES)


class Rule(NamedTuple):
    """What one array must hold. `RuleKind` in value_checks.cu gives the fields their meanings."""

    kind: str
    array: Array
    limit: float = 0
    ignored: int | None = None
    forbidden: int = -1
    lengths: Array = None
    scales: Sequence[float] = (1.0,)


def _boxes(boxes: Array, batch_indices: Array, images: int, *scales: float) -> list[Rule]:
    bounded = Rule("BOUNDED", boxes, LARGEST_COORDINATE, scales=scales)
    return [bounded, Rule("BELOW", batch_indices, images)]


def _regions(
    x: Array, boxes: Array, batch_indices: Array, spatial_scale: Scales, box_format: str
) -> list[Rule]:
    return _boxes(boxes, batch_indices, len(x), *column_scales(spatial_scale, box_format))


def _rotated(x: Array, boxes: Array, batch_indices: Array, spatial_scale: float) -> list[Rule]:
    """A scale of 0 lets the angle be any finite number."""
    return _boxes(boxes, batch_indices, len(x), *[spatial_scale] * 4, 0.0)


def _pyramid(
    levels: list[Array], boxes: Array, batch_indices: Array, spatial_scales: Sequence[float]
) -> list[Rule]:
    return _boxes(boxes, batch_indices, len(levels[0]), spatial_scales[0])


def _finite(*arrays: Array) -> list[Rule]:
    return [Rule("BOUNDED", array, sys.float_info.max) for array in arrays]


def _maxima(x: Array, indices: Array, channels_last: bool) -> list[Rule]:
    return [Rule("BELOW", indices, math.prod(split_shape(x.shape, channels_last)[2]))]


def _classes(logits: Array, labels: Array, ignore_index: int | None) -> list[Rule]:
    are_classes = labels.ndim < logits.ndim
    return [Rule("BELOW", labels if are_classes else None, logits.shape[1], ignore_index)]


def _frames(logits: Array, input_lengths: Array) -> list[Rule]:
    return [Rule("BELOW", input_lengths, len(logits) + 1)]


def _targets(
    logits: Array, labels: Array, input_lengths: Array, label_lengths: Array, blank: int
) -> list[Rule]:
    joined = labels.ndim == 1
    kind = "BELOW" if joined or label_lengths is None else "BELOW_IN_LENGTH"
    return [
        *_frames(logits, input_lengths),
        Rule("TOTAL" if joined else "BELOW", label_lengths, labels.shape[-1] + 1),
        Rule(kind, labels, logits.shape[2], forbidden=blank, lengths=label_lengths),
    ]


def _tree(labels: Array, weight: Array, paths: Array, codes: Array, begins: Array) -> list[Rule]:
    signed = "UNIT" if is_float(codes.dtype) else "UNIT_INTEGER"
    return [
        Rule("BELOW", labels, len(begins) - 1),
        Rule("BELOW", paths, len(weight)),
        Rule("BELOW", codes, 2, forbidden=0) if codes.dtype.kind in "bu" else Rule(signed, codes),
        Rule("RISING", begins, len(paths) + 1),
    ]


_BOTH_PASSES: dict[str, Callable[..., list[Rule]]] = {
    "box_iou": lambda a, b: _finite(a, b),
    "coo_matmul": lambda row, col, b, num_rows: [
        Rule("BELOW", row, num_rows, ignored=-1),
        Rule("BELOW", col, b.shape[-2], ignored=-1),
    ],
    "ctc_greedy_decode": _frames,
    "ctc_loss": _targets,
    "embedding": lambda ids, weight, ignore_index: [Rule("BELOW", ids, len(weight), ignore_index)],
    "hierarchical_softmax": _tree,
    "lstm": lambda x, lengths: [Rule("BELOW", lengths, len(x) + 1)],
    "max_unpool": lambda indices, output_size: [Rule("BELOW", indices, math.prod(output_size))],
    "multiscale_roi_align": _pyramid,
    "negative_sampling": lambda samples, weight, ignore_index: [
        Rule("BELOW_IN_KEPT_ROWS", samples, len(weight), ignore_index)
    ],
    "nms": lambda boxes: _finite(boxes),
    "roi_align_rotated": _rotated,
    "roi_average_align": _regions,
    "roi_average_pool": _regions,
    "roi_max_align": _regions,
    "roi_max_pool": _regions,
    "soft_nms": lambda boxes: _finite(boxes),
    "softmax_cross_entropy": _classes,
}
RULES = {name + pass_: ByName(f) for name, f in _BOTH_PASSES.items() for pass_ in ("", BACKWARD)}
"""Each op's rules, as a function of its arguments."""
RULES["max_pool_backward"] = ByName(_maxima)


def _describe(rule: Rule) -> Any:
    array, floating = rule.array, rule.kind in ("BOUNDED", "UNIT")
    return _RULE(
        kind=_KINDS[rule.kind],
        size=array.size,
        type=float_number(array.dtype) if floating else array.itemsize,
        count=0 if floating else min(int(rule.limit), 2**63 - 1),
        ignores=rule.ignored is not None,
        ignored=rule.ignored or 0,
        forbidden=rule.forbidden,
        width=array.shape[-1] if array.ndim else 1,
        wide_lengths=is_wide(rule.lengths),
        scale_count=len(rule.scales),
        scales=(*map(float, rule.scales), *[0.0] * (_MOST_SCALES - len(rule.scales))),
        limit=rule.limit,
    )


@functools.cache
def _no_rule() -> Any:
    return _describe(Rule("BELOW", np.empty(0, np.int32)))


def find_faults(rules: Sequence[Rule], alarms: Array) -> None:
    """Set some bytes of `alarms` if a rule is broken. Its array may be None."""
    if rules := [rule for rule in rules if rule.array is not None]:
        spare = _MOST_RULES - len(rules)
        described = [*map(_describe, rules), *[_no_rule()] * spare]
        _module.launch(
            "find_faults",
            *(*(rule.array for rule in rules), *[None] * spare, rules[-1].lengths),
            *(_RULES(each=tuple(described)), alarms),
            blocks=min(blocks_for(max(1, *(rule.array.size for rule in rules))), ALARM_BYTES),
        )


class _Alarms:
    """Pinned memory, which a kernel writes to and the host reads with no copy."""

    def __init__(self) -> None:
        self._cuda = array_module("cuda").cuda
        memory = self._cuda.alloc_pinned_memory(ALARM_BYTES)
        self.address, self._bytes = memory.ptr, memoryview(memory).cast("B")[:ALARM_BYTES]
        self._bytes[:] = _QUIET
        self.written = self._cuda.Event(disable_timing=True)

    def are_quiet(self) -> bool:
        """Wait for the kernel, and for nothing that was launched after it."""
        self.written.synchronize()
        if self._bytes.tobytes() == _QUIET:
            return True
        self._bytes[:] = _QUIET
        return False


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.alarms: dict[int, _Alarms] = {}
        """By the number of their card."""


_this_thread = _ThisThread()


def _screen(rules: ByName, call: AbstractCall) -> Screen:
    """Return the check for calls like this one, on the current card."""

    def kernel(*arrays: Array, out: Array, **options: Any) -> None:
        find_faults(rules(dict(zip(call.specs, arrays, strict=True)) | options), out)

    alarm_bytes = Spec((ALARM_BYTES,), np.uint8)
    trace = trace_of(kernel, call.kernel_specs(), alarm_bytes, call.kernel_options)
    assert trace
    if not trace.steps:
        return lambda _: lambda: True
    cuda, steps = array_module("cuda").cuda, steps_of(trace)
    card = cuda.runtime.getDevice()

    def start(arrays: Sequence[Array]) -> Callable[[], bool]:
        stream, mine = cuda.get_current_stream(), _this_thread.alarms
        if stream.ptr and stream.is_capturing():
            raise DispatchError(
                f"{call.definition.name} waits for a check of its values, which a CUDA graph "
                "cannot hold: capture it under `with registry.unchecked():`"
            )
        alarms = mine.get(card) or mine.setdefault(card, _Alarms())
        for step in steps:
            step([*addresses_of(arrays), alarms.address])
        alarms.written.record(stream)
        return alarms.are_quiet

    return start


# A tree whose `begins` go back and forth would keep its kernels busy for very long.
backend.checked_first.update(["hierarchical_softmax", f"hierarchical_softmax{BACKWARD}"])
backend.screens.update(
    (qualify(name, built_in=True), functools.partial(_screen, rules))
    for name, rules in RULES.items()
)
