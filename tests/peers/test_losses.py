"""Parity of the losses with PyTorch and Chainer."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional

from opdeck import huffman_tree

from .conftest import assert_parity
from .legacy import chainer, functions
from .oracles import by_chainer, by_torch

pytestmark = pytest.mark.filterwarnings("ignore:::chainer")
any_axis = pytest.mark.parametrize("axis", [0, 1, -1])
CHAINERS = {"none": "no", "sum": "sum", "mean": "mean"}


@any_axis
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax(ops, rng, name, axis):
    x = 3 * rng.standard_normal((3, 19, 5))
    assert_parity(ops[name], by_torch(getattr(functional, name), dim=axis), x, axis=axis)
    assert_parity(ops[name], by_chainer(getattr(functions, name), axis=axis), x, axis=axis)


@any_axis
def test_entropy(ops, rng, axis):
    peer = by_torch(lambda p: torch.special.entr(p).sum(axis))
    assert_parity(ops.entropy, peer, rng.random((3, 19, 5)), axis=axis)


@pytest.mark.parametrize("rest", [(), (3, 5)])
@pytest.mark.parametrize(
    ("library", "ours", "theirs"),
    [
        *(("PyTorch", name, name) for name in ("none", "sum")),
        ("PyTorch", "weighted_mean", "mean"),
        ("Chainer", "none", "no"),
        ("Chainer", "mean", "mean"),
    ],
)
def test_cross_entropy(ops, rng, library, ours, theirs, rest):
    logits, labels = rng.standard_normal((9, 4, *rest)), rng.integers(-1, 4, (9, *rest))
    weight = rng.uniform(0.5, 2, 4)
    if library == "PyTorch":
        tensors = map(torch.from_numpy, (labels, weight))
        peer = by_torch(functional.cross_entropy, *tensors, ignore_index=-1, reduction=theirs)
    else:
        function = functions.softmax_cross_entropy
        peer = by_chainer(function, labels, class_weight=weight, reduce=theirs)
    assert_parity(ops.softmax_cross_entropy, peer, logits, labels, weight, reduction=ours)


@pytest.mark.parametrize("rest", [(), (3, 5)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize(("soft", "smoothing"), [(False, 0.1), (False, 1), (True, 0), (True, 0.3)])
def test_cross_entropy_with_soft_targets(ops, rng, soft, smoothing, reduction, weighted, rest):
    logits = rng.standard_normal((9, 11, *rest))
    labels = rng.random(logits.shape) if soft else rng.integers(-1, 11, (9, *rest))
    arrays = (labels, rng.uniform(0.5, 2, 11)) if weighted else (labels,)
    options = {"ignore_index": -1, "reduction": reduction, "label_smoothing": smoothing}
    peer = by_torch(functional.cross_entropy, *map(torch.from_numpy, arrays), **options)
    if reduction == "mean" and not soft:
        options["reduction"] = "weighted_mean"
    assert_parity(ops.softmax_cross_entropy, peer, logits, *arrays, **options)


def torch_ctc(*targets, **options):
    tensors = list(map(torch.from_numpy, targets))
    return by_torch(lambda x: functional.ctc_loss(x.log_softmax(2), *tensors, **options))


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_ctc_is_pytorchs(ops, rng, reduction):
    logits, labels = rng.standard_normal((30, 4, 6)), rng.integers(0, 5, (4, 9))
    targets = labels, np.array([30, 17, 4, 5]), np.array([9, 4, 9, 0])
    options = {"blank": 5, "reduction": reduction, "zero_infinity": True}
    assert_parity(ops.ctc_loss, torch_ctc(*targets, **options), logits, *targets, **options)


def test_ctc_of_joined_labels_is_pytorchs(ops, rng):
    logits = rng.standard_normal((30, 4, 6))
    targets = rng.integers(1, 6, 22), np.array([30, 17, 4, 5]), np.array([9, 4, 9, 0])
    options = {"reduction": "none", "zero_infinity": True}
    assert_parity(ops.ctc_loss, torch_ctc(*targets, **options), logits, *targets, **options)


def test_ctc_in_float32_at_5000_steps_is_pytorchs_in_float64(kernels, rng):
    logits = rng.standard_normal((5000, 1, 29), np.float32)
    targets = rng.integers(1, 29, (1, 60)), np.array([5000]), np.array([60])
    loss, pullback = kernels.ctc_loss.vjp(logits, *targets)
    expected, dlogits = torch_ctc(*targets, reduction="sum")(np.array(1.0), np.float64(logits))
    assert_allclose(loss, expected, rtol=1e-6)
    assert_allclose(pullback(1)[0], dlogits, atol=1e-5)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_ctc_is_chainers(ops, rng, reduction):
    logits = rng.standard_normal((12, 3, 6))
    labels, *lengths = map(np.int32, (rng.integers(1, 6, (3, 4)), [12, 9, 7], [4, 2, 3]))

    def chainers(x):
        frames, ctc = functions.separate(x), functions.connectionist_temporal_classification
        return ctc(frames, labels, 0, *lengths, reduce=CHAINERS[reduction])

    assert_parity(ops.ctc_loss, by_chainer(chainers), logits, labels, *lengths, reduction=reduction)


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_negative_sampling(ops, rng, reduction):
    x, weight = rng.standard_normal((2, 7, 19))
    samples = np.int32(rng.integers(0, 7, (7, 4)))
    samples[2, 0] = -1

    def chainers(x, weight):
        options = {"sample_size": 3, "reduce": CHAINERS[reduction]}
        return functions.negative_sampling(x, samples[:, 0], weight, lambda _: samples, **options)

    def peer(dy, *_):
        return by_chainer(chainers)(dy, x, weight)

    assert_parity(ops.negative_sampling, peer, x, samples, weight, reduction=reduction)


def test_hierarchical_softmax_and_its_tree(ops, rng):
    counts, link = [3, 1, 4, 15, 9, 26, 5], chainer.links.BinaryHierarchicalSoftmax
    function = link(5, link.create_huffman_tree(dict(enumerate(counts))), dtype=np.float64)._func
    tree = function.paths, function.codes, function.begins
    assert (np.diff(huffman_tree(counts)[2]) == np.diff(function.begins)).all()

    x, weight = rng.standard_normal((9, 5)), rng.standard_normal((6, 5))
    labels = np.int32(rng.integers(0, 7, 9))
    peer = by_chainer(lambda x, weight: function(x, labels, weight))
    assert_parity(
        ops.hierarchical_softmax, lambda dy, *_: peer(dy, x, weight), x, labels, weight, *tree
    )
