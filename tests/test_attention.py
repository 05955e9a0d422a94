"""Attention: values worked out by hand, masks, views, batches and scratch memory."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opdeck
from opdeck import registry
from opdeck.cpu import threads

from .conftest import EMULATES, peak_of

LOG_3 = np.log(3)
VALUES = np.array([[[4.0], [8.0]]])


@pytest.fixture
def attention(ops):
    return ops["opdeck.attention"]


def both_passes(op, *arrays, **options):
    y, pullback = op.vjp(*arrays, **options)
    return [y, *(gradient for gradient in pullback(y) if gradient is not None)]


def test_scores_that_differ_by_log_3_weigh_a_quarter_and_three_quarters(attention):
    q, k = np.ones((1, 1, 4)), np.array([[[0] * 4, [LOG_3 / 2] * 4]])
    y, pullback = attention.vjp(q, k, VALUES, np.zeros(2))
    dq, dk, dv, dmask = pullback([[[1.0]]])
    assert_allclose(y, [[[7]]])
    assert_allclose(dv, [[[1 / 4], [3 / 4]]])
    assert_allclose(dmask, [(4 - 7) / 4, (8 - 7) * 3 / 4])
    assert_allclose(dk, [[[-3 / 8] * 4, [3 / 8] * 4]])
    assert_allclose(dq, np.full((1, 1, 4), 3 / 16 * LOG_3))


def test_neighbouring_heads_share_their_keys_and_values(attention):
    y, pullback = attention.vjp(np.ones((4, 1, 1)), np.ones((2, 1, 1)), [[[5.0]], [[6.0]]])
    assert y.ravel().tolist() == [5, 5, 6, 6]
    assert pullback(np.arange(4.0).reshape(4, 1, 1))[2].ravel().tolist() == [0 + 1, 2 + 3]


@pytest.mark.parametrize(("queries", "expected"), [(1, [6]), (2, [4, 6]), (4, [0, 0, 4, 6])])
def test_causal_lets_the_last_query_see_every_key(attention, queries, expected):
    y = attention(np.zeros((1, queries, 1)), np.zeros((1, 2, 1)), VALUES, causal=True)
    assert y.ravel().tolist() == expected


@pytest.mark.parametrize("seen", [True, 0.0])
def test_a_row_that_sees_nothing_gives_zeros_and_no_gradient(attention, rng, seen):
    q, k, v = rng.standard_normal((3, 1, 3, 2))
    mask = np.array([[seen], [False if seen is True else -np.inf], [seen]])
    y, pullback = attention.vjp(q, k, v, mask)
    dy = np.zeros_like(y)
    dy[0, 1] = 1
    *gradients, dmask = pullback(dy)
    assert y[0, 0].all()
    assert not y[0, 1].any()
    assert not np.any(gradients)
    assert dmask is None if seen is True else not dmask.any()


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("hiding", [{"causal": True}, {"mask": [[-np.inf], [0.0], [0.0]]}])
def test_a_nan_in_a_row_that_sees_nothing_reaches_no_gradient(attention, rng, hiding, count):
    (q, dy), (k, v) = rng.standard_normal((2, 1, 3, 2)), rng.standard_normal((2, 1, 2, 2))
    wrt = ("q", "k", "v", *hiding.keys() & {"mask"})
    with threads.forcing(count):
        expected = attention.vjp(q, k, v, **hiding, wrt=wrt)[1](dy)
        q[0, 0] = dy[0, 0] = np.nan
        found = attention.vjp(q, k, v, **hiding, wrt=wrt)[1](dy)
    assert np.isfinite(expected[1]).all()
    for gradient, wanted in zip(found, expected, strict=True):
        assert_array_equal(gradient, wanted)


@pytest.mark.parametrize("queries", [1, 3])
def test_huge_scores_do_not_overflow_and_a_nan_stays_in_its_row(attention, queries):
    q = np.float32([[[1e30]] * queries, [[np.nan]] * queries])
    y = attention(q, np.float32([[[-1], [1]]]), np.float32(VALUES))
    assert_array_equal(y.ravel(), [8] * queries + [np.nan] * queries)


@pytest.mark.parametrize("dtypes", [("f2", "f4"), ("f4", "f2"), ("f4", "f8"), ("f8", "f4")])
def test_a_mask_keeps_a_dtype_of_its_own(attention, dtypes):
    q, mask = np.zeros((1, 3, 1), dtypes[0]), np.array([1, 1], dtypes[1])
    y, pullback = attention.vjp(q, q[:, :2], VALUES.astype(q.dtype), mask)
    assert_array_equal(y, np.full_like(q, 6), strict=True)
    assert_array_equal(pullback(np.ones_like(y))[3], np.array([-3, 3], mask.dtype), strict=True)


def test_a_wide_masks_gradient_is_verified_in_the_precision_of_the_data(rng):
    q, k, v = rng.standard_normal((3, 1, 4, 3), np.float32)
    with registry.verifying():
        *_, dmask = both_passes(opdeck.ops.attention, q, k, v, rng.standard_normal((4, 4)))
    assert dmask.dtype == np.float64


@pytest.mark.parametrize("shape", [(), (130, 1), (2, 1, 1, 1), (2, 130, 125), (2, 1, 130, 125)])
def test_a_masks_gradient_is_summed_where_it_broadcasts(rng, shape):
    q, (k, v) = rng.standard_normal((2, 2, 130, 3)), rng.standard_normal((2, 2, 1, 125, 3))
    with registry.verifying():
        *_, dmask = both_passes(opdeck.ops.attention, q, k, v, rng.standard_normal(shape))
    assert dmask.shape == shape


@pytest.mark.skipif(not EMULATES, reason="the emulator cannot run here")
@pytest.mark.parametrize("room", [1, 200, 600, 2000])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_gpus_chunks_may_end_anywhere(rng, monkeypatch, room, dtype):
    op = registry.get("opdeck.attention", backend="cuda-emulated")
    monkeypatch.setattr("opdeck.gpu.attention._CHUNK_BYTES", room)
    shapes = (2, 4, 3, 2), (2, 2, 5, 2), (2, 2, 5, 1), (4, 1, 5)
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    with registry.verifying():
        assert len(both_passes(op, *arrays, causal=True)) == 5


@pytest.mark.parametrize("queries", [1, 140])
def test_a_sample_has_the_same_bits_alone_and_beside_nan(rng, queries):
    q, k, v = (rng.standard_normal((3, 2, n, 9), np.float32) for n in (queries, 250, 250))
    q[0] = k[2] = np.nan
    with threads.forcing(2):
        together = both_passes(opdeck.ops.attention, q, k, v, causal=True)
    with threads.forcing(7):
        alone = both_passes(opdeck.ops.attention, q[1], k[1], v[1], causal=True)
    for whole, part in zip(together, alone, strict=True):
        assert whole[1].tobytes() == part.tobytes()


@pytest.mark.parametrize("queries", [1, 20])
def test_views_of_a_packed_projection_are_read_in_place(rng, queries):
    q, k, v = rng.standard_normal((4096, 3, 2, 32), np.float32).transpose(1, 2, 0, 3)
    views = q[:, :queries], k[:, ::-1], v, np.broadcast_to(np.arange(4096) > 9, (2, queries, 4096))
    with threads.forcing(1):
        assert peak_of(lambda: opdeck.ops.attention(*views)) < k.nbytes / 2
    copies = [view.copy() for view in views]
    results = (both_passes(opdeck.ops.attention, *arrays) for arrays in (views, copies))
    for from_views, from_copies in zip(*results, strict=True):
        assert_array_equal(from_views, from_copies)


@pytest.mark.parametrize("count", [2, 64])
def test_scratch_stays_within_64_mb_at_16384_keys(count):
    q, k = np.ones((8, 3, 64), np.float32), np.ones((8, 16384, 64), np.float32)
    with threads.forcing(count):
        assert peak_of(lambda: both_passes(opdeck.ops.attention, q, k, k)) < 2 * k.nbytes + 64e6


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"q": (3, 5)}, ValueError, r"q has shape \(3, 5\), but must be \(..., H, L, D\)"),
        ({"k": (2, 6, 4)}, ValueError, r"k has shape \(2, 6, 4\), but must be \(G, S, 5\)"),
        ({"v": (2, 7, 1)}, ValueError, r"v has shape \(2, 7, 1\), but must be \(2, 6, E\)"),
        ({"q": (3, 3, 5)}, ValueError, "k has 2 heads, which must divide the 3 of q"),
        ({"mask": (6, 3)}, ValueError, r"mask has shape \(6, 3\), but must broadcast to \(4, 3, 6"),
        ({"mask": [1] * 6}, TypeError, "mask has dtype int64, but must be boolean or floating"),
        ({"scale": np.inf}, ValueError, "scale is inf, but must be finite"),
    ],
)
def test_bad_arguments_are_named(changed, error, message):
    given = {"q": (4, 3, 5), "k": (2, 6, 5), "v": (2, 6, 1)} | changed
    with pytest.raises(error, match=f"^attention: {message}"):
        opdeck.ops.attention(**{n: np.ones(v) if type(v) is tuple else v for n, v in given.items()})
