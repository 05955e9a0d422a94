"""What the tests of the autograd and JAX adapters share: samples, and a plugin's op."""

import numpy as np

import opdeck
from opdeck import Spec
from opdeck.core.autodiff import floating_outputs
from opdeck.core.tree import leaves, map_leaves
from opdeck.testing.cases import fresh, samples_of

OPS = [getattr(opdeck.ops, name) for name in opdeck.ops.__all__ if not name.endswith("_backward")]


def samples(op):
    return samples_of(op._definition, np.random.default_rng(0))


def has_floats(value):
    parts = leaves(value)
    return bool(parts) and all(isinstance(a, np.ndarray) and a.dtype.kind == "f" for a in parts)


def by_pullback(op, sample):
    """Return a sample's result, its arguments after the call, and gradients of both by `vjp`."""
    arguments, gradient = fresh(op._definition, sample), op._definition.gradient
    wrt = [name for name in gradient.wrt if has_floats(sample.get(name))] if gradient else []
    if not wrt:
        return op(**arguments), arguments, [], {}
    result, pullback = op.vjp(**arguments, wrt=wrt)
    rng = np.random.default_rng(1)
    incoming = map_leaves(lambda y: rng.random(y.shape).astype(y.dtype), floating_outputs(result))
    return result, arguments, incoming, dict(zip(wrt, pullback(*incoming), strict=True))


def assert_same(actual, expected):
    for ours, theirs in zip(leaves(actual), leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(ours), theirs, strict=True)


def declare_blend():
    """Return a plugin's op with a list, an optional array and mixed results, and its calls."""
    calls = []

    @opdeck.op(
        outputs=lambda parts: (parts[0], Spec(parts[0].shape, np.int64), list(parts)),
        lists="parts",
        per_sample="parts",
        api=2,
    )
    def blend(parts, gain, offset=None):
        """Return `gain * sum(parts) + offset`, which part is largest, and each part's square."""
        calls.append("forward")
        total = gain * sum(parts) + (0 if offset is None else offset)
        return total, np.argmax(parts, axis=0), [part * part for part in parts]

    @blend.backward(wrt=("parts", "gain", "offset"), lists="dsquares")
    def blend_backward(dtotal, dsquares, parts, gain, offset, *, wrt):
        calls.append(set(wrt))
        dparts = [gain * dtotal + 2 * part * d for part, d in zip(parts, dsquares, strict=True)]
        return dparts, (dtotal * sum(parts)).sum(), None if offset is None else dtotal.sum()

    return blend, calls
