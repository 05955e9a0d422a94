"""`compat.autograd`, held to each op's own `vjp` and to arithmetic."""

import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import autograd.numpy as anp
import numpy as np
import pytest
from autograd import grad, make_jvp, make_vjp
from autograd.builtins import tuple as traced_tuple

from opdeck import ops, registry
from opdeck.compat.autograd import wrap
from opdeck.core.autodiff import floating_outputs
from opdeck.core.tree import leaves
from opdeck.testing.cases import fresh

from .adapted import OPS, assert_same, by_pullback, declare_blend, samples

A, B = np.array([1.0, 5.0]), np.array([3.0, 2.0])
BOXES = np.array([[0.0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 6, 6]])


def assert_matches_pullback(op, sample):
    expected, after, incoming, gradients = by_pullback(op, sample)
    arguments = fresh(op._definition, sample)

    def floats(moving):
        return traced_tuple(leaves(floating_outputs(wrap(op)(**arguments | dict(moving.items())))))

    if gradients:
        pullback, result = make_vjp(floats)({name: sample[name] for name in gradients})
        assert_same(result, floating_outputs(expected))
        assert_same([*map(pullback(tuple(leaves(incoming))).get, gradients)], [*gradients.values()])
    else:
        assert_same(wrap(op)(**arguments), expected)
    for name in op._definition.mutates:
        assert_same(arguments.get(name), after.get(name))


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_every_sample_has_the_ops_own_results_gradients_and_updates(op):
    for sample in samples(op):
        assert_matches_pullback(op, sample)


def test_a_plugins_op_gets_one_backward_call_for_just_what_is_traced(catalogues):
    blend, calls = declare_blend()

    def loss(a, gain, offset):
        total, largest, squares = wrap("blend")([a, B], gain, offset=offset)
        assert_same(largest, np.array([1, 0]))  # A plain array, which can index.
        return anp.sum(total) + anp.sum(squares[0])

    assert_same(grad(loss, (0, 1))(A, 2.0, None), (2 + 2 * A, np.array(11.0)))
    assert grad(loss, 2)(A, 2.0, 7.0) == 2
    assert calls == ["forward", {"parts", "gain"}, "forward", {"offset"}]
    assert_same(grad(lambda parts: wrap(blend)(parts, 3.0)[0][0])([A, B]), [np.array([3.0, 0])] * 2)


def test_the_gradients_of_branches_and_of_a_repeated_argument_add_up():
    relu, matmul = wrap("relu"), wrap(ops.matmul)
    assert_same(grad(lambda x: anp.sum(x + relu(x - 2)))(A), np.array([1.0, 2.0]))
    assert_same(grad(lambda x: matmul(x, x))(A), 2 * A)


def test_a_list_of_traced_numbers_stands_for_an_array():
    assert grad(lambda x: anp.sum(wrap("relu")([[x, -x], [3 * x, 1]])))(2.0) == 4
    assert grad(lambda row: anp.sum(wrap("relu")(row)))([2.0, -1.0]) == [1, 0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_gradient_has_its_arguments_dtype(dtype):
    pytest.importorskip("ml_dtypes")
    x = np.array([-1, 2], dtype)
    pullback, y = make_vjp(lambda x: wrap("maximum")(x, 0.0))(x)
    assert_same((y, pullback(np.full(2, 3.0))), (np.array([0, 2], dtype), np.array([0, 3], dtype)))


def test_nms_chooses_among_traced_scores():
    def loss(scores):
        return anp.sum(scores[wrap("nms")(BOXES, scores, iou_threshold=0.5)])

    assert_same(grad(loss)(np.array([0.1, 0.9, 0.5])), np.array([0.0, 1, 1]))


def test_a_traced_boolean_mask_is_a_constant():
    def loss(v, mask):
        return anp.sum(wrap("attention")(np.ones((1, 1, 1)), np.ones((1, 2, 1)), v, mask))

    dv, _ = grad(loss, (0, 1))(np.ones((1, 2, 1)), np.array([False, True]))
    assert dv.ravel().tolist() == [0, 1]


def test_boxes_are_constants():
    def loss(x, boxes):
        return anp.sum(wrap("roi_average_align")(x, boxes, output_size=1))

    dx, dboxes = grad(loss, (0, 1))(np.arange(64.0).reshape(1, 1, 8, 8), BOXES)
    assert dx.sum() == pytest.approx(3)
    assert not dboxes.any()


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: grad(grad(wrap("tanh")))(1.0), NotImplementedError, "tanh: .* second derivative"),
        (
            lambda: grad(lambda a: grad(lambda x: a * wrap("tanh")(x))(1.0))(1.0),
            NotImplementedError,
            "tanh: .* second derivative",
        ),
        (lambda: make_jvp(wrap("tanh"))(A)(B), NotImplementedError, "tanh: .* forward-mode"),
        (
            lambda: grad(lambda a: anp.sum(wrap("box_iou")(a, BOXES)))(BOXES),
            TypeError,
            "box_iou: it has no gradient",
        ),
        (lambda: make_vjp(lambda x: wrap("sgd")(x, B))(A), TypeError, "sgd: param is updated"),
        (lambda: make_vjp(lambda x: wrap("relu")(x, out=B))(A), TypeError, "relu: out cannot"),
        (lambda: make_vjp(wrap("matmul"))(A, BOXES), ValueError, "^matmul: "),
        (lambda: make_vjp(wrap("matmul"))(A), TypeError, "matmul: the array b is missing"),
        (lambda: make_vjp(wrap("pad_sequence"))(A), TypeError, "must be a list of arrays"),
        (lambda: wrap(np.tanh), TypeError, "takes an op or an op's name"),
        (lambda: wrap("tanhh"), KeyError, "tanhh"),
    ],
)
def test_what_cannot_be_done_is_explained(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


def test_a_wrapped_op_looks_like_the_op_and_keeps_its_pin_in_a_pickle():
    pinned = wrap(registry.get("max_pool", backend="reference"))
    assert inspect.signature(pinned) == inspect.signature(ops.max_pool)
    assert (pinned.__name__, pinned.__doc__) == ("max_pool", ops.max_pool.__doc__)
    restored = pickle.loads(pickle.dumps(pinned))
    assert "max_pool on reference" in repr(restored)
    assert restored([[[1.0, 2.0]]], kernel_size=2) == 2


def test_threads_can_share_a_wrapped_op():
    power = wrap("power")
    with ThreadPoolExecutor(4) as pool:
        slopes = list(pool.map(lambda x: grad(power)(float(x), 2.0), range(1, 41)))
    assert slopes == pytest.approx(range(2, 82, 2))
