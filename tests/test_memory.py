"""A kernel gets dense arrays and an `out` of its own, unless it is built in and asks otherwise."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opdeck
from opdeck import MismatchError, registry
from opdeck.core.backend import BuiltInBackend
from opdeck.testing import check


def rows_are_dense(array):
    return array.strides[-1] == array.itemsize


@pytest.fixture
def spy(built_in):
    """Give `spy(**terms)`, which returns `maximum` on a kernel that notes what it gets."""

    def declare(**terms):
        @BuiltInBackend("own", device="cpu").kernel("maximum", **terms)
        def _(a, b, *, out):
            declare.got = {"a": a, "b": b, "out": out}
            np.maximum(a, b, out=out)

        return registry.get("maximum", backend="own")

    return declare


@pytest.fixture
def x():
    return np.arange(24.0).reshape(4, 6)


def test_by_default_inputs_are_dense_and_out_is_apart(spy, x):
    maximum = spy()
    maximum(x[::2], 0)
    assert spy.got["a"].flags.c_contiguous
    maximum(x, 5, out=x)
    assert not np.shares_memory(spy.got["out"], x)


@pytest.mark.parametrize("with_out", [False, True])
def test_only_a_view_that_the_kernel_asks_for_is_not_copied(spy, x, with_out):
    maximum = spy(strided={"a": rows_are_dense})
    unaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(float).reshape(x.shape)
    views = [x[::2], x[:, ::2], x.astype(np.int64)[::2], x.astype(">f8")[::2], unaligned[::2]]
    for view in views:
        y = maximum(view, view, out=np.empty(view.shape) if with_out else None)
        assert_array_equal(y, view)
        assert (spy.got["a"] is view) == (view is views[0])
        assert spy.got["b"].flags.c_contiguous


def test_a_kernel_that_works_in_place_gets_out_itself(spy, x):
    maximum, expected = spy(in_place=True), np.maximum(x, 5)
    out = x[...]
    assert maximum(x, 5, out=out) is spy.got["out"] is out
    assert_array_equal(x, expected)


@pytest.mark.parametrize(
    "arguments",
    [
        lambda x: (x[:-1], 0, x[1:]),
        lambda x: (x, x[-1], x),
        lambda x: (x[:, ::2], 0, x[:, ::2]),
    ],
    ids=["shifted", "broadcast", "strided"],
)
def test_any_other_overlap_still_gets_a_temporary(spy, x, arguments):
    a, b, out = arguments(x)
    expected = np.maximum(a, b)
    assert_array_equal(spy(in_place=True)(a, b, out=out), expected)
    assert not np.shares_memory(spy.got["out"], x)


def test_a_plugins_kernel_beside_it_keeps_its_guarantees(spy, x):
    spy(strided={"a": rows_are_dense}, in_place=True)
    seen = []

    @opdeck.Backend("plain", device="cpu", api=2).kernel("maximum")
    def _(a, b, *, out):
        seen.append((a.flags.c_contiguous, np.shares_memory(a, out)))
        out[...] = a

    with registry.prefer("own"), registry.prefer("plain"):
        opdeck.ops.maximum(x[::2], 0)
        opdeck.ops.maximum(x, 0, out=x)
    assert seen == [(True, False)] * 2


def read_as_dense(x, *, out):
    # Right for a dense x, but any other is read in the wrong order.
    np.maximum(x if x.flags.c_contiguous else x[::-1], 0, out=out)


def clear_first(x, *, out):
    out.fill(0)
    np.maximum(x, out, out=out)


@pytest.mark.parametrize(
    ("kernel", "terms", "fault"),
    [
        (read_as_dense, {"strided": {"x": lambda _: True}}, "with inputs that are strided"),
        (clear_first, {"in_place": True}, "the bits change with out=x"),
    ],
)
def test_the_kit_holds_a_kernel_to_what_it_asks_for(built_in, kernel, terms, fault):
    backend = BuiltInBackend("own", device="cpu")
    backend.kernel("relu")(kernel)
    assert check("relu", "own").passed
    backend.kernel("relu", **terms)(lambda x, *, out: np.maximum(x, 0, out=out))
    assert check("relu", "own").passed
    backend.kernel("relu", **terms)(kernel)
    with pytest.raises(MismatchError, match=fault):
        check("relu", "own")
