"""`compat.jax`, held to each op's own `vjp`, to JAX's functions and to arithmetic."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import opdeck
from opdeck import Spec, ops
from opdeck.compat.jax import _primitive, _tracing, wrap
from opdeck.core.autodiff import floating_outputs
from opdeck.core.tree import leaves, map_leaves

from ..adapted import OPS, assert_same, by_pullback, declare_blend, has_floats, samples
from ..conftest import python

A, B = np.float32([1, 5]), np.float32([3, 2])
BOXES = np.float32([[0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 6, 6]])
SCORES = np.float32([0.25, 1, 0.5])
relu, tanh, nms, align = map(wrap, (ops.relu, ops.tanh, ops.nms, ops.roi_average_align))
each_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
with_and_without_jit = pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def as_step(op, sample):
    """Return a function that gives results and gradients, its arguments, and what it must give."""
    definition = op._definition
    if "max_output" in definition.options and sample.get("max_output") is None:
        sample = sample | {"max_output": len(sample["scores"])}
    result, after, incoming, gradients = by_pullback(op, sample)
    if "max_output" in sample:
        padding = partial(np.pad, pad_width=(0, sample["max_output"] - len(leaves(result)[0])))
        result = map_leaves(lambda y: padding(y, constant_values=-(y.dtype.kind == "i")), result)
    updated = definition.for_call([True] * len(definition.arrays), sample).mutates
    state = [after.get(name) for name in definition.arrays if name in updated]

    def step(arrays, incoming):
        def floats(moving):
            everything = leaves(wrap(op)(**sample | arrays | moving))
            return floating_outputs(tuple(everything))[: len(incoming)], everything

        if not gradients:
            return floats({})[1]
        _, pullback, everything = jax.vjp(floats, {n: arrays[n] for n in gradients}, has_aux=True)
        return everything, [*map(pullback(incoming)[0].get, gradients)]

    arrays = {
        name: value
        for name, value in sample.items()
        if name in definition.arrays and any(isinstance(a, np.ndarray) for a in leaves(value))
    }
    return step, (arrays, leaves(incoming)), [result, state, [*gradients.values()]]


@each_op
def test_every_sample_has_the_ops_own_results_gradients_and_updates(op, x64):
    for sample in samples(op):
        step, arguments, expected = as_step(op, sample)
        assert_same(step(*arguments), expected)


@each_op
def test_a_compiled_vmap_gives_each_example_what_it_gets_alone(op, x64):
    sample = samples(op)[0]
    definition = op._definition
    halved = {
        name: map_leaves(lambda array: array / 2, value)
        for name, value in sample.items()
        if name in (definition.per_sample or definition.arrays) and has_floats(value)
    }
    (step, (arrays, incoming), one), (_, _, other) = (
        as_step(op, each) for each in (sample, sample | halved)
    )
    halved = halved or {name: sample[name] for name in arrays}
    both = {n: map_leaves(lambda *pair: np.stack(pair), arrays[n], halved[n]) for n in halved}
    mapped = jax.jit(jax.vmap(lambda mapped: step(arrays | mapped, incoming)))(both)
    for ours, *theirs in zip(leaves(mapped), leaves(one), leaves(other), strict=True):
        # XLA's threads flush subnormal numbers.
        assert_allclose(ours, np.stack(theirs), rtol=0, atol=1e-300, strict=True)


@with_and_without_jit
def test_a_plugins_op_gets_one_backward_call_for_just_what_is_needed(catalogues, run):
    _, calls = declare_blend()

    def loss(a, gain, offset):
        total, largest, squares = wrap("blend")([a, B], gain, offset=offset)
        return total.sum() + squares[0].sum(), largest

    gradients, largest = run(jax.grad(loss, (0, 1), has_aux=True))(A, 2.0, None)
    assert_same((gradients, largest), (2 + 2 * A, np.float32(11), np.int32([1, 0])))
    assert calls == ["forward", {"parts", "gain"}]
    assert run(jax.grad(loss, 2, has_aux=True))(A, 2.0, 7.0)[0] == 2
    assert calls[2:] == ["forward", {"offset"}]


@with_and_without_jit
def test_vmap_makes_one_call_unless_examples_have_their_own_weights(catalogues, run):
    blend, calls = declare_blend()

    def loss(a, gain):
        return wrap(blend)([a, B], gain)[2][0].sum()

    x = np.arange(12, dtype=np.float32).reshape(3, 2, 2)
    nested = jax.vmap(jax.vmap(jax.value_and_grad(loss), (0, None)), (1, None))
    assert_same(run(nested)(x, 2.0), ((x * x).sum(2).T, 2 * x.swapaxes(0, 1)))
    assert calls == ["forward", {"parts"}]
    total = jax.vmap(jax.value_and_grad(lambda a, g: wrap(blend)([a], g)[0].sum(), 1), (0, None))
    assert_same(run(total)(x[0], 2.0), (2 * x[0].sum(1), x[0].sum(1)))
    assert calls[2:] == ["forward", {"gain"}, {"gain"}]
    gains = run(jax.vmap(lambda gain: wrap(blend)([A], gain)[0]))(B)
    assert_same(gains, np.outer(B, A))
    assert calls[5:] == ["forward", "forward"]


def test_vmap_broadcasts_within_an_example():
    a, b = np.float32([[1, 4], [5, 0], [2, 2]]), np.float32([[[3], [0.5], [1.5]]] * 3)
    for axes in [(0, 0), (0, None), (None, 0)]:
        ours, theirs = (
            jax.vmap(jax.grad(lambda a, b, f=f: f(a, b).sum(), (0, 1)), axes)(
                *(x[0] if axis is None else x for x, axis in zip((a, b), axes, strict=True))
            )
            for f in (wrap("maximum"), jnp.maximum)
        )
        assert_same(ours, jax.device_get(theirs))
    assert jax.vmap(relu)(jnp.zeros((0, 3))).shape == (0, 3)


@pytest.mark.parametrize("indices", [None, np.int32([1, 0, 1])])
def test_vmap_keeps_regions_in_their_own_example(indices, rng):
    x = rng.random((3, 1 if indices is None else 2, 2, 8, 8), np.float32)
    crop = partial(align, boxes=BOXES, batch_indices=indices, output_size=2)
    expected = [ops.roi_average_align(each, BOXES, indices, output_size=2) for each in x]
    assert_same(jax.vmap(crop)(x), np.stack(expected))
    with pytest.raises(IndexError, match=r"batch_indices\[1\] is 2"):
        jax.vmap(partial(align, output_size=2), (0, None, 0))(
            x, BOXES, np.int32([[0, 2, 0], [0, 0, 0], [0, 0, 0]])
        )


@with_and_without_jit
def test_state_is_returned_and_its_arguments_stay(run):
    x, zero, one = jnp.array([[1.0], [3.0]]), jnp.zeros(1), jnp.ones(1)
    norm = partial(wrap("batch_norm"), decay=0.5, eps=0)
    trained = run(partial(norm, training=True))
    assert_same(trained(x, one, zero, zero, one), [*map(np.float32, ([[-1], [1]], [1], [1.5]))])
    assert run(norm)(x, one, zero, zero, one).shape == trained(x, one, zero, None, None).shape
    assert run(wrap("sgd"))(one, one, lr=0.25) == 0.75
    assert run(wrap("momentum_sgd"))(one, one, one, lr=0.25, momentum=0.5) == (1.25, 0.25)
    assert run(wrap("sgd"))(one, None) == 1
    assert (zero, one) == (0, 1)


def test_a_donated_parameter_is_updated_where_it_lies():
    param = jnp.ones(1000) + 0
    address = param.unsafe_buffer_pointer()
    new = jax.jit(wrap("sgd"), donate_argnums=0)(param, jnp.ones(1000), lr=0.5)
    assert new.unsafe_buffer_pointer() == address
    assert (new == 0.5).all()


def test_seeds_rates_and_steps_vary_within_one_compiled_loop(rng):
    def step(state, number):
        loss = lambda w: (wrap("dropout")(w, rate=0.5, seed=number) ** 2).sum()  # noqa: E731
        param, m, v = state
        return wrap("adamw")(param, jax.grad(loss)(param), m, v, step=number, lr=0.5**number), None

    state = [rng.random(40, np.float32), *np.zeros((2, 40), np.float32)]
    compiled = jax.device_get(jax.lax.scan(step, tuple(state), jnp.arange(1, 5))[0])
    for number in range(1, 5):
        gradient = 4 * ops.dropout(state[0], rate=0.5, seed=number)
        ops.adamw(state[0], gradient, *state[1:], step=number, lr=0.5**number)
    assert_allclose(compiled, state, rtol=1e-6)
    masks = jax.vmap(lambda seed: wrap("dropout")(state[0], rate=0.5, seed=seed))(jnp.arange(2))
    assert_same([*masks], [ops.dropout(state[0], rate=0.5, seed=seed) for seed in range(2)])


@with_and_without_jit
def test_max_output_is_the_size_of_what_nms_keeps(run):
    kept = run(partial(nms, iou_threshold=0.5, max_output=4))(BOXES, SCORES)
    assert_same(kept, np.int32([1, 2, -1, -1]))
    soft = run(partial(wrap("soft_nms"), method="linear", max_output=4))(BOXES, SCORES)
    assert_same(soft, (np.int32([1, 2, 0, -1]), np.float32([1, 0.5, 0.0625, 0])))

    def loss(scores):
        kept = nms(BOXES, scores, iou_threshold=0.5, max_output=3)
        return jnp.where(kept >= 0, scores[kept], 0).sum()

    both = np.stack([SCORES, SCORES[[1, 0, 2]]])
    assert_same(run(jax.vmap(jax.grad(loss)))(both), np.float32([[0, 1, 1], [1, 0, 1]]))


def test_outside_jit_nms_needs_no_max_output():
    assert_same(nms(BOXES, SCORES, iou_threshold=0.5), np.int32([1, 2]))
    slopes = jax.grad(lambda s: s[nms(BOXES, s, iou_threshold=0.5)].sum())(jnp.asarray(SCORES))
    assert_same(slopes, np.float32([0, 1, 1]))


def test_a_plugins_padding_has_no_gradient(catalogues):
    @opdeck.op(outputs=lambda x: Spec([None], x.dtype))
    def positives(x, *, max_output=None):
        return x[x > 0][:max_output]

    @positives.backward(wrt="x")
    def positives_backward(dy, x, *, max_output):
        dx = np.zeros_like(x)
        dx[np.flatnonzero(x > 0)[:max_output]] = dy
        return dx

    loss = jax.value_and_grad(lambda x: wrap(positives)(x, max_output=3) @ jnp.arange(1.0, 4))
    assert_same(
        jax.jit(loss)(jnp.array([-1.0, 4, 0, 5])), (np.float32(14), np.float32([0, 1, 0, 2]))
    )


@with_and_without_jit
@pytest.mark.parametrize("wide", [False, True], ids=["x32", "x64"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_dtypes_follow_jaxs_rules(dtype, wide, run):
    def step(x, floor):
        y, pullback = jax.vjp(lambda x: wrap("maximum")(x, floor), x)
        return y, pullback(y)[0], nms(BOXES, SCORES, iou_threshold=0.5, max_output=1)

    with jax.enable_x64(wide):
        found = run(step)(np.array([-1, 2], dtype), 0.5)
    kept = "float32" if dtype == "float64" and not wide else dtype
    index = np.array([1], np.int64 if wide else np.int32)
    assert_same(found, (np.array([0.5, 2], kept), np.array([0, 2], kept), index))


def test_numbers_and_lists_alone_give_jaxs_default_dtype():
    assert_same(jax.jit(lambda: relu([-1, 2]))(), np.float32([0, 2]))
    assert_same(jax.vjp(relu, 2.0)[1](3.0), np.float32(3))
    assert_same(jax.vmap(jax.grad(relu))(np.array([-1.0, 2.0])), np.float32([0, 1]))
    assert jax.grad(lambda x: relu([x, -x, 3 * x]).sum())(2.0) == 4


def test_it_composes_with_checkpoints_branches_and_jacobians():
    def model(tanh, x):
        return jax.lax.cond(x[0] > 0, jax.checkpoint(lambda x: tanh(tanh(x))), jnp.sin, x)

    ours, theirs = (jax.jacrev(partial(model, each))(A / 4) for each in (tanh, jnp.tanh))
    assert_allclose(ours, theirs, rtol=1e-5)


def test_under_shard_map_a_shared_weight_has_the_sum_of_the_gradients():
    script = """
import jax, numpy as np
from opdeck.compat.jax import wrap
mesh = jax.sharding.Mesh(np.array(jax.devices()), "d")
split, shared = jax.P("d"), jax.P()
layer = jax.shard_map(wrap("linear"), mesh=mesh, in_specs=(split, shared), out_specs=split)
step = jax.jit(jax.grad(lambda x, weight: layer(x, weight).sum(), (0, 1)))
print(*(each.tolist() for each in step(np.float32([[1], [2]]), np.float32([[5]]))))
print(wrap("relu")(jax.device_put(1.0, jax.devices()[1])).device.id)
"""
    printed = python("-c", script, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    assert printed.splitlines() == ["[[5.0], [5.0]] [[3.0]]", "1"]


def test_beside_an_accelerator_the_same_task_runs_on_the_host():
    task, inputs = _tracing.task_for(ops.relu, [A - 2], {})
    (y,) = jax.jit(partial(_primitive._through_host, task=task, depth=0))(*inputs)
    assert_same(y, np.float32([0, 3]))


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: jax.grad(jax.grad(tanh))(1.0), NotImplementedError, "tanh: .* second derivative"),
        (lambda: jax.hessian(jax.jit(tanh))(1.0), NotImplementedError, "second derivative"),
        (lambda: jax.jvp(tanh, (A,), (B,)), TypeError, "forward-mode"),
        (lambda: jax.jit(jax.jacfwd(tanh))(A), TypeError, "forward-mode"),
        (
            lambda: jax.grad(lambda a: wrap("box_iou")(a, BOXES).sum())(BOXES),
            TypeError,
            "box_iou: it has no gradient",
        ),
        (
            lambda: jax.jit(partial(nms, iou_threshold=0.5))(BOXES, SCORES),
            TypeError,
            "nms: .* give max_output",
        ),
        (
            lambda: jax.vmap(partial(nms, BOXES, iou_threshold=0.5))(SCORES[None]),
            TypeError,
            "nms: .* give max_output",
        ),
        (lambda: jax.jit(align)(A, BOXES, output_size=2), TypeError, "output_size is traced"),
        (lambda: jax.jit(wrap("sgd"))(A, B, lr=A), ValueError, "lr .* a single number"),
        (lambda: jax.jit(partial(wrap("dropout"), rate=2, seed=0))(A), ValueError, "rate is 2"),
        (
            lambda: jax.jit(wrap("dropout"))(A, rate=0.5, seed=jax.random.key(0)),
            TypeError,
            "seed is a random key",
        ),
        (lambda: relu(A, out=B), TypeError, "relu: out cannot"),
        (lambda: relu("one"), TypeError, "relu: x has dtype"),
        (lambda: wrap("embedding")(np.array([2**32]), BOXES), ValueError, "ids .* beyond int32"),
        (lambda: relu(None), TypeError, "relu: x is None"),
        (lambda: relu(jnp.ones(2, complex)), TypeError, "relu: x has dtype complex"),
        (lambda: relu(np.ma.masked_less(A, 2)), TypeError, "relu: x is a masked array"),
        (lambda: jax.jit(wrap("matmul"))(A, BOXES), ValueError, "^matmul: "),
        (lambda: jax.jit(wrap("pad_sequence"))(A), TypeError, "must be a list of arrays"),
        (lambda: wrap("embedding")(jnp.array([3]), BOXES), IndexError, r"embedding: ids\[0\] is 3"),
        (
            lambda: jax.jit(wrap("embedding"))(jnp.array([3]), BOXES).block_until_ready(),
            jax.errors.JaxRuntimeError,
            r"embedding: ids\[0\] is 3",
        ),
    ],
)
def test_what_cannot_be_done_is_explained(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


def test_queued_programs_on_many_threads_do_not_deadlock():
    step = jax.jit(lambda x: relu(x @ jnp.eye(256)) + 1)

    def chain(start):
        x = jnp.full((256, 256), float(start))
        for _ in range(10):
            x = relu(step(step(x)))
        return float(x.mean())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(chain, range(4), timeout=60)) == [20, 21, 22, 23]


def test_a_wrapped_op_can_be_pickled():
    assert jax.grad(pickle.loads(pickle.dumps(relu)))(2.0) == 1
