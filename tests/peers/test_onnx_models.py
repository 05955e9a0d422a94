"""Whole ONNX graphs: frozen weights, the optimising evaluator, and published models."""

import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from onnx import helper, numpy_helper
from onnx.model_container import make_large_model, make_large_tensor_proto
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from benchmarks.onnx_models import minilm, pages, rapidocr, sentences
from opdeck import ops
from opdeck.compat.onnx import OPERATORS, Evaluator
from opdeck.core.frozen import derived_form

RNG = np.random.default_rng(0)
node_by_node = partial(ReferenceEvaluator, new_ops=OPERATORS)
both_ways = pytest.mark.parametrize("load", [node_by_node, Evaluator], ids=["nodes", "optimised"])


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def model_of(body, inputs="x", outputs="y", opset=13, **constants):
    """Return a model from ONNX's text format, whose values have no declared types."""
    header = f'<ir_version: 9, opset_import: ["" : {opset}]>'
    model = onnx.parser.parse_model(f"{header} graph ({inputs}) => ({outputs}) {{ {body} }}")
    arrays = {n: np.float32(a) if np.isscalar(a) else np.asarray(a) for n, a in constants.items()}
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in arrays.items())
    return model


@pytest.fixture
def calls(monkeypatch):
    """Record each op that succeeds, with its arrays."""
    seen, call = [], type(ops.relu).__call__

    def record(op, *arrays, **options):
        result = call(op, *arrays, **options)
        seen.append((op.name, arrays))
        return result

    monkeypatch.setattr(type(ops.relu), "__call__", record)
    return seen


def is_frozen(array):
    return derived_form(array, "probe", lambda: True) is not None


# Frozen weights

WEIGHTED = {
    "MatMul": (normal(3, 4), normal(4, 5)),
    "Gemm": (normal(3, 4), normal(4, 5)),
    "Conv": (normal(1, 2, 5, 5), normal(3, 2, 3, 3)),
    "ConvTranspose": (normal(1, 2, 5, 5), normal(2, 3, 3, 3)),
}


@both_ways
@pytest.mark.parametrize("held_as", ["raw", "floats", "node"])
@pytest.mark.parametrize("operator", WEIGHTED)
def test_a_constant_weight_is_frozen_once(load, operator, held_as, calls):
    x, w = WEIGHTED[operator]
    model = model_of(f"y = {operator}(x, w)")
    tensor = helper.make_tensor("w", onnx.TensorProto.FLOAT, w.shape, w, raw=held_as == "raw")
    if held_as == "node":
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        model.graph.initializer.append(tensor)
    evaluator = load(model)
    for _ in range(2):
        evaluator.run(None, {"x": x})
    first, second = (arrays[1] for _, arrays in calls)
    assert is_frozen(first)
    assert np.shares_memory(first, second)


@both_ways
def test_the_weights_of_lstm_and_deform_conv_are_frozen(load, calls):
    body = "y = LSTM<hidden_size = 2>(x, w, r)  z = DeformConv(image, filters, offset)"
    weights = {"w": normal(1, 8, 3), "r": normal(1, 8, 2), "filters": normal(2, 1, 1, 1)}
    feeds = {"x": normal(4, 1, 3), "image": normal(1, 1, 3, 3), "offset": normal(1, 2, 3, 3)}
    load(model_of(body, "x, image, offset", "y, z", 19, **weights)).run(None, feeds)
    (_, lstm), (_, deform_conv) = calls
    assert all(map(is_frozen, (lstm[1], lstm[2], deform_conv[1])))


@both_ways
@pytest.mark.parametrize("operator", WEIGHTED)
def test_a_feed_overrides_an_initializer_and_stays_the_callers(load, operator):
    x, w = WEIGHTED[operator]
    model = model_of(f"v = Neg(b)  p = {operator}(x, w)  y = Add(p, v)", "x, w, b", w=w, b=2.0)
    evaluator, oracle, fed = load(model), ReferenceEvaluator(model), w.copy()
    for feeds in ({}, {"w": fed}, {"w": fed}, {"b": normal()}, {}):
        fed += 1
        expected = oracle.run(None, feeds | {"x": x})
        assert_allclose(evaluator.run(None, feeds | {"x": x}), expected, atol=1e-4)
        assert x.flags.writeable


@pytest.mark.parametrize("operator", WEIGHTED)
def test_onnxs_evaluator_follows_a_weight_that_is_updated_in_place(operator):
    x, w = WEIGHTED[operator]
    model, w = model_of(f"y = {operator}(x, w)"), w.copy()
    model.graph.initializer.append(
        make_large_tensor_proto("#w", "w", onnx.TensorProto.FLOAT, w.shape)
    )
    container = make_large_model(model.graph, {"#w": w}, opset_imports=model.opset_import)
    evaluator, oracle = node_by_node(container), ReferenceEvaluator(container)
    for _ in range(2):
        assert_allclose(evaluator.run(None, {"x": x}), oracle.run(None, {"x": x}), atol=1e-4)
        w += 1


# The optimiser

IMAGE, ROWS = normal(2, 4, 6, 6), normal(2, 5, 4)
CONSTANTS = {
    **{name: normal(4) for name in ("b", "gamma", "beta", "mean")},
    "w": normal(4, 4, 3, 3),
    "m": normal(4, 4),
    "var": abs(normal(4)) + 0.1,
    "by_channel": normal(4, 1, 1),
    "by_column": normal(6),
    "deep": normal(1, 1, 1, 1, 1),
    "zero": 0,
    "half": 0.5,
    "one": 1,
    "root": 2**0.5,
    "two": 2,
    "three": 3,
    "six": 6,
    "last": np.array([-1]),
    "mask": np.float32([0, 0, 0, -3e38, -np.inf]),
    "hidden": np.full(5, np.finfo(np.float32).min),
}
CONV = "c = Conv<pads = [1, 1, 1, 1]>(x, w, b)"
NORM = "BatchNormalization(c, gamma, beta, mean, var)"
HARDSWISH = "s = Add(c, three)  k = Clip(s, zero, six)  p = Mul(c, k)  h = Div(p, six)"
GELU = "d = Div(c, root)  e = Erf(d)  f = Add(e, one)  g = Mul(c, f)  y = Mul(g, half)"


def layer_norm(attribute="<axes = [-1]>", axes=""):
    return (
        f"u = ReduceMean{attribute}(x{axes})  d = Sub(x, u)  p = Pow(d, two) "
        f"v = ReduceMean{attribute}(p{axes})  e = Add(v, half)  s = Sqrt(e)  n = Div(d, s) "
        "g = Mul(n, gamma)  y = Add(g, beta)"
    )


def attention(softmax="<axis = -1>", mask="mask"):
    return (
        "k = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(x, k)  d = Div(s, two) "
        f"a = Add(d, {mask})  p = Softmax{softmax}(a)  y = MatMul(p, x)"
    )


FUSIONS = {
    "batch norm and residual": (
        IMAGE,
        f"{CONV}  n = {NORM}  r = Add(x, n)  y = Relu(r)",
        "fused_conv",
    ),
    "scales and relu6": (
        IMAGE,
        f"{CONV}  s = Mul(by_channel, c)  t = Sub(s, half)  y = Clip(t, zero, six)",
        "fused_conv",
    ),
    "scales after hardswish": (
        IMAGE,
        f"{CONV}  {HARDSWISH}  q = Mul(h, by_channel)  y = Add(q, half)",
        "fused_conv batch_norm",
    ),
    "scale after a residual": (
        IMAGE,
        f"{CONV}  r = Add(c, x)  s = Div(r, two)  y = Relu(s)",
        "fused_conv batch_norm relu",
    ),
    "silu": (IMAGE, f"{CONV}  s = Sigmoid(c)  y = Mul(s, c)", "fused_conv"),
    "transposed": (
        IMAGE,
        f"c = ConvTranspose<strides = [2, 2]>(x, w)  n = {NORM}  y = Relu(n)",
        "conv_transpose relu",
    ),
    "gelu": (ROWS, f"t = Transpose(m)  p = MatMul(x, t)  c = Add(b, p)  {GELU}", "linear"),
    "gemm": (ROWS[0], f"c = Gemm<transB = 1>(x, m, b)  y = {NORM}", "linear"),
    "layer norm": (ROWS, layer_norm(), "layer_norm"),
    "attention": (ROWS, attention(), "attention"),
    "attention to padding alone": (ROWS, attention(mask="hidden"), "attention"),
    # What only looks like the above.
    "a value read twice": (IMAGE, f"{CONV}  r = Relu(c)  y = Sub(r, c)", "fused_conv relu"),
    "a value added to itself": (IMAGE, f"{CONV}  y = Add(c, c)", "fused_conv"),
    "a scale by column": (IMAGE, f"{CONV}  y = Mul(c, by_column)", "fused_conv"),
    "a residual that broadcasts": (IMAGE, f"{CONV}  y = Add(c, by_column)", "fused_conv"),
    "a number that adds an axis": (IMAGE, f"{CONV}  y = Mul(c, deep)", "fused_conv"),
    "a constant divided": (IMAGE, f"{CONV}  s = Sub(two, c)  y = Relu(s)", "fused_conv relu"),
    "another clip": (IMAGE, f"{CONV}  y = Clip(c, zero, three)", "fused_conv"),
    "another root": (ROWS, f"c = Neg(x)  {GELU.replace('root', 'two')}", "erf"),
    "a norm of axis 1": (ROWS[:, :4], f"c = MatMul(x, m)  y = {NORM}", "linear batch_norm"),
    "a norm of another axis": (ROWS, layer_norm("<axes = [1]>"), ""),
    "a softmax of another axis": (ROWS, attention("<axis = 1>", "one"), "matmul softmax matmul"),
}


def assert_fused(model, x, expected, calls):
    (theirs,) = node_by_node(model).run(None, {"x": x})
    evaluator = Evaluator(model)
    calls.clear()
    (ours,) = evaluator.run(None, {"x": x})
    assert [name for name, _ in calls] == expected.split()
    assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)
    assert ours.flags.c_contiguous
    assert evaluator.run(None, {"x": x})[0].tobytes() == ours.tobytes()


@pytest.mark.parametrize("name", FUSIONS)
def test_fusing_keeps_the_result(name, calls):
    x, body, expected = FUSIONS[name]
    assert_fused(model_of(body, **CONSTANTS), x, expected, calls)


@pytest.mark.parametrize(
    ("opset", "x", "body", "expected"),
    [
        (18, ROWS, layer_norm("", ", last"), "layer_norm"),
        (20, ROWS, 'p = MatMul(x, m)  y = Gelu<approximate = "tanh">(p)', "linear"),
        (10, IMAGE, f"{CONV}  y = Clip<min = 0.0, max = 6.0>(c)", "fused_conv"),
        (11, ROWS, attention("", "one"), "matmul softmax matmul"),
    ],
)
def test_fusing_follows_the_opset(opset, x, body, expected, calls):
    assert_fused(model_of(body, opset=opset, **CONSTANTS), x, expected, calls)


def test_any_value_can_be_asked_for():
    model = model_of(f"{CONV}  y = Relu(c)", **CONSTANTS)
    evaluator, feeds = Evaluator(model), {"x": IMAGE}
    expected = ReferenceEvaluator(model).run(["c", "y"], feeds)
    assert_allclose(evaluator.run(["c", "y"], feeds), expected, atol=1e-4)
    assert_allclose(evaluator.run(None, feeds, intermediate=True)["c"], expected[0], atol=1e-4)
    with pytest.raises(RuntimeError, match="Unable to find output name 'z'"):
        evaluator.run(["z"], feeds)
    with pytest.raises(RuntimeError, match="Unable to find input 'x'"):
        evaluator.run(None, {})


def test_changing_a_result_changes_no_later_run():
    model = model_of("y = Neg(b)  z = Reshape(y, x)", outputs="y, z", b=np.float32([1, 2]))
    evaluator = Evaluator(model)
    for _ in range(2):
        y, z = evaluator.run(None, {"x": np.array([2, 1])})
        assert (y.tolist(), z.tolist()) == ([-1, -2], [[-1], [-2]])
        y[:] = z[:] = 0


def test_changing_a_sequences_item_changes_no_later_run():
    body = "n = Neg(b)  y = SequenceConstruct(n)  z = SequenceAt(y, x)"
    evaluator = Evaluator(model_of(body, outputs="y, z", b=np.float32([1, 2])))
    for _ in range(2):
        (y,), z = evaluator.run(None, {"x": np.array(0)})
        assert y.tolist() == z.tolist() == [-1, -2]
        y[:] = z[:] = 0


def test_random_numbers_are_not_folded():
    evaluator = Evaluator(model_of("y = RandomUniform<shape = [16]>()", inputs=""))
    assert not np.array_equal(evaluator.run(None, {}), evaluator.run(None, {}))


@pytest.mark.parametrize("flag", [False, True])
def test_a_subgraph_reads_the_values_around_it(flag):
    branches = "then_branch = g () => (t) { t = Sub(c, r) }, else_branch = g () => (e) {e = Neg(b)}"
    model = model_of(f"{CONV}  r = Relu(c)  y = If<{branches}>(flag)", "x, flag", **CONSTANTS)
    feeds = {"x": IMAGE, "flag": np.array(flag)}
    expected = ReferenceEvaluator(model).run(None, feeds)
    assert_allclose(Evaluator(model).run(None, feeds), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        # An input of the body.
        ("y = Loop<body = g (i, go, x) => (go, t) { t = Add(x, two) }>(count, flag, n)", 1),
        # An initializer of the branch.
        (
            "y = If<then_branch = g () => (t) <float x = {7}> { t = Neg(x) }, "
            "else_branch = g () => (e) { e = Neg(n) }>(flag)",
            -7,
        ),
        # Neither, but read from two graphs down.
        (
            "y = Loop<body = g (i, go, s) => (go, t) { t = If<then_branch = g () => (u) "
            "{ u = Mul(s, n) }, else_branch = g () => (e) { e = Neg(s) }>(go) }>(count, flag, x)",
            27,
        ),
    ],
)
def test_a_subgraphs_own_names_hide_those_around_it(body, expected):
    model = model_of(f"n = Neg(x)  {body}", two=2, count=np.array(2), flag=np.array(True))
    assert Evaluator(model).run(None, {"x": np.array(3, np.float32)}) == [expected]


def test_the_callers_operator_can_read_any_value_from_its_context():
    class Identity(OpRun):
        def need_context(self):
            return True

        def _run(self, x, context):
            return (x + context["n"] + context["two"],)

    evaluator = Evaluator(model_of("n = Neg(x)  y = Identity(x)", two=2), new_ops=[Identity])
    assert (evaluator.run(None, {"x": IMAGE})[0] == 2).all()


@pytest.mark.parametrize(
    "body",
    [
        f"{CONV}  x = Neg(x)  r = Relu(c)  y = Sub(r, x)",
        "t = Neg(x)  u = Abs(t)  t = Neg(b)  y = Div(u, t)",
    ],
)
def test_a_name_can_be_used_again_as_in_onnxs_evaluator(body):
    model, feeds = model_of(body, **CONSTANTS), {"x": IMAGE[..., :4]}
    expected = ReferenceEvaluator(model).run(None, feeds)
    assert_allclose(Evaluator(model).run(None, feeds), expected, atol=1e-4)


@pytest.mark.parametrize(
    "body",
    [
        "c = MatMul(x, m)  s = Mul(c, large)  y = Mul(s, large)",
        "c = MatMul(x, m)  y = Mul(c, largest)",
        f"{CONV.replace(', b)', ')')}  r = Relu(c)  s = Mul(r, large)  y = Mul(s, large)",
    ],
)
def test_a_scale_is_not_folded_if_that_would_overflow(body):
    model = model_of(body, large=1e25, largest=3e38, m=2 + abs(CONSTANTS["m"]), w=CONSTANTS["w"])
    feeds = {"x": IMAGE[..., :4] * np.float32(1e-30)}
    (expected,) = ReferenceEvaluator(model).run(None, feeds)
    assert_allclose(Evaluator(model).run(None, feeds)[0], expected, atol=1e-5 * expected.max())


def test_a_model_can_be_read_from_a_path(tmp_path):
    onnx.save(model_of("y = Neg(x)"), tmp_path / "model.onnx")
    assert Evaluator(tmp_path / "model.onnx").run(None, {"x": np.array(1.0)}) == [-1]


def test_the_callers_operator_is_neither_replaced_nor_fused():
    class Relu(OpRun):
        def _run(self, x):
            return (np.full_like(x, 7),)

    evaluator = Evaluator(model_of(f"{CONV}  y = Relu(c)", **CONSTANTS), new_ops=[Relu])
    assert (evaluator.run(None, {"x": IMAGE})[0] == 7).all()


def test_a_value_is_freed_after_its_last_use():
    body = " ".join(f"v{n + 1} = Neg(v{n})" for n in range(20))
    evaluator, x = Evaluator(model_of(body, "v0", "v20")), np.ones(2**17)
    tracemalloc.start()
    try:
        evaluator.run(None, {"v0": x})
        assert tracemalloc.get_traced_memory()[1] < 3 * x.nbytes
    finally:
        tracemalloc.stop()


def test_threads_share_an_evaluator_at_any_batch_size():
    evaluator = Evaluator(model_of(FUSIONS["scales after hardswish"][1], **CONSTANTS))
    x = normal(7, 4, 6, 6)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda n: evaluator.run(None, {"x": x[:n]})[0], range(8)))
    for count, y in enumerate(results):
        np.testing.assert_array_equal(y, results[-1][:count], strict=True)


# Published models


@pytest.mark.parametrize(
    ("read", "inputs", "fused"),
    [
        (partial(rapidocr, "ch_PP-OCRv4_det"), pages(1, 96, 160), {"fused_conv": 62, "relu": 1}),
        (partial(rapidocr, "ch_PP-OCRv4_rec"), pages(2, 48, 160), {"attention": 2, "linear": 9}),
        (partial(rapidocr, "ch_ppocr_mobile_v2.0_cls"), pages(2, 48, 192), {"batch_norm": 0}),
        (minilm, sentences(2, 12), {"linear": 36, "attention": 6, "layer_norm": 13, "erf": 0}),
    ],
    ids=["detector", "recogniser", "classifier", "MiniLM"],
)
def test_a_published_model_matches_onnx_runtime(read, inputs, fused, calls):
    model = read()
    session = onnxruntime.InferenceSession(model)
    feeds = {given.name: array for given, array in zip(session.get_inputs(), inputs, strict=True)}
    (expected,) = session.run(None, feeds)
    assert np.ptp(expected) > 0.5
    for load in (node_by_node, Evaluator):
        calls.clear()
        (y,) = load(model).run(None, feeds)
        assert_allclose(y, expected, rtol=0, atol=2e-4, strict=True)
    counts = Counter(name for name, _ in calls)
    assert {name: counts[name] for name in fused} == fused
