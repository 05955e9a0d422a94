"""Normalisation beside Chainer and PyTorch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional

from opdeck import registry
from opdeck.compat import torch as compat

from .conftest import assert_parity
from .legacy import functions
from .oracles import by_chainer, by_torch

pytestmark = pytest.mark.filterwarnings("ignore:::chainer")


@pytest.fixture(params=[(7, 6), (2, 6, 19), (2, 6, 3, 5)], ids=["0-D", "1-D", "2-D"])
def learned(request, rng):
    """x, gamma and beta."""
    return 1 + 2 * rng.standard_normal(request.param), *rng.standard_normal((2, 6))


@pytest.fixture
def running(rng):
    """Two copies of the running statistics: ours, and the peer's."""
    return np.array([[rng.standard_normal(6), rng.uniform(0.5, 9, 6)]] * 2)


@pytest.mark.parametrize("groups", [1, 2])
def test_group_norm(ops, learned, groups):
    def in_torch(x, gamma, beta):
        return functional.group_norm(x, groups, gamma, beta)

    assert_parity(ops.group_norm, by_torch(in_torch), *learned, groups=groups)
    if learned[0].ndim > 2:
        peer = by_chainer(lambda x, *rest: functions.group_normalization(x, groups, *rest))
        assert_parity(ops.group_norm, peer, *learned, groups=groups)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize(
    ("name", "scales", "eps"), [("layer_norm", 2, 1e-5), ("rms_norm", 1, 1e-6)]
)
def test_the_norms_over_the_last_axes(ops, rng, name, scales, eps, axis, dtype):
    x = rng.standard_normal((5, 3, 19), dtype) + 1
    shape = x.shape[axis:]
    peer = by_torch(lambda x, *rest: getattr(functional, name)(x, shape, *rest, eps=eps))
    assert_parity(ops[name], peer, x, *rng.standard_normal((scales, *shape), dtype), axis=axis)


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_and_torch(ops, learned, running, training):
    def in_torch(x, *affine):
        return functional.batch_norm(x, *torch.from_numpy(running[1]), *affine, training, 0.3)

    assert_parity(
        ops.batch_norm, by_torch(in_torch), *learned, *running[0], training=training, decay=0.7
    )
    assert_allclose(*running, rtol=1e-13)


def test_batch_norm_and_chainer(ops, learned, running):
    mean, variance = running[1]
    peer = by_chainer(
        functions.batch_normalization, eps=1e-5, running_mean=mean, running_var=variance
    )
    assert_parity(ops.batch_norm, peer, *learned, *running[0], training=True)
    assert_allclose(*running, rtol=1e-13)


@pytest.mark.parametrize("limits", [(1, 0), (1.3, 0.5), (9, 9)])
def test_batch_renorm(ops, learned, running, limits):
    (mean, variance), (rmax, dmax) = running[1], limits
    state = {"running_mean": mean, "running_var": variance, "update_statistics": True}
    peer = by_chainer(functions.batch_renormalization, rmax, dmax, eps=1e-5, **state)
    assert_parity(ops.batch_renorm, peer, *learned, *running[0], rmax=rmax, dmax=dmax)
    assert_allclose(*running, rtol=1e-13)


@pytest.mark.parametrize("size", [1, 3, 5])
def test_local_response_of_an_odd_size(ops, size, rng):
    x, options = rng.standard_normal((2, 7, 3, 5)), {"k": 1.5, "alpha": 0.3, "beta": 0.6}
    for peer in (
        by_chainer(functions.local_response_normalization, size, **options),
        by_torch(functional.local_response_norm, size, **options | {"alpha": 0.3 * size}),
    ):
        assert_parity(ops.local_response_norm, peer, x, size=size, **options)


@pytest.mark.parametrize("size", [2, 4])
def test_an_even_window_is_the_mirror_image_of_torchs(ops, size, rng):
    def mirrored(x):
        return functional.local_response_norm(x.flip(1), size, alpha=0.3 * size, k=2).flip(1)

    x = rng.standard_normal((2, 7, 3, 5))
    assert_parity(ops.local_response_norm, by_torch(mirrored), x, size=size, alpha=0.3)


@pytest.mark.parametrize("absent", [(), (0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize("name", ["group_norm", "batch_norm"])
def test_wrapped_norms_take_none_as_torchs_do(learned, name, absent, rng):
    x, *affine = (torch.tensor(array, requires_grad=True) for array in learned)
    affine = [None if i in absent else tensor for i, tensor in enumerate(affine)]
    wrapped = compat.wrap(registry.get(name))
    if name == "group_norm":
        pair = wrapped(x, *affine, groups=2), functional.group_norm(x, 2, *affine)
    else:
        pair = (
            wrapped(x, *affine, None, None, training=True),
            functional.batch_norm(x, None, None, *affine, training=True),
        )
    inputs = [tensor for tensor in (x, *affine) if tensor is not None]
    dy = torch.tensor(rng.standard_normal(x.shape))
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, inputs, dy)) for y in pair))
