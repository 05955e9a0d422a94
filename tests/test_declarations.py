"""The plugin API, proved on a small op of each form that it has to carry."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import opdeck
from opdeck import MismatchError, PluginError, Spec, registry
from opdeck.testing import check

pytestmark = pytest.mark.usefixtures("catalogues")


def vectors(*names):
    return lambda rng: [{name: rng.standard_normal(5) for name in names}]


def declare_list_argument(backend):
    @opdeck.op(
        outputs=lambda parts: Spec([sum(part.size for part in parts)], parts[0].dtype),
        lists="parts",
        samples=lambda rng: [{"parts": [rng.standard_normal(n) for n in (3, 0, 5)]}],
    )
    def join(parts):
        return np.concatenate(parts)

    @join.backward(wrt="parts")
    def join_backward(dy, parts):
        return np.split(dy, np.cumsum([part.size for part in parts[:-1]]))

    backend.kernel("join")(lambda parts, *, out: np.concatenate(parts, out=out))

    @backend.kernel("join_backward")
    def _(dy, parts, *, out):
        for part in out:
            part[...], dy = dy[: part.size], dy[part.size :]


def declare_two_outputs(backend):
    @opdeck.op(outputs=lambda a: (a, a), samples=vectors("a", "b", "bias"))
    def mix(a, b, bias=None):
        return a + b + (0 if bias is None else bias), a * b

    @mix.backward(wrt=("a", "b", "bias"))
    def mix_backward(d_sum, d_product, a, b, bias, *, wrt):
        return d_sum + d_product * b, d_sum + d_product * a, None if bias is None else d_sum

    @backend.kernel("mix")
    def _(a, b, bias, *, out):
        out[0][...] = np.add(a, b, dtype=np.float64) + (0 if bias is None else bias)
        out[1][...] = a * b

    @backend.kernel("mix_backward")
    def _(d_sum, d_product, a, b, bias, *, out, wrt):
        backend.computed = [part is not None for part in out]
        for part, factor in zip(out, (b, a, 0), strict=True):
            if part is not None:
                part[...] = d_sum + np.multiply(d_product, factor, dtype=np.float64)


def declare_integer_output(backend):
    @opdeck.op(outputs=lambda x: (x, Spec(x.shape, np.int64)), samples=vectors("x"), tolerance=0)
    def ranked(x):
        return np.sort(x), np.argsort(x, kind="stable")

    def keep_order(op, x):
        result = op(x)
        return result, {"order": result[1]}

    @ranked.backward(wrt="x", forward=keep_order, roles={"x": "shape", "order": "index"})
    def ranked_backward(dy, x, order):
        return dy[np.argsort(order)]

    @backend.kernel("ranked")
    def _(x, *, out):
        out[1][...] = sorted(range(x.size), key=x.__getitem__)
        x.take(out[1], out=out[0])

    backend.kernel("ranked_backward")(lambda dy, x, order, *, out: out.put(order, dy))


def declare_mutated_arguments(backend):
    names = ("param", "grad", "total")

    @opdeck.op(outputs=lambda: None, mutates=("param", "total"), samples=vectors(*names))
    def descend(param, grad, total):
        param -= grad
        total += grad

    @backend.kernel("descend")
    def _(param, grad, total, *, out):
        np.subtract(param, grad, out=param)
        np.add(total, grad, out=total)

    @opdeck.op(
        outputs=lambda x: x, mutates="seen", roles={"seen": "float"}, samples=vectors("x", "seen")
    )
    def tally(x, seen):
        seen += x
        return 2 * x

    @tally.backward(wrt="x")
    def tally_backward(dy, x, seen):
        return 2 * dy

    @backend.kernel("tally")
    def _(x, seen, *, out):
        seen += x
        out[...] = x + x

    backend.kernel("tally_backward")(lambda dy, x, seen, *, out: np.add(dy, dy, out=out))


def declare_data_dependent_size(backend):
    @opdeck.op(outputs=lambda x: Spec([None], x.dtype), samples=vectors("x"))
    def positives(x):
        return x[x > 0]

    @positives.backward(wrt="x")
    def positives_backward(dy, x):
        dx = np.zeros_like(x)
        dx[x > 0] = dy
        return dx

    backend.kernel("positives")(lambda x, *, out: x.compress(x > 0))

    @backend.kernel("positives_backward")
    def _(dy, x, *, out):
        out.fill(0)
        out.put(np.flatnonzero(x > 0), dy)


@pytest.fixture
def backend():
    """The back end "toy", with the ops above and its kernels for them."""
    backend = opdeck.Backend("toy", device="cpu", api=1)
    declare_list_argument(backend)
    declare_two_outputs(backend)
    declare_integer_output(backend)
    declare_mutated_arguments(backend)
    declare_data_dependent_size(backend)
    return backend


NAMES = ("join", "mix", "ranked", "descend", "tally", "positives")


@pytest.fixture(params=["reference", "toy", "verifying"])
def toy(request, backend):
    """The ops above: on their references, on their kernels, and on those while verifying."""
    pin = "reference" if request.param == "reference" else "toy"
    ops = SimpleNamespace(**{name: registry.get(name, backend=pin) for name in NAMES})
    if request.param == "verifying":
        with registry.verifying():
            yield ops
    else:
        yield ops


@pytest.mark.parametrize("name", NAMES)
def test_each_form_of_op_passes_the_kit(backend, name):
    report = check(name)
    assert (report.backend, report.backward) == ("toy", None if name == "descend" else "toy")


def test_a_list_argument_is_promoted_and_gets_a_list_of_gradients(toy):
    y, pullback = toy.join.vjp((np.float16([1, 2]), np.float32([3, 9])[:1], [4]))
    assert_array_equal(y, np.float32([1, 2, 3, 4]), strict=True)
    (d_parts,) = pullback([5, 6, 7, 8])
    assert [part.tolist() for part in d_parts] == [[5, 6], [7], [8]]
    assert [part.dtype for part in d_parts] == [np.float16, np.float32, np.float32]


@pytest.mark.parametrize(
    ("parts", "message"),
    [(np.ones((2, 2)), "parts must be a list of arrays"), ([[1], [1j]], r"parts\[1\] has dtype")],
)
def test_a_bad_list_argument_is_named(backend, parts, message):
    with pytest.raises(TypeError, match=f"^join: {message}"):
        registry.get("join")(parts)


def test_two_outputs_take_two_gradients_of_which_one_may_be_none(toy):
    result, pullback = toy.mix.vjp([2.0], [3.0], [10.0])
    assert_equal(result, ([15], [6]))
    assert_equal(pullback([1], [10]), ([31], [21], [1]))
    assert_equal(pullback(None, [10]), ([30], [20], [0]))


def test_an_argument_left_out_has_none_for_a_gradient(toy):
    assert_equal(toy.mix.vjp([2.0], [3.0])[1]([1], [10]), ([31], [21], None))


def test_wrt_chooses_the_gradients_and_their_order(toy):
    _, pullback = toy.mix.vjp([2.0], [3.0], [10.0], wrt=("bias", "a"))
    assert_equal(pullback([1], [10]), ([1], [31]))


def test_only_the_gradients_wanted_are_computed(backend):
    registry.get("mix").vjp([2.0], [3.0], [10.0], wrt="b")[1]([1], [10])
    assert backend.computed == [False, True, False]


def test_an_integer_output_takes_no_gradient(toy):
    (y, order), pullback = toy.ranked.vjp([3.0, 1.0, 2.0])
    assert_equal((y, order, order.dtype), ([1, 2, 3], [1, 2, 0], np.int64))
    assert_equal(pullback([10, 20, 30]), ([30, 10, 20],))


def test_mutated_arguments_are_updated_once_even_if_strided_and_interleaved(toy):
    state = np.array([10.0, 0.0, 20.0, 0.0])
    assert toy.descend(state[::2], [1, 2], state[1::2]) is None
    assert_array_equal(state, [9, 1, 18, 2])


def test_an_input_that_is_also_a_target_is_read_as_it_was(toy):
    param, total = np.array([5.0]), np.zeros(1)
    toy.descend(param, param, total)
    assert (param.item(), total.item()) == (0, 5)


def test_state_is_updated_by_the_forward_pass_alone_and_never_promotes(toy):
    seen = np.zeros(2)
    y, pullback = toy.tally.vjp(np.float16([1, 2]), seen)
    assert_equal([pullback(y), pullback(y)], [([4, 8],)] * 2)
    assert_equal((seen, y.dtype), ([1, 2], np.float16))


@pytest.mark.parametrize(
    ("total", "error", "message"),
    [
        (lambda param: param[::-1], ValueError, "param and total share memory"),
        (lambda _: np.broadcast_to(0.0, 2), ValueError, "total is read-only"),
        (lambda _: np.zeros(2, int), TypeError, "total has dtype int64"),
        (lambda _: [0.0, 0.0], TypeError, "total is written to, so must be an array"),
    ],
)
def test_an_unfit_target_is_refused_before_anything_changes(toy, total, error, message):
    param = np.zeros(2)
    with pytest.raises(error, match=f"^descend: {message}"):
        toy.descend(param, [1, 2], total(param))
    assert not param.any()


def test_explain_leaves_mutated_arguments_alone(backend):
    param, total = np.zeros(2), np.zeros(2)
    assert registry.explain("descend", param, [1, 2], total).backend == "toy"
    assert_array_equal([param, total], 0)


def test_an_op_without_a_gradient_says_so(backend):
    with pytest.raises(TypeError, match=r"^descend: it has no gradient"):
        registry.get("descend").vjp(np.zeros(1), [1], np.zeros(1))


def test_a_results_size_can_depend_on_the_data(toy):
    y, pullback = toy.positives.vjp(np.float32([-1, 2, 3]))
    assert_array_equal(y, np.float32([2, 3]), strict=True)
    assert_equal(pullback([5, 6]), ([0, 5, 6],))
    assert toy.positives(np.float32([-1, -2, -3])).shape == (0,)
    with pytest.raises(ValueError, match=r"^positives_backward: dy has shape \(3,\)"):
        pullback([5, 6, 7])
    with pytest.raises(TypeError, match=r"^positives: out is only for"):
        toy.positives([1.0], out=np.zeros(1))


@pytest.mark.parametrize(
    ("name", "kernel", "message"),
    [
        ("positives", lambda x, out: x, r"the result has shape \(5,\)"),
        ("positives", lambda x, out: None, "it returned None, but .* declare"),
        ("positives", lambda x, out: np.float64(x[x > 0]), "it returned .*float64.* .*float16"),
        (
            "descend",
            lambda param, grad, total, out: np.subtract(param, grad, out=param),
            "total is",
        ),
        ("ranked", lambda x, out: [np.copyto(out[0], np.sort(x)), out[1].fill(0)], "part 1 of"),
    ],
)
def test_the_kit_catches_a_wrong_kernel_of_each_form(backend, name, kernel, message):
    backend.kernel(name)(kernel)
    with pytest.raises(MismatchError, match=f"^{name} on toy: {message}"):
        check(name)


def test_a_kernel_gets_dense_arrays_and_normalised_options():
    seen = {}

    @opdeck.Backend("spy", device="cpu", api=1).kernel("unpool")
    def _(x, *, out, **options):
        seen.update(options, dense=x.flags.c_contiguous, dtype=x.dtype)

    registry.get("unpool", backend="spy")(np.ones((1, 1, 4), ">i2")[..., ::2], kernel_size=3)
    window = {"kernel_size": (3,), "stride": (3,), "padding": ((0, 0),), "output_size": (6,)}
    assert seen == window | {"channels_last": False, "dense": True, "dtype": np.float32}


def test_an_op_with_only_a_reference_runs_that_and_can_be_declared_again():
    for factor in (2, 3):

        @opdeck.op(outputs=lambda x: x)
        def scale(x, *, factor=factor):
            return factor * x

        assert registry.get("scale")(np.ones(1)).item() == factor
    assert registry.explain("scale", [1.0]).backend == "reference"


def test_a_reference_that_belies_its_outputs_is_an_error():
    @opdeck.op(outputs=lambda x: x)
    def total(x):
        return x.sum(keepdims=True)

    with pytest.raises(MismatchError, match=r"^total: the reference returned shape \(1,\)"):
        total([1.0, 2.0])


# Bad declarations


@pytest.mark.parametrize(
    ("function", "settings", "error", "message"),
    [
        (lambda *x: x, {}, TypeError, "named arrays, then keyword-only options"),
        (lambda x, **options: x, {}, TypeError, "named arrays, then keyword-only options"),
        (lambda x, *, out: x, {}, TypeError, "no parameter may be called out"),
        (lambda x: x, {"layout": "x"}, TypeError, "layout needs an option called channels_last"),
        (lambda x: x, {"roles": {"y": "index"}}, ValueError, "roles names 'y'"),
        (lambda x: x, {"roles": {"x": "size"}}, ValueError, "the role of x is 'size'"),
        (lambda x: x, {"lists": "y"}, ValueError, "lists names 'y'"),
        (lambda x: x, {"mutates": "y"}, ValueError, "mutates names 'y'"),
        (lambda x: x, {"mutates_if": "y"}, ValueError, "mutates_if names 'y'"),
        (lambda x: x, {"varying": {"x": max}}, ValueError, "varying names 'x'"),
        (lambda x, *, k: x, {"mutates_if": "k", "varying": {"k": max}}, ValueError, "not varying"),
        (lambda x: x, {"api": 0}, ValueError, "api is 0"),
        (lambda x: x, {"api": opdeck.API_VERSION + 1}, PluginError, "upgrade opdeck"),
    ],
)
def test_a_bad_op_is_refused_and_not_registered(function, settings, error, message):
    with pytest.raises(error, match=message):
        opdeck.op(outputs=lambda x: x, **settings)(function)
    assert function.__name__ not in registry.names()


@pytest.mark.parametrize(
    ("function", "wrt", "error", "message"),
    [
        (lambda dy, a, b: dy, "c", ValueError, "wrt names 'c'"),
        (lambda a, b: a, "a", TypeError, "must take the outputs' gradients, and then a, b"),
        (lambda dy, b, a: dy, "a", TypeError, "must take the outputs' gradients, and then a, b"),
        (lambda dy, a, b, *, eps: dy, "a", TypeError, "has an option eps, but add has not"),
    ],
)
def test_a_bad_backward_op_is_refused(function, wrt, error, message):
    @opdeck.op(outputs=lambda a: a)
    def add(a, b):
        return a + b

    with pytest.raises(error, match=message):
        add.backward(wrt=wrt)(function)


def test_a_built_in_ops_gradient_cannot_be_taken_over():
    with pytest.raises(PluginError, match="built-in op unpool_backward"):
        opdeck.ops.unpool.backward(wrt="x")(lambda dy, x: 0 * x)
    y, pullback = opdeck.ops.unpool.vjp([[[3.0]]], kernel_size=2)
    with registry.prefer("reference"):
        assert pullback(y)[0].item() == 6


@pytest.mark.parametrize(
    ("name", "device", "api", "error", "message"),
    [
        ("", "cpu", 1, TypeError, "name must be a string"),
        ("mine", "tpu", 1, ValueError, "has device 'tpu'"),
        ("mine", "cpu", "1", ValueError, "api is '1'"),
        ("cython", "cpu", 1, PluginError, "cannot take the name of the built-in back end cython"),
    ],
)
def test_a_bad_back_end_is_refused(name, device, api, error, message):
    with pytest.raises(error, match=message):
        opdeck.Backend(name, device=device, api=api)


def test_the_kernel_decorator_needs_an_ops_name(backend):
    with pytest.raises(TypeError, match=r"write @toy.kernel\('op_name'\)"):
        backend.kernel(print)
