"""Group, batch, layer, RMS and local response normalisation.

The first two are one computation, which cuda/formulas/normalisation.h describes.
"""

import functools
import math
from abc import abstractmethod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..core.arrays import Array
from ..core.definition import Arguments
from ..ops.common.layout import split_shape
from .common.arrays import scratch
from .common.binding import Lowering, serves
from .common.declarations import Enum, Struct

Norm: TypeAlias = Any
"""The struct `Norm`, as a named tuple."""

KINDS = Enum("formulas/normalisation.h", "NormKind")
ROWS = 4  # Of a table of sums, and of one of coefficients.

_NORM = Struct("formulas/normalisation.h", "Norm")
_WIDEST_VECTOR = 16  # Channels, to a multiple of which the CPU pads its tables.
_BANDS = 16  # Enough to share out among threads.
_SHORTEST_BAND = 4  # Rows. The shares of shorter bands would outweigh the data,
_TALLEST_BAND = 32  # and a float32 sum of more rows would drift.


class RowNorm(NamedTuple):
    """A layer or RMS normalisation of an array that is seen as `(rows, width)`.

    Attributes:
        rows: At least 1.
        width: Likewise.
        band: How many rows are summed together, as a first step to the gradients of gamma and beta.
        centred: Whether a row's mean is taken from it, as it is not in RMS normalisation.
        eps: The op's.
    """

    rows: int
    width: int
    band: int
    centred: bool
    eps: float


class Normalisation(Lowering):
    """The family's kernels.

    Args:
        most_columns: `normalise` gets one image, or as many as have this many channels in all.
    """

    def __init__(self, most_columns: int) -> None:
        self._most_columns = most_columns

    @abstractmethod
    def normalise(
        self, norm: Norm, inputs: tuple[Array, ...], outputs: tuple[Array, ...], carried: Array
    ) -> None:
        """Run a forward or a backward pass. An array that a call does not have or want is None.

        Args:
            norm: What to compute.
            inputs: `(x, dy, gamma, beta, running_mean, running_var)`.
            outputs: `(y or dx, dgamma, dbeta)`.
            carried: As for the header's `gradient_of`.
        """

    @abstractmethod
    def normalise_rows(
        self, norm: RowNorm, inputs: tuple[Array, ...], outputs: tuple[Array, ...]
    ) -> None:
        """Run a forward or a backward pass. An array that a call does not have or want is None.

        Args:
            norm: What to compute.
            inputs: `(x, dy, gamma, beta)`.
            outputs: `(y or dx, dgamma, dbeta)`.
        """

    @abstractmethod
    def lrn(self, x: Array, dy: Array, out: Array, lrn: Arguments) -> None:
        """Fill `out` with the local response normalisation or, given `dy`, with its gradient.

        `lrn` has `channels`; `pixels`, the step between them; `before` and `after`, the channels
        that a window reaches on each side; and the op's `k`, `alpha` and `beta`. Floats
        serve where the base, `k + alpha * sum(x^2)`, is from `1 / widest` to `widest`, and doubles
        elsewhere.
        """

    @serves("group_norm")
    def _group_norm(self, x: Array, *scales: Array, out: Array, **options: Any) -> None:
        norm = _group_norm(x.shape, **options)
        self._run(norm, (x, None, *scales, None, None), (out, None, None))

    @serves("group_norm_backward")
    def _group_norm_backward(
        self, dy: Array, x: Array, *scales: Array, out: Any, wrt: Any, **options: Any
    ) -> None:
        self._run(_group_norm(x.shape, **options), (x, dy, *scales, None, None), out)

    @serves("batch_norm")
    def _batch_norm(self, x: Array, *rest: Array, out: Array, **options: Any) -> None:
        tracks = rest[-1] is not None
        self._run(_batch_norm(x.shape, tracks, **options), (x, None, *rest), (out, None, None))

    @serves("batch_norm_backward")
    def _batch_norm_backward(
        self, dy: Array, x: Array, *rest: Array, out: Any, wrt: Any, **options: Any
    ) -> None:
        self._run(_batch_norm(x.shape, False, **options), (x, dy, *rest), out)

    @serves("batch_renorm")
    def _batch_renorm(self, x: Array, *rest: Array, out: Array, **options: Any) -> None:
        self._run(_batch_renorm(x.shape, True, **options), (x, None, *rest), (out, None, None))

    @serves("batch_renorm_backward")
    def _batch_renorm_backward(
        self, dy: Array, x: Array, *rest: Array, out: Any, wrt: Any, **options: Any
    ) -> None:
        self._run(_batch_renorm(x.shape, False, **options), (x, dy, *rest), out)

    @serves("layer_norm")
    def _layer_norm(self, x: Array, *scales: Array, out: Array, **options: Any) -> None:
        self._run_rows((x, None, *scales), (out, None, None), centred=True, **options)

    @serves("layer_norm_backward")
    def _layer_norm_backward(
        self, dy: Array, x: Array, *scales: Array, out: Any, wrt: Any, **options: Any
    ) -> None:
        self._run_rows((x, dy, *scales), out, centred=True, **options)

    @serves("rms_norm")
    def _rms_norm(self, x: Array, gamma: Array, *, out: Array, **options: Any) -> None:
        self._run_rows((x, None, gamma, None), (out, None, None), centred=False, **options)

    @serves("rms_norm_backward")
    def _rms_norm_backward(
        self, dy: Array, x: Array, gamma: Array, *, out: Any, wrt: Any, **options: Any
    ) -> None:
        self._run_rows((x, dy, gamma, None), (*out, None), centred=False, **options)

    @serves("local_response_norm")
    def _lrn(self, x: Array, *, out: Array, **options: Any) -> None:
        if out.size:
            self.lrn(x, None, out, _describe_lrn(x.shape, **options))

    @serves("local_response_norm_backward")
    def _lrn_backward(self, dy: Array, x: Array, *, out: Array, **options: Any) -> None:
        if out.size:
            self.lrn(x, dy, out, _describe_lrn(x.shape, **options))

    def _run_rows(
        self,
        inputs: tuple[Array, ...],
        outputs: tuple[Array, ...],
        centred: bool,
        axis: int,
        eps: float,
    ) -> None:
        shape = inputs[0].shape
        rows, width = math.prod(shape[:axis]), math.prod(shape[axis:])
        if rows and width:
            band = min(max(rows // _BANDS, _SHORTEST_BAND), _TALLEST_BAND)
            self.normalise_rows(RowNorm(rows, width, band, centred, eps), inputs, outputs)
        else:
            _clear(outputs)

    def _run(self, norm: Norm, inputs: tuple[Array, ...], outputs: tuple[Array, ...]) -> None:
        at_once = max(self._most_columns // (norm.channels + _WIDEST_VECTOR), 1)
        if not inputs[0].size:
            _clear(outputs)
        elif norm.images <= at_once:
            self.normalise(norm, inputs, outputs, None)
        else:
            # A few images at a time, since for small ones the tables outweigh the data.
            carried = scratch(inputs[0], (ROWS, norm.channels), np.float64)
            carried.fill(0)
            for start in range(0, norm.images, at_once):
                images = slice(start, start + at_once)
                x, dy, out = (None if a is None else a[images] for a in (*inputs[:2], outputs[0]))
                some = norm._replace(images=min(at_once, norm.images - start))
                self.normalise(some, (x, dy, *inputs[2:]), (out, *outputs[1:]), carried)


def _clear(outputs: tuple[Array, ...]) -> None:
    for output in outputs:
        if output is not None:
            output.fill(0)


@functools.lru_cache(maxsize=256)
def _group_norm(shape: tuple[int, ...], groups: int, eps: float, channels_last: bool) -> Norm:
    batch, channels, spatial = split_shape(shape, channels_last)
    plane = math.prod(spatial)
    return _NORM(
        kind=KINDS["GROUPS"],
        images=batch,
        values=plane,
        pixels=1 if channels_last else plane,
        channels=channels,
        group_size=channels // groups,
        updates=False,
        unbiased=False,
        eps=eps,
        decay=0.0,
        rmax=1.0,
        dmax=0.0,
    )


def _over_batch(shape: tuple[int, ...], channels_last: bool, **fields: Any) -> Norm:
    """Describe a normalisation in which each channel has one set of statistics."""
    batch, channels, spatial = split_shape(shape, channels_last)
    plane = math.prod(spatial)
    pixels = 1 if channels_last else plane
    return _NORM(
        images=1, values=batch * plane, pixels=pixels, channels=channels, group_size=1, **fields
    )


@functools.lru_cache(maxsize=256)
def _batch_norm(shape: tuple[int, ...], tracks: bool, training: bool, **options: Any) -> Norm:
    kind = KINDS["BATCH" if training else "RUNNING"]
    return _over_batch(shape, kind=kind, updates=tracks and training, rmax=1.0, dmax=0.0, **options)


@functools.lru_cache(maxsize=256)
def _batch_renorm(
    shape: tuple[int, ...], forward: bool, update_statistics: bool, **options: Any
) -> Norm:
    updates = forward and update_statistics
    return _over_batch(shape, kind=KINDS["RENORMALISED"], updates=updates, unbiased=True, **options)


def _describe_lrn(
    shape: tuple[int, ...], size: int, channels_last: bool, **constants: float
) -> Arguments:
    _, channels, spatial = split_shape(shape, channels_last)
    return {
        "channels": channels,
        "pixels": 1 if channels_last else math.prod(spatial),
        "before": min((size - 1) // 2, channels - 1),
        "after": min(size // 2, channels - 1),
        "widest": _widest_base(constants["alpha"], constants["beta"]),
        **constants,
    }


def _widest_base(alpha: float, beta: float) -> float:
    """Bound the base so that its powers, down to `-beta - 1`, take half a float's range at most."""
    if alpha and not 2**-40 < alpha < 2**40:
        return 0.5  # No base will do: squares that a float cannot hold might count.
    return math.exp2(64 / (beta + 1))
