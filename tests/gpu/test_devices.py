"""How the core treats arrays on a card, shown on a stand-in for CuPy."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opdeck
from opdeck import DispatchError, registry
from opdeck.cli import doctor

from .fake_cupy import Foreign, OnCard, fake_cupy

X = np.array([[[1.0, 9.0, 2.0, 3.0]]])


@pytest.fixture
def cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", fake_cupy())
    return sys.modules["cupy"]


@pytest.fixture
def swap(catalogues, cupy):
    """An op that updates both its arguments."""

    @opdeck.op(outputs=lambda: None, mutates=("a", "b"))
    def swap(a, b):
        raise NotImplementedError

    @opdeck.Backend("swapping", device="cuda", api=1).kernel("swap")
    def _(a, b, *, out):
        a.host[...], b.host[...] = b.host.copy(), a.host.copy()

    return swap


@pytest.fixture
def add(catalogues, cupy):
    """An op with a kernel for the stand-in, and a check of values."""

    def not_negative(b):
        if getattr(b, "host", b).min() < 0:
            raise ValueError("b is negative")

    @opdeck.op(outputs=lambda a: a, check_values=not_negative)
    def add(a, b):
        return a + b

    @opdeck.Backend("card", device="cuda", api=1).kernel("add")
    def _(a, b, *, out):
        assert a.device.id == b.device.id == out.device.id
        assert all(array.host.flags.aligned for array in (a, b, out))
        assert not np.shares_memory(a.host, out.host)
        np.add(a.host, b.host, out=out.host)

    return add


def test_a_call_runs_where_its_arrays_are_and_lists_follow_them(add):
    y = add(OnCard([1.0, 2.0], card=1), [10, 20])
    assert (y.host.tolist(), y.device.id) == ([11, 22], 1)
    assert_array_equal(add(np.ones(2), [10, 20]), np.array([11.0, 21.0]), strict=True)
    assert registry.get("add", device="cuda")([1], [2]).host.tolist() == [3]


@pytest.mark.parametrize(
    ("pin", "a", "b", "out", "message"),
    [
        (None, X, OnCard(X), None, "a is on cpu, b is on cuda:0, but all .* on one device"),
        (None, OnCard(X), OnCard(X, 1), None, "a is on cuda:0, b is on cuda:1"),
        (None, X, X, OnCard(X), "out is on cuda:0, but the inputs are on cpu"),
        ("cuda", X, X, None, "a is on cpu, but the op is pinned to cuda"),
        ("cpu", OnCard(X), OnCard(X), None, "a is on cuda:0, but the op is pinned to cpu"),
    ],
)
def test_data_never_moves_between_devices(add, pin, a, b, out, message):
    with pytest.raises(ValueError, match=f"^add: {message}"):
        registry.get("add", device=pin)(a, b, out=out)


def test_an_op_without_a_gpu_kernel_does_not_fall_back_to_the_cpu(catalogues, cupy):
    @opdeck.op(outputs=lambda x: x)
    def double(x):
        return 2 * x

    with pytest.raises(DispatchError, match=r"^double: no cuda kernel"):
        double(OnCard(X))
    explanation = registry.explain("double", OnCard(X))
    assert explanation.backend is None
    assert explanation.reasons["reference"] == "it takes cpu arrays, and these are on cuda"


def test_unchecked_skips_the_checks_of_values_on_a_gpu(add):
    with registry.unchecked():
        assert add(OnCard([1.0]), [-3]).host.tolist() == [-2]
    with pytest.raises(ValueError, match=r"^add: b is negative"):
        add(OnCard([1.0]), [-3])


def test_a_numpy_scalar_goes_to_the_card_of_the_arrays_beside_it(add):
    y = add(OnCard(np.float16([1]), card=1), np.float32(2))
    assert (y.host.tolist(), y.dtype, y.device.id) == ([3], np.float32, 1)


def test_a_pullback_takes_a_numpy_scalar(catalogues, cupy):
    @opdeck.op(outputs=lambda x: x)
    def double(x):
        raise NotImplementedError

    @double.backward(wrt="x")
    def double_backward(dy, x):
        raise NotImplementedError

    backend = opdeck.Backend("card", device="cuda", api=1)
    for name in ("double", "double_backward"):
        backend.kernel(name)(lambda first, *_, out: np.multiply(first.host, 2, out=out.host))
    (dx,) = double.vjp(OnCard(1.0, card=1))[1](np.float32(3))
    assert (dx.host.tolist(), dx.device.id) == (6, 1)


def test_out_may_overlap_an_input_that_has_another_owner(add):
    memory = np.arange(5.0)
    add(Foreign(memory[:-1]), [1] * 4, out=Foreign(memory[1:]))
    assert memory.tolist() == [0, 1, 2, 3, 4]
    add(Foreign(memory[::-1]), [0] * 5, out=Foreign(memory))
    assert memory.tolist() == [4, 3, 2, 1, 0]


def test_updated_arguments_may_interleave_but_not_share_an_element(swap):
    memory = np.arange(4.0)
    swap(OnCard(memory[::2]), OnCard(memory[1::2]))
    for _ in range(2):  # The second call has a plan.
        with pytest.raises(ValueError, match="a and b share memory"):
            swap(OnCard(memory[:3]), OnCard(memory[1:]))
    assert memory.tolist() == [1, 0, 3, 2]


@pytest.mark.parametrize(("offset", "stride"), [(1, 8), (0, 12)])
def test_a_misaligned_view_is_copied_to_be_read_and_refused_to_be_written(add, offset, stride):
    crooked = np.ndarray(3, np.float64, np.zeros(40, np.uint8), offset, (stride,))
    crooked[...] = 1, 2, 3
    ones = OnCard(np.ones(3))
    add(ones, ones)  # Its plan must not be used.
    assert add(OnCard(crooked), ones).host.tolist() == [2, 3, 4]
    with pytest.raises(ValueError, match="out is written to, so its elements must be aligned"):
        add(ones, ones, out=OnCard(crooked))


def test_another_library_is_made_to_wait_for_what_is_written_to_its_arrays(
    add, swap, cupy, monkeypatch
):
    a, b = Foreign(np.ones(2)), Foreign(np.ones(2))
    add(a, b)
    assert not cupy.log
    add(a, [1, 1], out=b)
    assert cupy.log == ["wait"]

    library = SimpleNamespace(from_dlpack=lambda _: cupy.log.append("exchange"))
    monkeypatch.setitem(sys.modules, Foreign.__module__.partition(".")[0], library)
    swap(a, b)
    assert cupy.log == ["wait", "exchange", "exchange"]


def test_16_bit_optimiser_state_is_refused_even_unchecked(cupy):
    param, grad, state = (OnCard(np.ones(2, np.float16)) for _ in range(3))
    with registry.unchecked(), pytest.raises(TypeError, match="state must be float32 or float64"):
        opdeck.ops.adagrad(param, grad, state, lr=0.1)


@pytest.mark.parametrize(("version", "status"), [("14.1.1", "note"), ("14.10.0a1", "ok")])
def test_doctor_warns_of_a_cupy_that_does_not_cache_kernels(cupy, monkeypatch, version, status):
    cupy.__version__ = version
    monkeypatch.setattr(doctor, "max_pool", lambda *_, **__: SimpleNamespace(get=list))
    assert doctor._gpu().status == status
