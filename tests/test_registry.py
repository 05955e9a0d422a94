"""The registry's calls: finding ops, choosing kernels, gradients and modes."""

import asyncio
import copy
import inspect
import pickle
import pydoc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opdeck
from opdeck import DispatchError, MismatchError, UnknownNameError, registry
from opdeck.ops import max_pool, max_unpool, roi_max_pool

from .conftest import BUILT_IN

X = np.array([[[1.0, 9.0, 2.0, 3.0]]])


@pytest.fixture
def sevens(catalogues):
    """A back end whose `max_pool` can be told by its wrong answer, and takes only pairs."""
    backend = opdeck.Backend("sevens", device="cpu", api=1)

    @backend.kernel("max_pool")
    def _(x, *, out, kernel_size, **options):
        if kernel_size != (2,):
            raise opdeck.Decline("only pairs")
        out[...] = 7

    return backend


def first_maximum(op=max_pool, size=2):
    return op(X, kernel_size=size)[0, 0, 0]


# Finding ops


@pytest.mark.parametrize("name", BUILT_IN)
def test_opdeck_ops_holds_the_registrys_own_objects(name):
    assert getattr(opdeck.ops, name) is registry.get(name)


def test_names_are_sorted_and_include_backward_ops():
    names = registry.names()
    assert names == sorted(set(names))
    assert {*BUILT_IN, "max_pool_backward"} <= set(names)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (["maxpool"], UnknownNameError, "^there is no op 'maxpool'; did you mean max_pool"),
        (["qqq"], UnknownNameError, "`opdeck list` shows them all"),
        (["max_pool", None, "cyton"], UnknownNameError, "no back end 'cyton'; did you mean cython"),
        (["max_pool", "gpu"], ValueError, "device is 'gpu', but must be 'cpu' or 'cuda'"),
        (["max_pool", "cuda", "cython"], ValueError, "device is 'cuda', but cython is for cpu"),
        ([max_pool], TypeError, "must be a string"),
    ],
)
def test_get_refuses_what_it_cannot_find(arguments, error, message):
    with pytest.raises(error, match=message):
        registry.get(*arguments)


WINDOW = "kernel_size, stride=None, padding=0"
REGION = "x, boxes, batch_indices=None, *, output_size, spatial_scale=1.0"
ALIGN = f"{REGION}, sampling_ratio=None, aligned=False"
SIGNATURES = {
    "roi_max_align": f"{ALIGN}, fill=0.0, box_format='xyxy'",
    "roi_average_align": f"{ALIGN}, box_format='xyxy'",
    "roi_max_pool": f"{REGION}, inclusive=False, fill=0.0, box_format='xyxy'",
    "roi_average_pool": f"{REGION}, inclusive=False, box_format='xyxy'",
    "max_pool": f"x, *, {WINDOW}, dilation=1, ceil_mode=False, return_indices=False",
    "average_pool": f"x, *, {WINDOW}, dilation=1, ceil_mode=False, count_include_pad=True",
    "max_unpool": "x, indices, *, output_size",
    "unpool": f"x, *, {WINDOW}, output_size=None",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures_are_the_published_ones(name):
    parameters = inspect.signature(registry.get(name)).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == f"({SIGNATURES[name]}, channels_last=False)"


def test_help_shows_the_signature_and_the_docstring():
    page = pydoc.render_doc(max_pool, renderer=pydoc.plaintext)
    for part in ("max_pool(", "kernel_size: ", "Take the largest value of each window."):
        assert part in page


@pytest.mark.parametrize("name", ["max_pool", "max_pool_backward"])
def test_an_op_pickles_and_copies_by_name(name):
    op = registry.get(name)
    assert pickle.loads(pickle.dumps(op)) is copy.deepcopy(op) is op
    assert b"opdeck.core" not in pickle.dumps(op)


def test_a_pickled_op_keeps_its_pin(sevens):
    assert (
        first_maximum(pickle.loads(pickle.dumps(registry.get("max_pool", backend="sevens")))) == 7
    )


def test_arrays_can_be_given_by_name_in_any_order():
    y = max_unpool(indices=[[[1]]], output_size=2, x=[[[5.0]]])
    assert_array_equal(y, [[[0, 5]]])


# Choosing a kernel


def test_a_plugins_kernel_runs_only_when_asked_for(sevens):
    assert first_maximum() == first_maximum(registry.get("max_pool", device="cpu")) == 9
    assert first_maximum(registry.get("max_pool", backend="sevens")) == 7
    with registry.prefer("sevens"):
        assert first_maximum() == 7
        assert first_maximum(registry.get("max_pool", backend="cython")) == 9
    assert first_maximum() == 9


def test_a_preferred_back_end_passes_on_what_it_declines_or_lacks(sevens):
    with registry.prefer("sevens"):
        assert first_maximum(size=3) == 9
        assert first_maximum(opdeck.ops.average_pool) == 5


@pytest.mark.parametrize(
    ("name", "message"),
    [("max_pool", "sevens declined: only pairs"), ("unpool", "sevens, but it has no kernel")],
)
def test_a_pinned_back_end_that_cannot_run_is_an_error(sevens, name, message):
    with pytest.raises(DispatchError, match=f"^{name}.*{message}"):
        first_maximum(registry.get(name, backend="sevens"), size=3)


def test_a_built_in_op_never_falls_back_to_its_reference(catalogues, monkeypatch):
    monkeypatch.delitem(opdeck.cpu.builds.backend._kernels, "max_pool")
    opdeck.core.backend.backends.changed()
    with pytest.raises(DispatchError, match=r"^max_pool: no cpu kernel"):
        first_maximum()


def test_the_innermost_preference_wins_until_its_block_ends(sevens):
    with registry.prefer("sevens"):
        with pytest.raises(ZeroDivisionError), registry.prefer("reference"):
            1 / (first_maximum().item() - 9)
        assert first_maximum() == 7


def test_preferring_an_unknown_back_end_fails_at_once():
    with pytest.raises(UnknownNameError, match="did you mean reference"):
        registry.prefer("refrence")


def test_a_preference_stays_in_its_thread(sevens):
    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()  # Started first, as a thread may inherit its maker's context.
        with registry.prefer("sevens"):
            assert (first_maximum(), other.submit(first_maximum).result()) == (7, 9)


def test_a_preference_stays_in_its_task(sevens):
    async def call_within(context, barrier):
        with context:
            await barrier.wait()
            result = first_maximum()
            await barrier.wait()
        return result

    async def both():
        contexts, barrier = (registry.prefer("sevens"), nullcontext()), asyncio.Barrier(2)
        return await asyncio.gather(*(call_within(context, barrier) for context in contexts))

    assert asyncio.run(both()) == [7, 9]


@pytest.mark.parametrize(
    ("preferred", "size", "chosen", "other", "reason"),
    [
        (None, 2, "cython", "sevens", "it runs only through backend= or registry.prefer"),
        ("sevens", 2, "sevens", "cython", "sevens comes first"),
        ("sevens", 3, "cython", "sevens", "it declined: only pairs"),
    ],
)
def test_explain_gives_the_kernel_and_the_reasons(sevens, preferred, size, chosen, other, reason):
    with registry.prefer(preferred) if preferred else nullcontext():
        explanation = registry.explain("max_pool", X, kernel_size=size)
    assert (explanation.backend, explanation.reasons[other]) == (chosen, reason)
    assert f"max_pool runs on {chosen}\n" in str(explanation)
    assert f"not {other}: {reason}" in str(explanation)


def test_explain_checks_its_call_and_writes_nothing():
    out = np.zeros((1, 1, 2))
    assert registry.explain("max_pool", X, kernel_size=2, out=out).backend == "cython"
    assert not out.any()
    with pytest.raises(ValueError, match=r"^max_pool: kernel_size is 0"):
        registry.explain("max_pool", X, kernel_size=0)


def test_verifying_raises_on_a_mismatch_within_its_block_only(sevens):
    wrong = registry.get("max_pool", backend="sevens")
    assert first_maximum(wrong) == 7
    message = r"^max_pool on sevens: the result is 7.0 at \[0, 0, 0\], but the reference gives 9.0"
    with registry.verifying():
        assert first_maximum() == 9
        with pytest.raises(MismatchError, match=message):
            first_maximum(wrong)
    assert first_maximum(wrong) == 7


def test_unchecked_keeps_the_checks_on_the_cpu():
    with registry.unchecked(), pytest.raises(IndexError, match=r"^max_unpool: indices"):
        max_unpool(X, [[[0, 1, 2, 9]]], output_size=4)


# Gradients


def test_a_pullback_returns_a_tuple_and_can_be_called_again():
    y, pullback = max_pool.vjp(X, kernel_size=2)
    assert_array_equal(y, [[[9, 3]]])
    assert isinstance(pullback(y), tuple)
    assert_array_equal(pullback([[[1, 2]]]), [[[[0, 1, 0, 2]]]])
    assert_array_equal(pullback([[[3, 4]]]), [[[[0, 3, 0, 4]]]])


def test_a_pullback_refers_to_the_inputs_without_copying_them():
    x = X[None].copy()
    y, pullback = roi_max_pool.vjp(x, [[0, 0, 4, 1]], output_size=1)
    x[..., 3] = 99
    assert_array_equal(pullback(np.ones_like(y))[0].ravel(), [0, 0, 0, 1])


@pytest.mark.parametrize("holder", [list, np.array])
def test_a_pullback_keeps_the_options_of_its_own_call(holder):
    size, pads = holder([3]), holder([0, 2])
    y, pullback = opdeck.ops.average_pool.vjp(X, kernel_size=size, stride=3, padding=(pads,))
    size[0], pads[:] = 2, [1, 0]
    assert_array_equal(pullback(np.full_like(y, 3))[0], np.ones_like(X))


def test_a_pullback_keeps_its_list_of_arrays():
    sequences = [np.ones((2, 1)), np.ones((1, 1))]
    y, pullback = opdeck.ops.transpose_sequence.vjp(sequences)
    sequences.clear()
    assert [gradient.shape for gradient in pullback(y)[0]] == [(2, 1), (1, 1)]


def test_a_pullback_copies_values_but_not_identities_or_what_refuses(catalogues):
    sentinel, view, seen = object(), memoryview(b"a"), []

    @opdeck.op(outputs=lambda x: x)
    def same(x, *, settings):
        return x

    @same.backward(wrt="x")
    def same_backward(dy, x, *, settings):
        seen.append(settings)
        return dy

    settings = {"axes": {1}, "marks": [sentinel, view]}
    y, pullback = same.vjp(X, settings=settings)
    settings["axes"].add(2)
    pullback(y)
    assert seen == [{"axes": {1}, "marks": [sentinel, view]}]


def test_a_pullback_runs_on_its_ops_back_end(sevens):
    sevens.kernel("average_pool")(lambda x, *, out, **_: out.fill(7))
    sevens.kernel("average_pool_backward")(lambda dy, x, *, out, **_: out.fill(8))
    y, pullback = registry.get("average_pool", backend="sevens").vjp(X, kernel_size=2)
    assert_array_equal(pullback(y), 8)


@pytest.mark.parametrize(
    ("gradients", "error", "message"),
    [
        ([X], ValueError, r"dy has shape \(1, 1, 4\), but the result has shape \(1, 1, 2\)"),
        ([X, X], TypeError, "got 2 gradients, but needs 1"),
        ([X * 1j], TypeError, "dy has dtype complex128"),
        ([None], TypeError, "dy "),
    ],
)
def test_a_pullback_refuses_unfit_gradients(gradients, error, message):
    _, pullback = max_pool.vjp(X, kernel_size=2)
    with pytest.raises(error, match=f"^max_pool_backward: {message}"):
        pullback(*gradients)


def test_wrt_must_name_a_differentiable_argument():
    with pytest.raises(ValueError, match=r"^roi_max_pool: wrt names 'boxes'.* only for x"):
        roi_max_pool.vjp(X[None], [[0, 0, 4, 1]], output_size=1, wrt="boxes")


# Reusing the plan of an earlier call


@pytest.mark.parametrize("alike", [1.0, True, (1.0,), np.float64(1)])
def test_an_option_is_not_let_through_for_equalling_a_good_one(alike):
    assert first_maximum(size=1) == first_maximum(size=(1,)) == 1
    with pytest.raises(TypeError, match=r"^max_pool: kernel_size"):
        first_maximum(size=alike)


def test_numpy_options_with_the_same_bytes_are_told_apart():
    x, outside, one = X[None], np.array([[9.0, 9, 12, 12]]), np.float32(1)
    fills = (one, one.view(np.int32), one)
    found = [roi_max_pool(x, outside, output_size=1, fill=fill).item() for fill in fills]
    assert found == [1, 0x3F800000, 1]


def test_a_call_that_differs_only_in_shapes_is_checked_and_sized_anew():
    x, boxes = np.arange(32.0).reshape(2, 1, 4, 4), np.tile([0.0, 0, 2, 2], (4, 1))
    images = np.array([1, 0, 1, 2])
    for count in (2, 3, 0, 1):
        y = roi_max_pool(x, boxes[:count], images[:count], output_size=1)
        assert y.ravel().tolist() == [21, 5, 21][:count]
    with pytest.raises(ValueError, match=r"^roi_max_pool: batch_indices has shape \(2,\)"):
        roi_max_pool(x, boxes[:3], images[:2], output_size=1)
    with pytest.raises(IndexError, match=r"^roi_max_pool: batch_indices\[3\] is 2"):
        roi_max_pool(x, boxes, images, output_size=1)


def test_new_shapes_take_neither_the_layout_nor_the_options_of_an_earlier_call():
    size = [2]
    max_pool(np.ones((2, 3, 4)), kernel_size=size)
    size[0] = 1
    assert max_pool(np.ones((2, 3, 6)), kernel_size=[2]).shape == (2, 3, 3)
    view = np.arange(48.0).reshape(2, 8, 3).swapaxes(1, 2)
    assert_array_equal(max_pool(view, kernel_size=[2]), view[..., 1::2])
    for length, lr in [(2, 1.0), (3, 5.0)]:
        opdeck.ops.sgd(param := np.zeros(length), np.ones(length), lr=lr)
        assert param.tolist() == [-lr] * length


def test_the_sign_of_a_zero_option_is_kept():
    x, outside = X[None], np.array([[9.0, 9, 12, 12]])
    signs = [
        np.signbit(roi_max_pool(x, outside, output_size=1, fill=f)).item() for f in (0.0, -0.0)
    ]
    assert signs == [False, True]


def test_an_option_that_is_changed_later_spoils_no_other_call(catalogues):
    @opdeck.op(outputs=lambda x: x)
    def weigh(x, *, weights):
        return x * weights

    weights = [2]
    assert_array_equal(weigh(X, weights=weights), 2 * X)
    weights[0] = 3
    assert_array_equal(weigh(X, weights=[2]), 2 * X)


def test_a_new_kernel_is_used_by_the_next_call(sevens):
    with registry.prefer("sevens"):
        assert first_maximum(opdeck.ops.average_pool) == 5
        sevens.kernel("average_pool")(lambda x, *, out, **_: out.fill(7))
        assert first_maximum(opdeck.ops.average_pool) == 7


def test_a_stream_of_new_shapes_evicts_the_unused_plans_and_no_others(catalogues):
    planned = []

    @opdeck.op(outputs=lambda x: x, check=lambda x: planned.append(x.size))
    def double(x):
        return 2 * x

    double(np.ones(1))
    for size in range(3, 1100):
        assert double(np.ones(size)).sum() == 2 * size
        if size % 100 == 3:
            double(np.ones(2))
    double(np.ones(1))
    assert (planned.count(1), planned.count(2)) == (2, 1)


def test_a_kernel_never_gets_its_callers_list(catalogues):
    @opdeck.op(outputs=lambda xs: xs[-1], lists="xs")
    def last(xs):
        return xs[-1]

    @opdeck.Backend("popping", device="cpu", api=1).kernel("last")
    def _(xs, *, out):
        out[...] = xs.pop()

    xs = [np.zeros(1), np.ones(1)]
    assert [last(xs).item() for _ in range(3)] == [1, 1, 1]
