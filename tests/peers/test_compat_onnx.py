"""opdeck.compat.onnx, on ONNX's own node cases and beside ONNX Runtime."""

import re
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from onnx import helper
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

from opdeck.compat.onnx import OPERATORS
from opdeck.ops.samples.roi import random_boxes

NAMES = {operator.__name__ for operator in OPERATORS}
with warnings.catch_warnings(action="ignore"):
    CASES = {
        case.name: case
        for case in load_model_tests(kind="node")
        if len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in NAMES
    }
REFUSED = "test_roialign_mode_max"
COUNTS_OVERHANG = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# The cases that opdeck has no op for, besides those whose data is not floating-point.
ONNX_OWN = re.compile(
    "attention.*(softcap|qk_matmul|local_window_gqa_rank4_mask)|gemm_high_rank_transpose|peepholes"
    "|resize.*(tf_crop|antialias|exclude_outside|not_larger|not_smaller|symmetric|sizes_linear_py"
    "|downsample_scales.*align_corners|sizes_nearest)"
)


def evaluate(model, inputs, by=None):
    """Return a one-node model's results, having checked who works them out if `by` says."""
    evaluator = ReferenceEvaluator(model, new_ops=OPERATORS)
    (node,) = evaluator.rt_nodes_
    assert type(node) in OPERATORS
    results = evaluator.run(None, dict(zip(evaluator.input_names, inputs, strict=True)))
    assert by in (None, "onnx" if getattr(node, "_fallbacks", None) else "opdeck")
    return results


def on_onnx_runtime(model, inputs):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {f"in{n}": array for n, array in enumerate(inputs)})


def on_onnx(model, inputs):
    return ReferenceEvaluator(model).run(None, {f"in{n}": a for n, a in enumerate(inputs)})


def model_of(operator, opset, inputs, outputs=1, **attributes):
    names = [f"in{n}" for n in range(len(inputs))], [f"out{n}" for n in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(operator, *names, **attributes)],
        operator,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in zip(names[0], inputs, strict=True)
        ],
        list(map(helper.make_empty_tensor_value_info, names[1])),
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def test_every_operator_has_node_cases():
    assert {case.model.graph.node[0].op_type for case in CASES.values()} == NAMES
    assert len(NAMES) == 39
    assert len(CASES) >= 430


@pytest.mark.parametrize("name", sorted(CASES.keys() - {REFUSED, COUNTS_OVERHANG}))
def test_node_case(name):
    case = CASES[name]
    for inputs, expected in case.data_sets:
        before = [np.array(array) for array in inputs]
        served = not ONNX_OWN.search(name) and inputs[0].dtype.kind not in "iu"
        results = evaluate(case.model, inputs, "opdeck" if served else None)
        for ours, theirs in zip(results, map(np.asarray, expected), strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            # The tolerance for bfloat16 is that of onnx's own runner.
            rtol = 2**-6 if ours.dtype.name == "bfloat16" else case.rtol
            assert_allclose(np.float64(ours), np.float64(theirs), rtol, case.atol)
        np.testing.assert_equal(list(inputs), before)


def test_an_average_never_counts_what_hangs_over():
    inputs = [np.ones((1, 1, 3, 3), np.float32)]
    options = {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}
    (y,) = evaluate(model_of("AveragePool", 19, inputs, **options), inputs)
    assert y.tolist() == [[[[1, 1], [1, 1]]]]


def test_the_case_that_counts_what_hangs_over_follows_onnx_runtime():
    case = CASES[COUNTS_OVERHANG]
    inputs, (expected,) = case.data_sets[0]
    options = {a.name: helper.get_attribute_value(a) for a in case.model.graph.node[0].attribute}
    (y,) = evaluate(case.model, inputs)
    (theirs,) = on_onnx_runtime(model_of("AveragePool", 19, inputs, **options), inputs)
    assert_allclose(y, theirs, atol=1e-6)
    assert not np.allclose(y, expected, atol=1e-2)


def test_the_largest_weighted_corner_is_refused():
    with pytest.raises(NotImplementedError, match="roi_max_align"):
        evaluate(CASES[REFUSED].model, CASES[REFUSED].data_sets[0][0])


RNG = np.random.default_rng(0)
X, WEIGHT, BIAS, VECTOR = (
    RNG.standard_normal(s, np.float32) for s in ((2, 4, 7, 10), (4, 2, 3, 2), 4, 4)
)
BOXES = random_boxes(RNG, 60, (2, 6), (7, 10))
LAYER = {"strides": [2, 3], "group": 2}
POOL = {"kernel_shape": [3, 2], "strides": [2, 3]}
NO_ROI = np.float32([])


def normal(*shapes):
    return [RNG.standard_normal(shape, np.float32) for shape in shapes]


def resizing(mode, coordinates, **attributes):
    return {"mode": mode, "coordinate_transformation_mode": coordinates} | attributes


@pytest.mark.parametrize(
    ("operator", "opset", "inputs", "attributes"),
    [
        *(
            ("Conv", 11, [X, WEIGHT, BIAS], LAYER | {"auto_pad": p})
            for p in ("SAME_UPPER", "SAME_LOWER", "VALID")
        ),
        ("Conv", 11, [X, WEIGHT], LAYER | {"pads": [0, 1, 2, 3], "dilations": [2, 3]}),
        (
            "ConvTranspose",
            11,
            [X, WEIGHT, BIAS],
            LAYER | {"output_padding": [1, 2], "pads": [1, 0, 0, 1]},
        ),
        ("ConvTranspose", 11, [X, WEIGHT, BIAS], LAYER | {"output_shape": [12, 28]}),
        *(
            ("ConvTranspose", 11, [X, WEIGHT, BIAS], {"strides": [2, 1], "group": 2, "auto_pad": p})
            for p in ("SAME_UPPER", "SAME_LOWER")
        ),
        *(("MaxPool", 12, [X], POOL | {"outputs": 2, "storage_order": order}) for order in (0, 1)),
        ("MaxPool", 12, [np.int8(20 * X)], POOL | {"pads": [1, 1, 1, 1]}),
        ("AveragePool", 11, [X], POOL | {"auto_pad": "SAME_LOWER", "count_include_pad": 1}),
        ("RoiAlign", 10, [X, BOXES, np.arange(60) % 2], {"output_height": 2, "output_width": 3}),
        (
            "RoiAlign",
            16,
            [X, BOXES, np.arange(60) % 2],
            {"sampling_ratio": 2, "spatial_scale": 0.9},
        ),
        ("Softmax", 11, [X], {}),
        ("Softmax", 11, [X], {"axis": -2}),
        ("BatchNormalization", 9, [X, BIAS, VECTOR, BIAS, abs(VECTOR)], {}),
        ("BatchNormalization", 7, [X, *map(abs, normal(*[X.shape[1:]] * 4))], {"spatial": 0}),
        ("AveragePool", 19, [X], POOL | {"ceil_mode": 1, "count_include_pad": 1, "pads": [1] * 4}),
        ("LogSoftmax", 11, [X], {}),
        ("LayerNormalization", 17, [X, *normal((7, 10), (7, 10))], {"axis": 2, "outputs": 3}),
        ("Gemm", 13, normal((5, 3), (4, 5), (3, 1)), {"transA": 1, "transB": 1, "beta": 0.5}),
        ("GridSample", 16, [X, *normal((2, 3, 5, 2))], {"mode": "bilinear"}),
        *(
            ("Resize", 19, [X, NO_ROI, np.float32([1, 1, *scales])], attributes)
            for scales in ([2, 3], [0.5, 1.5])
            for attributes in (
                resizing("nearest", "asymmetric", nearest_mode="floor"),
                resizing("linear", "asymmetric"),
                resizing("linear", "pytorch_half_pixel"),
                resizing("cubic", "half_pixel", cubic_coeff_a=-0.5),
            )
        ),
        (
            "LSTM",
            14,
            [
                *normal((5, 3, 4), (2, 24, 4), (2, 24, 6), (2, 48)),
                np.int32([5, 2, 4]),
                *normal((2, 3, 6), (2, 3, 6)),
            ],
            {"direction": "bidirectional", "hidden_size": 6, "outputs": 3},
        ),
        (
            "LSTM",
            14,
            [
                *normal((3, 2, 4), (1, 8, 4), (1, 8, 2), (1, 16)),
                np.int32([0, 2]),
                *normal((1, 2, 2), (1, 2, 2)),
            ],
            {"hidden_size": 2, "outputs": 3},
        ),
        ("Attention", 23, [X, X, X, np.eye(7, dtype=np.int32)], {"is_causal": 1}),
        ("LRN", 13, [X], {"size": 3, "alpha": 0.5, "bias": 1.5}),
        (
            "NonMaxSuppression",
            11,
            [
                BOXES.reshape(2, 30, 4),
                RNG.random((2, 3, 30), np.float32),
                np.array([7]),
                *np.float32([[0.2], [0.3]]),
            ],
            {},
        ),
    ],
)
def test_more_forms_match_onnx_runtime(operator, opset, inputs, attributes):
    model = model_of(operator, opset, inputs, **attributes)
    expected = on_onnx_runtime(model, inputs)
    for ours, theirs in zip(evaluate(model, inputs, "opdeck"), expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiasing_that_excludes_the_outside_matches_onnx(mode):
    inputs = [X, NO_ROI, np.float32([1, 1, 0.6, 1.5])]
    model = model_of("Resize", 19, inputs, mode=mode, antialias=1, exclude_outside=1)
    assert_allclose(evaluate(model, inputs, "opdeck"), on_onnx(model, inputs), atol=1e-5)


@pytest.mark.parametrize(
    ("operator", "opset", "inputs", "attributes"),
    [
        ("MatMul", 13, [np.array([[2**40 + 1, 3]]), np.array([[5], [7]])], {}),
        ("Div", 14, [np.int32([-7, 7]), np.int32([2, 2])], {}),
        ("Relu", 14, [np.int8([-3, 4])], {}),
        ("Relu", 1, [X], {"consumed_inputs": [0]}),
        ("Gemm", 6, normal((2, 3), (3, 4), 4), {"broadcast": 1}),
        ("Swish", 24, [X], {"alpha": 2.0}),
        ("GlobalMaxPool", 22, [X[..., 0, 0]], {}),
        ("GridSample", 22, normal((1, 2, 5), (1, 3, 1)), {}),
        ("LayerNormalization", 17, [X, *normal((2, 1, 1, 10))], {}),
        ("Resize", 19, [X, NO_ROI, np.float32([1, 2, 1, 1])], {"mode": "linear"}),
        ("Resize", 19, [X, NO_ROI, np.float32([1, 1, 1, 0.5])], {}),
        ("Resize", 19, [np.uint8(abs(X)), NO_ROI, np.float32([1, 1, 2, 2])], {}),
        ("Attention", 23, [X, X, X], {"softcap": 2.0}),
    ],
)
def test_what_opdeck_lacks_falls_to_onnx(operator, opset, inputs, attributes):
    model = model_of(operator, opset, inputs, **attributes)
    (ours,), (theirs,) = evaluate(model, inputs, "onnx"), on_onnx(model, inputs)
    np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_an_attribute_can_come_from_a_function(dtype):
    node = helper.make_node("Gemm", ["x", "x"], ["y"])
    node.attribute.add(name="alpha", ref_attr_name="factor", type=onnx.AttributeProto.FLOAT)
    opsets = [helper.make_opsetid("", 13)]
    function = helper.make_function("test", "F", ["x"], ["y"], [node], opsets, ["factor"])
    evaluator = ReferenceEvaluator(function, new_ops=OPERATORS)
    for factor in (2.0, 5.0):
        (y,) = evaluator.run(None, {"x": np.array([[3]], dtype)}, attributes={"factor": factor})
        assert (y.dtype, y.tolist()) == (dtype, [[9 * factor]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("operator", ["Add", "Div"])
def test_threaded_arithmetic_has_the_bits_of_numpy(operator, dtype):
    x = RNG.standard_normal((2, 8, 96, 96)).astype(dtype)
    x.flat[:6] = 0.0, -0.0, np.inf, -np.inf, np.finfo(dtype).max, np.finfo(dtype).smallest_subnormal
    for number in (-0.3, 0.6, 1, 1.7, -0.0, np.finfo(dtype).max):
        for inputs in ([x, np.array(number, dtype)], [np.array([number], dtype), x]):
            model = model_of(operator, 14, inputs)
            with np.errstate(all="ignore"):
                (ours,), (theirs,) = evaluate(model, inputs, "opdeck"), on_onnx(model, inputs)
            np.testing.assert_array_equal(ours, theirs, strict=True)
            assert (np.signbit(ours) == np.signbit(theirs))[theirs == 0].all()


@pytest.mark.parametrize("most", [0, 1, 3, 40, 2**62])
@pytest.mark.parametrize("least_score", [-1, 0.5, 2])
def test_suppression_looks_as_deep_as_each_class_needs(most, least_score):
    rng = np.random.default_rng(1)
    corners = rng.uniform(0, 8, (2, 300, 2)) + 30 * (rng.random((2, 300, 1)) < 0.03)
    boxes = np.float32(np.concatenate([corners, corners + 10], axis=2))
    scores = np.float32(rng.integers(0, 50, (2, 5, 300)) / 50)  # Many are equal.
    inputs = [boxes, scores, np.array([most]), *np.float32([[0.3], [least_score]])]
    model = model_of("NonMaxSuppression", 11, inputs)
    (ours,), (theirs,) = evaluate(model, inputs), on_onnx_runtime(model, inputs)
    np.testing.assert_array_equal(ours, theirs, strict=True)


def test_a_repeated_index_keeps_its_last_value():
    inputs = [np.float32([[[4, 9]]]), np.array([[[1, 1]]])]
    (y,) = evaluate(model_of("MaxUnpool", 11, inputs, kernel_shape=[2], strides=[1]), inputs)
    assert y.tolist() == [[[0, 9, 0]]]


def test_opset_18_scales_by_group():
    inputs = [np.float32([[[1], [3], [5], [1]]]), np.float32([2, 3]), np.float32([10, 20])]
    (y,) = evaluate(model_of("GroupNormalization", 18, inputs, num_groups=2), inputs)
    assert_allclose(y.ravel(), [8, 12, 23, 17], rtol=1e-5)


def test_bfloat16_stays_bfloat16():
    x = np.array([[[1, 3, 2]]], helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16))
    (y,) = evaluate(model_of("AveragePool", 22, [x], kernel_shape=[2]), [x])
    assert (y.dtype, np.float32(y).tolist()) == (x.dtype, [[[2, 2.5]]])


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "error", "message"),
    [
        ("Conv", [X, WEIGHT], LAYER | {"pads": [1, 1]}, ValueError, "two values for each of 2"),
        ("MaxPool", [X], POOL | {"auto_pad": "SAME"}, ValueError, "auto_pad is 'SAME'"),
        (
            "MaxUnpool",
            [X, np.full(X.shape, 10**6)],
            POOL,
            IndexError,
            r"I\[0, 0, 0, 0\] is 1000000",
        ),
        ("Col2Im", [X[0], np.array([4, 4]), np.array([2, 2])], {}, ValueError, r"\(N, C \* 4, 9\)"),
        ("SoftmaxCrossEntropyLoss", [X[..., 0, 0], np.array([0, -1])], {}, IndexError, "is -1"),
    ],
)
def test_bad_nodes_are_refused(operator, inputs, attributes, error, message):
    with pytest.raises(error, match=message):
        evaluate(model_of(operator, 19, inputs, **attributes), inputs)
