"""A handler for Brainstorm 0.5, on NumPy or CuPy: `network.set_handler(Handler(device="cuda"))`.

Methods have Brainstorm's names, arguments and meanings. Images are channels-last, results go into
the buffers given, and gradients of inputs are added to theirs.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from .. import ops
from ..core.arrays import DEVICES, Array, array_module, require_gpu, to_host
from ..core.definition import Arguments
from ..ops.common.checks import choice
from ..ops.convolution.layers import conv_backward

try:
    from brainstorm.describable import Describable
    from brainstorm.handlers.base_handler import Handler as _Base
    from brainstorm.randomness import global_rnd
except ModuleNotFoundError:  # The methods are of use by themselves.
    Describable = _Base = object
    global_rnd = None

__all__ = ["Handler"]

_ACTIVATIONS = ("rel", "sigmoid", "tanh")


def _padded(images: Array, padding: int, fill: float) -> Array:
    """Pad for real, since Brainstorm allows a window of only padding, and opdeck does not."""
    widths = [(0, 0), (padding, padding), (padding, padding), (0, 0)]
    return np.pad(images, widths, constant_values=fill) if padding else images


def _pooling(window: Sequence[int], stride: Sequence[int]) -> Arguments:
    return {"kernel_size": tuple(window), "stride": tuple(stride), "channels_last": True}


def _over_real_share(sums: Array, inputs: Array, padding: int, options: Arguments) -> Array:
    """Divide by the share of each window that is not padding; 0 where that is none."""
    if not padding:
        return sums
    ones = np.ones_like(inputs, shape=(1, *inputs.shape[1:3], 1))
    shares = ops.average_pool(_padded(ones, padding, 0), **options)
    return sums / np.where(shares > 0, shares, np.inf)


def _product(a: Array, b: Array, transa: bool, transb: bool) -> Array:
    return (a.T if transa else a) @ (b.T if transb else b)


class Handler(_Base):  # type: ignore[misc]
    """Runs a Brainstorm network on opdeck's ops, with the array module for plain arithmetic.

    Args:
        device: "cpu" for NumPy, or "cuda" for CuPy.
        dtype: float32 or float64.
        seed: For the random fills. By default it is drawn from Brainstorm's `global_rnd`.
    """

    def __init__(
        self, device: str = "cpu", dtype: npt.DTypeLike = np.float32, seed: int | None = None
    ) -> None:
        self.device = choice("device", device, *DEVICES)
        self.dtype = np.dtype(choice("dtype", np.dtype(dtype).name, "float32", "float64")).type
        if device == "cuda":
            require_gpu()
        self._module = array_module(device)
        self.context, self.array_type = self._module.__name__, self._module.ndarray
        self.EMPTY = self._module.zeros(0, self.dtype)
        self.rnd = (
            global_rnd.create_random_state(seed) if global_rnd else np.random.RandomState(seed)
        )

        self.act_func = {name: getattr(self, name) for name in _ACTIVATIONS}
        self.act_func_deriv = {name: getattr(self, f"{name}_deriv") for name in _ACTIVATIONS}
        self.act_func["linear"] = self.copy_to
        self.act_func_deriv["linear"] = lambda x, y, dy, dx: self.copy_to(dy, dx)
        self.inplace_act_func = {name: lambda x, f=f: f(x, x) for name, f in self.act_func.items()}
        self.inplace_act_func_deriv = {
            name: lambda y, dy, f=f: f(y, y, dy, dy) for name, f in self.act_func_deriv.items()
        }

    def __describe__(self) -> dict[str, str]:
        name = np.dtype(self.dtype).name
        return {"@type": OpdeckHandler.__name__, "device": self.device, "dtype": name}

    # Memory

    def zeros(self, shape: Any) -> Array:
        return self._module.zeros(shape, self.dtype)

    allocate = zeros

    def ones(self, shape: Any) -> Array:
        return self._module.ones(shape, self.dtype)

    def create_from_numpy(self, arr: Array) -> Array:
        return self._module.array(arr, self.dtype)

    def get_numpy_copy(self, mem: Array) -> Array:
        return np.array(to_host(mem))

    def set_from_numpy(self, mem: Array, arr: Array) -> None:
        mem[...] = self._module.asarray(arr, self.dtype)

    def copy_to(self, src: Array, dest: Array) -> None:
        dest[...] = src

    def copy_to_if(self, src: Array, dest: Array, cond: Array) -> None:
        np.copyto(dest, src, where=cond != 0)

    def fill(self, mem: Array, val: float) -> None:
        mem.fill(val)

    def fill_if(self, mem: Array, val: float, cond: Array) -> None:
        np.copyto(mem, val, where=cond != 0)

    def is_fully_finite(self, a: Array) -> bool:
        return bool(np.isfinite(a).all())

    # Random fills. They are drawn on the host, so that a seed means the same on every device.

    def fill_gaussian(self, mean: float, std: float, out: Array) -> None:
        self.set_from_numpy(out, self.rnd.normal(mean, std, out.shape))

    def generate_probability_mask(self, mask: Array, probability: float) -> None:
        self.set_from_numpy(mask, self.rnd.random_sample(mask.shape) < probability)

    # Arithmetic. The suffixes name the operands: scalar, vector, matrix or tensor.

    def abs_t(self, a: Array, out: Array) -> None:
        np.abs(a, out=out)

    def sign_t(self, a: Array, out: Array) -> None:
        np.sign(a, out=out)

    def log_t(self, a: Array, out: Array) -> None:
        np.log(a, out=out)

    def sqrt_t(self, a: Array, out: Array) -> None:
        np.sqrt(a, out=out)

    def clip_t(self, a: Array, a_min: float, a_max: float, out: Array) -> None:
        a.clip(a_min, a_max, out=out)

    def add_tt(self, a: Array, b: Array, out: Array) -> None:
        np.add(a, b, out=out)

    def add_mv(self, m: Array, v: Array, out: Array) -> None:
        np.add(m, v, out=out)

    def add_st(self, s: float, t: Array, out: Array) -> None:
        np.add(t, s, out=out)

    def add_into_if(self, a: Array, out: Array, cond: Array) -> None:
        self.copy_to_if(out + a, out, cond)

    def subtract_tt(self, a: Array, b: Array, out: Array) -> None:
        np.subtract(a, b, out=out)

    def subtract_mv(self, m: Array, v: Array, out: Array) -> None:
        np.subtract(m, v, out=out)

    def mult_tt(self, a: Array, b: Array, out: Array) -> None:
        np.multiply(a, b, out=out)

    def mult_mv(self, m: Array, v: Array, out: Array) -> None:
        np.multiply(m, v, out=out)

    def mult_st(self, s: float, t: Array, out: Array) -> None:
        np.multiply(t, s, out=out)

    def mult_add_tt(self, a: Array, b: Array, out: Array) -> None:
        out += a * b

    def mult_add_mv(self, m: Array, v: Array, out: Array) -> None:
        out += m * v

    def mult_add_st(self, s: float, t: Array, out: Array) -> None:
        out += t * s

    def divide_tt(self, a: Array, b: Array, out: Array) -> None:
        np.divide(a, b, out=out)

    def divide_mv(self, m: Array, v: Array, out: Array) -> None:
        np.divide(m, v, out=out)

    def modulo_tt(self, a: Array, b: Array, out: Array) -> None:
        np.fmod(a, b, out=out)

    def dot_mm(
        self, a: Array, b: Array, out: Array, transa: bool = False, transb: bool = False
    ) -> None:
        out[...] = _product(a, b, transa, transb)

    def dot_add_mm(
        self, a: Array, b: Array, out: Array, transa: bool = False, transb: bool = False
    ) -> None:
        out += _product(a, b, transa, transb)

    def sum_t(self, a: Array, axis: int | None, out: Array) -> None:
        out[...] = a.sum(axis=axis).reshape(out.shape)

    # Rearranging

    def broadcast_t(self, a: Array, axis: int, out: Array) -> None:
        out[...] = a

    def binarize_v(self, v: Array, out: Array) -> None:
        out[...] = self._labels(v, out)[:, None] == self._module.arange(out.shape[1])

    def index_m_by_v(self, m: Array, v: Array, out: Array) -> None:
        out[:, 0] = m[self._module.arange(len(m)), self._labels(v, m)]

    def _labels(self, v: Array, matrix: Array) -> Array:
        """Read a column of class numbers. CuPy would wrap a bad one round in silence."""
        if not ((v >= 0) & (v < matrix.shape[1])).all():
            raise IndexError(f"v must hold class numbers from 0 to {matrix.shape[1] - 1}")
        return v.ravel().astype(np.int64)

    def merge_tt(self, a: Array, b: Array, out: Array) -> None:
        out[..., : a.shape[-1]], out[..., a.shape[-1] :] = a, b

    def split_add_tt(self, x: Array, out_a: Array, out_b: Array) -> None:
        out_a += x[..., : out_a.shape[-1]]
        out_b += x[..., out_a.shape[-1] :]

    # Activations. Layers work in place, so the derivatives have only the result to go by.

    def rel(self, x: Array, y: Array) -> None:
        ops.relu(x, out=y)

    def rel_deriv(self, x: Array, y: Array, dy: Array, dx: Array) -> None:
        np.multiply(dy, y > 0, out=dx)

    def sigmoid(self, x: Array, y: Array) -> None:
        ops.sigmoid(x, out=y)

    def sigmoid_deriv(self, x: Array, y: Array, dy: Array, dx: Array) -> None:
        np.multiply(dy, y * (1 - y), out=dx)

    def tanh(self, x: Array, y: Array) -> None:
        ops.tanh(x, out=y)

    def tanh_deriv(self, x: Array, y: Array, dy: Array, dx: Array) -> None:
        np.multiply(dy, (1 - y) * (1 + y), out=dx)

    def softmax_m(self, m: Array, out: Array) -> None:
        ops.softmax(m, out=out)

    # Convolution and pooling

    def conv2d_forward_batch(
        self,
        inputs: Array,
        weights: Array,
        bias: Array,
        outputs: Array,
        padding: int,
        stride: Sequence[int],
    ) -> None:
        options: Arguments = {"stride": tuple(stride), "padding": padding, "channels_last": True}
        ops.conv(inputs, weights, bias.ravel(), **options, out=outputs)

    def conv2d_backward_batch(
        self,
        inputs: Array,
        weights: Array,
        padding: int,
        stride: Sequence[int],
        in_deltas: Array,
        out_deltas: Array,
        weight_deltas: Array,
        bias_deltas: Array,
    ) -> None:
        options: Arguments = {"stride": tuple(stride), "padding": padding, "channels_last": True}
        dx, dweight, dbias = conv_backward(
            out_deltas, inputs, weights, bias_deltas.ravel(), **options
        )
        in_deltas += dx
        weight_deltas[...], bias_deltas[...] = dweight, dbias.reshape(bias_deltas.shape)

    def avgpool2d_forward_batch(
        self,
        inputs: Array,
        window: Sequence[int],
        outputs: Array,
        padding: int,
        stride: Sequence[int],
    ) -> None:
        options = _pooling(window, stride)
        means = ops.average_pool(_padded(inputs, padding, 0), **options)
        outputs[...] = _over_real_share(means, inputs, padding, options)

    def avgpool2d_backward_batch(
        self,
        inputs: Array,
        window: Sequence[int],
        outputs: Array,
        padding: int,
        stride: Sequence[int],
        in_deltas: Array,
        out_deltas: Array,
    ) -> None:
        options = _pooling(window, stride)
        shares = _over_real_share(out_deltas, inputs, padding, options) / (window[0] * window[1])
        bottom, right = (size + padding for size in inputs.shape[1:3])
        spread = ops.unpool(shares, **options, output_size=(bottom + padding, right + padding))
        in_deltas += spread[:, padding:bottom, padding:right]

    def maxpool2d_forward_batch(
        self,
        inputs: Array,
        window: Sequence[int],
        outputs: Array,
        padding: int,
        stride: Sequence[int],
        argmax: Array,
    ) -> None:
        _, height, width, channels = inputs.shape
        if height * width * channels > 2 / np.finfo(argmax.dtype).eps:
            raise ValueError(
                f"an image of shape {inputs.shape[1:]} has more elements than {argmax.dtype} can "
                "number: use float64"
            )
        padded = _padded(inputs, padding, -np.inf)
        y, indices = ops.max_pool(padded, **_pooling(window, stride), return_indices=True)
        rows, columns = indices // padded.shape[2] - padding, indices % padded.shape[2] - padding
        elements = (rows * width + columns) * channels + self._module.arange(channels)
        empty = y == -np.inf
        outputs[...], argmax[...] = np.where(empty, 0, y), np.where(empty, -1, elements)

    def maxpool2d_backward_batch(
        self,
        inputs: Array,
        window: Sequence[int],
        outputs: Array,
        padding: int,
        stride: Sequence[int],
        argmax: Array,
        in_deltas: Array,
        out_deltas: Array,
    ) -> None:
        pixels = np.maximum(argmax, 0).astype(np.int64) // inputs.shape[3]
        deltas = np.where(argmax == -1, 0, out_deltas)
        in_deltas += ops.max_unpool(
            deltas, pixels, output_size=inputs.shape[1:3], channels_last=True
        )


class OpdeckHandler(Describable):  # type: ignore[misc]
    """What a saved network calls its handler, since Brainstorm has a class `Handler` of its own."""

    @classmethod
    def __new_from_description__(cls, description: dict[str, str]) -> Handler:
        return Handler(description["device"], description["dtype"])
