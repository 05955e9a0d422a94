"""Wrapped ops under PyTorch's tracers, compiler and function transforms."""

import copy
import pickle
import pickletools

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.nn import functional
from torch.testing import assert_close

import opdeck
from opdeck import ops, registry
from opdeck.compat import torch as fast
from opdeck.compat.torch import wrap
from opdeck.compat.torch._derivatives import _LINEAR
from opdeck.core.tree import leaves, map_leaves

from ..conftest import BUILT_IN
from .graphs import Calling, compiled, exported, normal
from .test_compat_torch import first_sample

pytestmark = pytest.mark.filterwarnings("ignore:::torch", "error::torch.jit.TracerWarning")


def as_function(name):
    """Return an op's first sample as a function of its differentiable tensors, and those."""
    op = registry.get(name)
    gradient, (_, tensors) = op._definition.gradient, first_sample(op)
    wanted = {key: tensors[key] for key in gradient.wrt if key in tensors}

    def function(*values):
        rest = iter(values)
        changed = {key: map_leaves(lambda _: next(rest), nest) for key, nest in wanted.items()}
        state = {key: values[0].new_zeros(()) + tensors[key] for key in op._definition.mutates}
        return [y for y in leaves(wrap(op)(**tensors | changed | state)) if y.is_floating_point()]

    return function, leaves(list(wanted.values()))


# Symbolic sizes


def test_a_compiled_graph_is_whole_and_serves_every_size():
    graphs = []

    def layers(x, weight):
        y = wrap("conv")(x, weight, padding="same", stride=2)
        y, indices = wrap(ops.max_pool)(y, kernel_size=2, return_indices=True)
        return wrap(ops.resize)(wrap("relu")(y), output_size=x.shape[2:]), indices

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    whole = compiled(layers, backend=counting, dynamic=True)
    for shape in [(4, 2, 13, 17), (6, 2, 20, 12)]:
        inputs = [t.requires_grad_() for t in normal(shape, (5, 2, 3, 3))]
        results = whole(*inputs), layers(*inputs)
        assert_close(*((y, torch.autograd.grad(y[0].square().sum(), inputs)) for y in results))
    assert len(graphs) == 1


@pytest.mark.parametrize("trace", ["export", "jit"])
def test_an_option_made_from_a_size_follows_it(trace):
    def stretch(x, like):
        return wrap(ops.resize)(x, output_size=(like.shape[0], 2 * like.shape[1]))

    example, other = normal((1, 2, 4, 5), (3, 6)), normal((1, 2, 4, 5), (7, 2))
    if trace == "jit":
        graph = torch.jit.trace(stretch, tuple(example))
    else:
        graph = exported(stretch, example, [None, {0: Dim("h"), 1: Dim("w")}])
    assert_close(graph(*other), functional.interpolate(other[0], (7, 4), mode="bilinear"))


def test_an_exported_graph_takes_maps_of_any_size():
    def layers(x, module=fast):
        return module.interpolate(x, scale_factor=0.6, mode="area")

    def ours(x):
        return wrap("max_pool")(layers(x), kernel_size=3, stride=2, ceil_mode=True)

    example, other = normal((2, 2, 16, 16), (3, 2, 21, 11))
    graph = exported(ours, [example], [{0: Dim("n"), 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}])
    assert_close(graph(other), functional.max_pool2d(layers(other, functional), 3, 2, 0, 1, True))


def test_a_size_that_depends_on_data_passes_through_layers():
    def head(x, keep, weight, bias):
        y = wrap("max_pool")(x[keep > 0], kernel_size=2)
        y = wrap("maximum")(bias, wrap("conv")(y, weight))
        return wrap("softmax")(wrap(ops.layer_norm)(y.flatten(1)))

    x, weight, bias = normal((4, 2, 6, 6), (3, 2, 2, 2), (3, 1, 1))
    graph = exported(head, [x, torch.ones(4), weight, bias])
    for count in (0, 1, 3):
        inputs = x, (torch.arange(4) < count).float(), weight, bias
        assert_close(graph(*inputs), head(*inputs))


def test_a_plugins_shape_function_is_guarded_only_where_its_result_changes(catalogues):
    def check(x):
        if x.shape[0] > 1000:
            raise ValueError("x is too long")

    @opdeck.op(outputs=lambda x: opdeck.Spec([min(x.shape[0], 6)], x.dtype), check=check)
    def first_six(x):
        return x[:6].copy()

    wrapped = wrap(first_six)

    def padded(x):
        y = wrapped(x)
        return y + torch.arange(y.shape[0])

    whole = compiled(padded, dynamic=True)
    for count in (3, 5, 9, 40):
        assert whole(torch.zeros(count)).tolist() == list(range(min(count, 6)))
    graph = exported(padded, [torch.zeros(9)], [{0: Dim("n", min=7)}])
    with pytest.raises(ValueError, match="first_six: x is too long"):
        graph(torch.zeros(1001))
    with pytest.raises(torch._dynamo.exc.UserError, match="Constraints violated"):
        exported(padded, [torch.zeros(9)], [{0: Dim("n")}])


def test_a_shape_function_that_needs_ints_fixes_its_sizes_openly(catalogues):
    @opdeck.op(outputs=lambda x: opdeck.Spec([x.shape[0].bit_length()], x.dtype))
    def bits(x):
        return np.ones(len(x).bit_length())

    wrapped = wrap(bits)
    whole = compiled(lambda x: torch.ones(wrapped(x).shape), dynamic=True)
    assert [len(whole(torch.ones(count))) for count in (3, 9)] == [2, 4]
    with pytest.raises(torch._dynamo.exc.UserError, match="Constraints violated"):
        exported(wrapped, [torch.ones(9)], [{0: Dim("n")}])


# What a graph cannot hold


def with_breaks(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")


@pytest.mark.parametrize("size", [np.int64(2), torch.tensor(2), (1, np.int32(2))], ids=repr)
def test_a_compiled_call_takes_options_from_numpy_and_tensors(size):
    (x,) = normal((1, 2, 4, 4))

    def pool(x):
        return wrap("max_pool")(2 * x, kernel_size=size)

    assert_close(with_breaks(pool)(x), pool(x))


def test_a_compiled_call_takes_seeds_of_64_bits():
    def drop(x, seed):
        return wrap(ops.dropout)(x, rate=0.5, seed=seed)

    graph, x = with_breaks(drop), torch.ones(64)
    for seed in (1, 2, 2**63 + 1, 3, 2**64 - 1):
        assert_close(graph(x, seed), drop(x, seed))


def test_a_compiled_call_raises_the_ops_own_error():
    def pool(x):
        return wrap("max_pool")(2 * x, kernel_size=0)

    with pytest.raises(ValueError, match=r"^max_pool: kernel_size is 0"):
        with_breaks(pool)(torch.ones(1, 1, 4))


def test_compiled_code_can_pin_an_op():
    def relu(x):
        return wrap(registry.get("relu", backend="reference"))(x)

    assert with_breaks(relu)(torch.tensor([-1.0, 2])).tolist() == [0, 2]


def test_a_whole_graph_refuses_a_missing_gradient_only_when_it_is_needed():
    boxes = torch.tensor([[0.0, 0, 2, 2]], requires_grad=True)
    whole = compiled(lambda a: (wrap(ops.box_iou)(a, a), 2 * a))
    assert torch.autograd.grad(whole(boxes)[1].sum(), boxes)[0].tolist() == [[2] * 4]
    with pytest.raises(RuntimeError, match="box_iou: it has no gradient"):
        whole(boxes)[0].sum().backward()


# Updates in place


def test_an_option_that_is_a_tensor_is_read_at_the_call_and_left_alone():
    x, seed, lr = torch.ones(64, requires_grad=True), torch.tensor(1), torch.tensor(0.5)
    y = wrap(ops.dropout)(x, rate=0.5, seed=seed) * lr
    seed += 1
    wrap("sgd")(torch.ones(2), torch.ones(2), lr=lr)
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize("trace", ["jit", "export", "compile"])
def test_a_graph_updates_parameters_and_statistics(trace):
    def step(x, gamma, mean, var, grad, velocity):
        y = wrap("batch_norm")(x, gamma, None, mean, var, training=True)
        wrap("momentum_sgd")(gamma, grad, velocity, lr=0.5)
        return y

    ours, theirs, example = (normal((3, 2, 4), *[(2,)] * 5) for _ in range(3))
    graph = {
        "jit": lambda: torch.jit.trace(step, tuple(example), check_trace=False),
        "export": lambda: exported(step, example),
        "compile": lambda: compiled(step),
    }[trace]()
    for _ in range(3):
        assert_close((graph(*ours), ours), (step(*theirs), theirs))


def test_a_compiled_gradient_sees_the_statistics_from_before_their_update():
    def loss(x, gamma, beta, mean, var):
        return (
            wrap("batch_renorm")(x, gamma, beta, mean, var, rmax=9, dmax=9, decay=0.1).sin().sum()
        )

    def gradients(function):
        *learned, mean = normal((3, 2, 4), (2,), (2,), (2,))
        learned, var = [t.requires_grad_() for t in learned], torch.full((2,), 4.0)
        return torch.autograd.grad(function(*learned, mean, var), learned), mean, var

    assert_close(gradients(compiled(loss)), gradients(loss))


def test_a_schedule_does_not_recompile_at_each_step():
    def step(param, grad, m, v, number, lr):
        wrap("adam")(param, grad, m, v, step=number, lr=lr)

    whole = compiled(step)
    ours, theirs = ([t.abs() for t in normal(*[(3,)] * 4)] for _ in range(2))
    for number in range(1, 13):  # A whole graph fails at its ninth compilation.
        whole(*ours, number, 0.1 / number), step(*theirs, number, 0.1 / number)
    assert_close(ours, theirs)


# torch.func


@pytest.mark.parametrize("name", [n for n in BUILT_IN if registry.get(n)._definition.gradient])
def test_mapped_gradients_are_those_of_a_loop(name):
    function, inputs = as_function(name)

    def loss(*values):
        return sum(y.sin().sum() for y in function(*values))

    items = [[(factor * t).detach().requires_grad_() for t in inputs] for factor in (1, 0.5)]
    expected = [(torch.autograd.grad(loss(*item), item), loss(*item)) for item in items]
    stacked = [torch.stack(pair, -1).detach() for pair in zip(*items, strict=True)]
    both = torch.func.grad_and_value(loss, tuple(range(len(inputs))))
    found = torch.vmap(both, in_dims=-1)(*stacked)
    assert_close(found, map_leaves(lambda *pair: torch.stack(pair), *expected), equal_nan=True)


@pytest.mark.parametrize("count", [0, 3])
def test_either_argument_can_be_mapped_alone(count):
    x, weight, xs, weights = normal((2, 2, 5), (4, 2, 3), (count, 2, 2, 5), (count, 4, 2, 3))
    for inputs, axes in [((xs, weight), (0, None)), ((x, weights), (None, 0))]:
        found = torch.vmap(wrap("conv"), axes)(*inputs)
        assert found.shape == (count, 2, 4, 3)
        if count:
            assert_close(found, torch.vmap(functional.conv1d, axes)(*inputs))


def test_an_optimiser_is_mapped_in_place():
    params, grad = normal((3, 4), (4,))
    expected = params - 0.5 * grad
    torch.vmap(lambda param: wrap("sgd")(param, grad, lr=0.5) or param)(params)
    assert_close(params, expected)


@pytest.mark.parametrize("name", sorted(definition.qualified_name for definition in _LINEAR))
def test_a_linear_op_has_second_and_forward_derivatives(name):
    function, inputs = as_function(name)
    torch.manual_seed(0)

    def squares(*values):
        return tuple(y.square() for y in function(*values))

    assert torch.autograd.gradgradcheck(squares, inputs, fast_mode=True, check_fwd_over_rev=True)


def test_an_op_can_be_functionalized():
    (x,) = normal((5,))
    assert_close(torch.func.functionalize(wrap("relu"))(x), x.relu())


def test_a_hessian_is_pytorchs():
    (x,) = normal((1, 1, 6))
    pools = (
        lambda x: wrap("average_pool")(x, kernel_size=2),
        lambda x: functional.avg_pool1d(x, 2),
    )
    assert_close(*(torch.func.hessian(lambda x, f=f: f(x).sin().sum())(x) for f in pools))


def test_other_ops_refuse_second_and_forward_derivatives():
    x, tanh = torch.ones(2, requires_grad=True), wrap(ops.tanh)
    (gradient,) = torch.autograd.grad(tanh(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="tanh: it has no second derivative"):
        gradient.sum().backward()
    with pytest.raises(RuntimeError, match="tanh: it has no derivative in forward mode"):
        torch.func.jvp(tanh, (x,), (x,))


# Autocast and pickles


def test_autocast_narrows_products_and_widens_losses():
    x, weight = (t.requires_grad_() for t in normal((4, 8), (3, 8)))
    labels = torch.tensor([0, 2, 1, 1])

    def step(linear, relu, loss):
        with torch.autocast("cpu", torch.bfloat16):
            y = relu(linear(x, weight))
            total = loss(y, labels)
        return y, total, torch.autograd.grad(total, (x, weight))

    ours = step(wrap(ops.linear), wrap("relu"), wrap("softmax_cross_entropy"))
    assert_close(
        ours, step(functional.linear, torch.relu, functional.cross_entropy), rtol=0, atol=0.02
    )


def test_a_pickled_module_names_public_paths_and_keeps_its_pins():
    pinned = registry.get("opdeck.gelu", backend="reference")
    module = Calling(wrap("max_pool"))
    module.others = [wrap(pinned), fast.MultiScaleRoIAlign(["0"], 2, 2), fast.nms, fast.interpolate]
    saved = pickle.dumps(copy.deepcopy(vars(module)))
    words = [word for _, word, _ in pickletools.genops(saved) if isinstance(word, str)]
    assert {word for word in words if word.startswith("opdeck")} == {
        "opdeck",
        "opdeck.gelu",
        "opdeck.compat.torch",
    }
    held = pickle.loads(saved)
    assert held["function"](torch.arange(4.0)[None, None], kernel_size=2).tolist() == [[[1, 3]]]
    assert repr(held["others"][0]) == "wrap(<opdeck op gelu on reference>)"
