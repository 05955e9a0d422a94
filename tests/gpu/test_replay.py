"""Tracing a GPU kernel's Python on placeholders, so that a repeated call can skip it."""

import numpy as np
import pytest

from opdeck.core.arrays import Spec, address_of
from opdeck.gpu.module import CudaModule, Value, stand_in
from opdeck.gpu.replay import trace_of
from opdeck.lowering.common.arrays import scratch
from opdeck.lowering.common.declarations import SOURCES
from opdeck.lowering.common.placeholders import SCRATCH, Address, Clearing

MODULE = CudaModule(SOURCES / "optimisers.cu")
X = Spec((4, 6), np.float32)


def launch(*arguments):
    MODULE.launch("any", *arguments, blocks=1)


def traced(kernel):
    return trace_of(kernel, [X, None], X, {})


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[1],
        lambda x: x[-1][2:],
        lambda x: x[1:3].reshape(-1, 2)[4],
        lambda x: x.ravel()[5:].view(np.uint8)[3:],
        lambda x: x.reshape((2, 12)).view(np.int64)[1],
    ],
)
def test_a_placeholders_view_lies_where_an_arrays_does(view):
    def kernel(x, _, *, out):
        launch(view(x), view(x).shape, view(x).nbytes)

    x, launches = np.zeros(X.shape, X.dtype), []
    token = stand_in.set(launches.append)
    kernel(x, None, out=None)
    stand_in.reset(token)
    (array, *values), (place, *kept) = launches[0].arguments, traced(kernel).steps[0].arguments
    assert place == (0, address_of(array) - address_of(x))
    assert [v.array.tobytes() for v in kept] == [v.array.tobytes() for v in values]


def test_scratch_is_used_again_only_when_no_view_of_it_is_left():
    def kernel(x, _, *, out):
        kept = scratch(x, 100, np.float32)[1:]
        for _ in range(2):
            launch(kept, scratch(x, (2, 3), np.float64), out, 7)
        kept.fill(0)

    trace = traced(kernel)
    first, second, clearing = trace.steps
    assert first == second
    assert first.arguments == [(SCRATCH, 4), (SCRATCH, 512), (1, 0), Value(7)]
    assert (clearing, trace.scratch_bytes) == (Clearing(Address(SCRATCH, 4), 396), 560)


@pytest.mark.parametrize(
    "use",
    [
        *(np.asarray, np.sum, np.exp, bool, address_of),
        lambda x: x + 1,
        lambda x: x == 0,
        lambda x: x.astype(np.float64),
        lambda x: x.fill(1),
        lambda x: x[::2],
        lambda x: x[:, 1],
        lambda x: launch(x, np.ones(3)),
    ],
)
def test_a_kernel_that_does_more_than_launch_is_not_traced(use):
    assert traced(lambda x, _, out: use(x)) is None
