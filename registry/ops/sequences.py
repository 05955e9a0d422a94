"""Permutations, batches of sequences of several lengths, and the LSTM."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from ..core.additions import added
from ..core.arrays import Array, DType, Spec
from ..core.definition import Arguments
from ..core.dtypes import float_type, is_float, promote
from ..core.op import op
from .common.checks import axis_of, check_shape, choice, counted, flag, integer, real
from .common.gates import activations, first_state, split_gates, time_steps
from .common.index_checks import Fault, outside, refuse
from .samples import sequences as samples
from .scales import sequences as scales

# Checks and shapes


def _check_permutate(x: Spec, indices: Spec, axis: Any, inverse: Any) -> Arguments:
    axis = axis_of("x", x, axis)
    check_shape("indices", indices, x.shape[axis])
    return {"axis": axis, "inverse": flag("inverse", inverse)}


def _check_permutation(indices: Array) -> None:
    count = len(indices)
    seen = np.zeros(count + 1, bool)
    seen[np.where(outside(indices, count), count, indices.astype(np.int64, copy=False))] = True
    if seen[:count].all():
        return
    repeats = np.ones(count, bool)
    repeats[np.unique(indices, return_index=True)[1]] = False
    refuse(
        Fault("indices", indices, outside(indices, count), f"must be from 0 to {count - 1}"),
        Fault("indices", indices, repeats, "a permutation has no repeats", ValueError),
    )


def _check_sequences(sequences: list[Spec]) -> None:
    for number, sequence in enumerate(sequences):
        check_shape(f"sequences[{number}]", sequence, "length", *sequences[0].shape[1:])


def _step(sequences: list[Spec]) -> Spec:
    """Describe one step of one sequence, in the dtype that holds them all."""
    if not sequences:
        return Spec((), np.float64)
    # An empty list arrives as float64, and must not turn labels into floats.
    deciding = [sequence for sequence in sequences if sequence.shape[0]] or sequences
    dtypes = {sequence.dtype for sequence in deciding}
    # NumPy has no rule for bfloat16 beside most other dtypes.
    foreign = any((row := float_type(dtype)) and row.module != "numpy" for dtype in dtypes)
    return Spec(sequences[0].shape[1:], (promote if foreign else np.result_type)(*dtypes))


def _fill_value(fill: Any, dtype: DType) -> float:
    """Return `fill` as the dtype will hold it. Only a float may be rounded."""
    fill = int(fill) if isinstance(fill, (bool, np.bool_)) else fill
    number = real("fill", fill)
    if is_float(dtype):
        with np.errstate(over="ignore"):
            return float(dtype.type(number))
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    whole = isinstance(fill, numbers.Integral) or number.is_integer()
    if not whole or not least <= int(fill) <= most:
        raise ValueError(f"fill is {fill}, but the sequences are {dtype}, which cannot hold it")
    return int(fill)


def _check_pad(sequences: list[Spec], length: Any, fill: Any) -> Arguments:
    _check_sequences(sequences)
    lengths = [sequence.shape[0] for sequence in sequences]
    longest = max(lengths, default=0)
    length = longest if length is None else integer("length", length, least=0)
    if length < longest:
        raise ValueError(
            f"length is {length}, but sequences[{lengths.index(longest)}] has "
            f"{counted(longest, 'step')}"
        )
    return {"length": length, "fill": _fill_value(fill, _step(sequences).dtype)}


def _padded(sequences: list[Spec], length: int) -> Spec:
    step = _step(sequences)
    return Spec((len(sequences), length, *step.shape), step.dtype)


def _check_transpose(sequences: list[Spec]) -> None:
    _check_sequences(sequences)
    for number in range(1, len(sequences)):
        before, length = sequences[number - 1].shape[0], sequences[number].shape[0]
        if length > before:
            raise ValueError(
                f"sequences[{number}] has {counted(length, 'step')}, but the one before has "
                f"{before}: the longest must come first"
            )


def _transposed(sequences: list[Spec]) -> list[Spec]:
    step = _step(sequences)
    steps: list[Spec] = []
    for batch in range(len(sequences), 0, -1):
        more = sequences[batch - 1].shape[0] - len(steps)
        steps += [Spec((batch, *step.shape), step.dtype)] * more
    return steps


def _check_lstm(c_prev: Spec, gates: Spec, gate_order: Any) -> Arguments:
    check_shape("c_prev", c_prev, "B", "H")
    batch, units = c_prev.shape
    check_shape("gates", gates, "rows", 4 * units)
    if gates.shape[0] > batch:
        raise ValueError(f"gates has {counted(gates.shape[0], 'row')}, but c_prev has only {batch}")
    return {"gate_order": choice("gate_order", gate_order, "ifgo", "interleaved")}


def _check_layer(
    x: Spec,
    weight_ih: Spec,
    weight_hh: Spec,
    bias: Spec | None,
    h0: Spec | None,
    c0: Spec | None,
    lengths: Spec | None,
    reverse: Any,
) -> Arguments:
    if x.ndim != 3 or not x.shape[2]:
        raise ValueError(f"x has shape {x.shape}, but must be (T, B, I), with I at least 1")
    if weight_hh.ndim != 2 or not 0 < weight_hh.shape[0] == 4 * weight_hh.shape[1]:
        raise ValueError(
            f"weight_hh has shape {weight_hh.shape}, but must be (4 * H, H), with H at least 1"
        )
    (_, batch, inputs), (gates, units) = x.shape, weight_hh.shape
    check_shape("weight_ih", weight_ih, gates, inputs)
    check_shape("bias", bias, gates)
    check_shape("h0", h0, batch, units)
    check_shape("c0", c0, batch, units)
    check_shape("lengths", lengths, batch)
    return {"reverse": flag("reverse", reverse)}


def _check_lengths(x: Array, lengths: Array | None) -> None:
    if lengths is not None:
        because = f"must be from 0 to {len(x)}, the steps of x"
        refuse(Fault("lengths", lengths, outside(lengths, len(x) + 1), because, ValueError))


def _layer_outputs(x: Spec, weight_hh: Spec) -> tuple[Spec, Spec, Spec]:
    y = Spec((*x.shape[:2], weight_hh.shape[1]), x.dtype)
    return y, Spec(y.shape[1:], x.dtype), Spec(y.shape[1:], x.dtype)


# The LSTM cell's formulas


def _cell(c_prev: Array, gates: Array, gate_order: str) -> tuple[Array, Array]:
    i, f, g, o = activations(gates, gate_order)
    c = g * i + f * c_prev[: len(gates)]
    return np.concatenate([c, c_prev[len(gates) :]]), o * np.tanh(c)


def _cell_gradients(
    dc: Array, dh: Array, c_prev: Array, gates: Array, gate_order: str
) -> tuple[Array, Array]:
    i, f, g, o = activations(gates, gate_order)
    rows = len(gates)
    squashed = np.tanh(g * i + f * c_prev[:rows])
    total = dc[:rows] + dh * o * (1 - squashed**2)
    dgates = np.empty_like(gates)
    di, df, dg, do = split_gates(dgates, gate_order)
    di[:] = total * g * i * (1 - i)
    df[:] = total * c_prev[:rows] * f * (1 - f)
    dg[:] = total * i * (1 - g**2)
    do[:] = dh * squashed * o * (1 - o)
    return np.concatenate([total * f, dc[rows:]]), dgates


# The ops


@op(
    check=_check_permutate,
    check_values=_check_permutation,
    outputs=lambda x: x,
    roles={"x": "any", "indices": "index"},
    tolerance=0,
    samples=samples.permutate,
    workload=samples.shuffled_batch,
)
def permutate(x: Array, indices: Array, *, axis: int = 0, inverse: bool = False) -> Array:
    """Reorder an axis, as `x[indices]` does the first.

    Args:
        x: Of any shape. Its dtype is kept, also if it is an integer one.
        indices: A permutation of the positions along the axis.
        axis: The axis to reorder.
        inverse: Undo that reordering instead, so that `result[indices]` is `x`.

    Returns:
        Like `x`.

    Example:
        >>> permutate([10, 20, 30], [2, 0, 1])
        array([30, 10, 20])
    """
    return np.take(x, np.argsort(indices) if inverse else indices, axis)


@permutate.backward(wrt="x", roles={"x": "shape"})
def permutate_backward(dy: Array, x: Array, indices: Array, *, axis: int, inverse: bool) -> Array:
    """Reorder `dy` the other way."""
    return np.take(dy, indices if inverse else np.argsort(indices), axis)


@op(
    check=lambda indices: check_shape("indices", indices, "N"),
    check_values=_check_permutation,
    outputs=lambda indices: indices,
    roles={"indices": "index"},
    tolerance=0,
    samples=samples.inverse_permutation,
    workload=samples.shuffle,
)
def inverse_permutation(indices: Array) -> Array:
    """Find the permutation that undoes another.

    Args:
        indices: `(N,)`: each of 0 to `N - 1` once.

    Returns:
        Where each of those is in `indices`: int32 if their dtype fits in that, otherwise int64.

    Example:
        >>> inverse_permutation([2, 0, 1])
        array([1, 2, 0])
    """
    return np.argsort(indices)


@op(
    check=_check_pad,
    outputs=_padded,
    roles={"sequences": "any"},
    lists="sequences",
    tolerance=0,
    samples=samples.pad_sequence,
    workload=samples.sentences,
)
def pad_sequence(sequences: list[Array], *, length: int | None = None, fill: float = 0) -> Array:
    """Stack sequences of several lengths, filling up the end of each.

    Args:
        sequences: A list of `B` arrays `(steps, *rest)`. Their dtype is kept, also if it is an
            integer one; several promote as in NumPy.
        length: At least that of the longest sequence, which is the default.
        fill: The padding. An integer dtype must be able to hold it.

    Returns:
        `(B, length, *rest)`.

    Example:
        >>> pad_sequence([[1, 2, 3], [4]], fill=-1)
        array([[ 1,  2,  3],
               [ 4, -1, -1]])
    """
    spec = _padded(sequences, length or 0)
    padded = np.full(spec.shape, fill, spec.dtype)
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = sequence
    return padded


@pad_sequence.backward(wrt="sequences", roles={"sequences": "shape"})
def pad_sequence_backward(dy: Array, sequences: list[Array]) -> list[Array]:
    """Cut the padding from each row of `dy`."""
    return [row[: len(sequence)] for row, sequence in zip(dy, sequences, strict=True)]


@op(
    check=_check_transpose,
    outputs=_transposed,
    roles={"sequences": "any"},
    lists="sequences",
    tolerance=0,
    samples=samples.transpose_sequence,
    workload=samples.sentences,
)
def transpose_sequence(sequences: list[Array]) -> list[Array]:
    """Turn a list of sequences into a list of time steps, or back.

    Args:
        sequences: A list of arrays `(steps, *rest)`, the longest first. Their dtype is kept, also
            if it is an integer one; several promote as in NumPy.

    Returns:
        A list whose array `t` stacks step `t` of each sequence that has one.

    Example:
        >>> transpose_sequence([[1, 2, 3], [4]])
        [array([1, 4]), array([2]), array([3])]
    """
    longest = max(map(len, sequences), default=0)
    dtype = _step(sequences).dtype
    return [np.array([s[t] for s in sequences if t < len(s)], dtype) for t in range(longest)]


@transpose_sequence.backward(wrt="sequences", roles={"sequences": "shape"}, lists="dy")
def transpose_sequence_backward(dy: list[Array], sequences: list[Array]) -> list[Array]:
    """Turn the time steps of `dy` back into sequences."""
    return [
        np.reshape([step[number] for step in dy[: len(sequence)]], sequence.shape)
        for number, sequence in enumerate(sequences)
    ]


@op(
    check=_check_lstm,
    outputs=lambda c_prev, gates: (c_prev, Spec((gates.shape[0], c_prev.shape[1]), gates.dtype)),
    error_scale=scales.lstm_cell,
    samples=samples.lstm_cell,
    workload=samples.recurrent_step,
)
@added(api=2, samples=samples.wide_lstm_cell)
def lstm_cell(c_prev: Array, gates: Array, *, gate_order: str = "ifgo") -> tuple[Array, Array]:
    """Take one step of an LSTM, given its gates before their activations.

    `c = tanh(g) * sigmoid(i) + sigmoid(f) * c_prev`, and `h = sigmoid(o) * tanh(c)`. The pullback
    takes None for the gradient of either.

    Args:
        c_prev: `(B, H)`.
        gates: `(rows, 4 * H)`, with at most `B` rows. The other rows of `c_prev`, whose sequences
            have ended, pass through.
        gate_order: "ifgo" for four blocks of columns, as in PyTorch; "interleaved" for g, i, f and
            o side by side for each unit, as in Chainer.

    Returns:
        `c`, which is `(B, H)`, and `h`, which is `(rows, H)`.

    Example:
        >>> lstm_cell([[2.0], [7.0]], [[0.0, 0.0, 0.0, 0.0]])
        (array([[1.],
               [7.]]), array([[0.38079708]]))
    """
    return _cell(c_prev, gates, gate_order)


@lstm_cell.backward(wrt=("c_prev", "gates"), error_scale=scales.lstm_cell_backward)
def lstm_cell_backward(
    dc: Array, dh: Array, c_prev: Array, gates: Array, *, gate_order: str, wrt: tuple[str, ...]
) -> tuple[Array, Array]:
    """Work the activations out again, and pass `dc` and `dh` back through them."""
    return _cell_gradients(dc, dh, c_prev, gates, gate_order)


class _Step(NamedTuple):
    """One time of an LSTM: which sequences reach it, what the cell is given, and its `y`."""

    time: int
    live: Array
    x: Array
    h_prev: Array
    c_prev: Array
    gates: Array
    y: Array


def _recur(
    x: Array,
    weight_ih: Array,
    weight_hh: Array,
    bias: Array | None,
    state: tuple[Array | None, Array | None],
    times: list[tuple[int, Array]],
) -> tuple[list[_Step], Array, Array]:
    """Return every step, and the last `h` and `c`."""
    (h, c), steps = (first_state(given, x, weight_hh) for given in state), []
    for time, live in times:
        inputs = np.where(live, x[time], 0)
        gates = inputs @ weight_ih.T + h @ weight_hh.T + (0 if bias is None else bias)
        cell, hidden = _cell(c, gates, "ifgo")
        steps.append(_Step(time, live, inputs, h, c, gates, np.where(live, hidden, 0)))
        h, c = np.where(live, hidden, h), np.where(live, cell, c)
    return steps, h, c


@op(
    check=_check_layer,
    check_values=_check_lengths,
    outputs=_layer_outputs,
    roles={"lengths": "index"},
    error_scale=scales.lstm,
    samples=samples.lstm,
    workload=samples.recurrent_layer,
)
def lstm(
    x: Array,
    weight_ih: Array,
    weight_hh: Array,
    bias: Array | None = None,
    h0: Array | None = None,
    c0: Array | None = None,
    lengths: Array | None = None,
    *,
    reverse: bool = False,
) -> tuple[Array, Array, Array]:
    """Run one layer of an LSTM, in one direction, over a batch of sequences.

    Each step is `lstm_cell` on the gates `x[t] @ weight_ih.T + h @ weight_hh.T + bias`. Between
    steps, the state of 16-bit data stays in float32. The pullback takes None for the gradient of
    any of the results.

    Args:
        x: `(T, B, I)`.
        weight_ih: `(4 * H, I)`, with the gates in PyTorch's order: i, f, g and o.
        weight_hh: `(4 * H, H)`.
        bias: `(4 * H,)`: the sum of PyTorch's two.
        h0: `(B, H)`, and 0 by default.
        c0: Likewise.
        lengths: `(B,)`, each from 0 to `T`. Past its length, a sequence's `x` is ignored, its `y`
            is 0 and its state stays.
        reverse: Run from each sequence's own end back to its start.

    Returns:
        `y`, which is `(T, B, H)`, and the last `h` and `c`, which are `(B, H)`.

    Example:
        >>> x, weight = [[[1.0]], [[1.0]]], [[0.0]] * 4
        >>> y, h, c = lstm(x, weight, weight, c0=[[8.0]])
        >>> y.ravel(), c
        (array([0.49966465, 0.48201379]), array([[2.]]))
    """
    steps, h, c = _recur(x, weight_ih, weight_hh, bias, (h0, c0), time_steps(x, lengths, reverse))
    y = np.zeros((len(x), *h.shape), x.dtype)
    for step in steps:
        y[step.time] = step.y
    return y, h, c


@lstm.backward(
    wrt=("x", "weight_ih", "weight_hh", "bias", "h0", "c0"), error_scale=scales.lstm_backward
)
def lstm_backward(
    dy: Array,
    dh: Array,
    dc: Array,
    x: Array,
    weight_ih: Array,
    weight_hh: Array,
    bias: Array | None,
    h0: Array | None,
    c0: Array | None,
    lengths: Array | None,
    *,
    reverse: bool,
    wrt: tuple[str, ...],
) -> tuple[Array, ...]:
    """Take the steps again, and then pass the gradients back through them."""
    steps, *_ = _recur(x, weight_ih, weight_hh, bias, (h0, c0), time_steps(x, lengths, reverse))
    dx, dweight_ih, dweight_hh, dbias = map(
        np.zeros_like, (x, weight_ih, weight_hh, weight_hh.T[0])
    )
    for time, live, inputs, h_prev, c_prev, gates, _ in reversed(steps):
        dc_prev, dgates = _cell_gradients(dc, dh + dy[time], c_prev, gates, "ifgo")
        dgates = np.where(live, dgates, 0)
        dx[time] = dgates @ weight_ih
        dweight_ih += dgates.T @ inputs
        dweight_hh += dgates.T @ h_prev
        dbias += dgates.sum(axis=0)
        dh, dc = np.where(live, dgates @ weight_hh, dh), np.where(live, dc_prev, dc)
    return dx, dweight_ih, dweight_hh, dbias, dh, dc
