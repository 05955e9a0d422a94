"""opdeck.compat.onnx, on ONNX's own node cases and beside ONNX Runtime."""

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


def evaluate(model, inputs):
    evaluator = ReferenceEvaluator(model, new_ops=OPERATORS)
    assert type(evaluator.rt_nodes_[0]) in OPERATORS
    return evaluator.run(None, dict(zip(evaluator.input_names, inputs, strict=True)))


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
    assert len(NAMES) == 15
    assert len(CASES) >= 150


@pytest.mark.parametrize("name", sorted(CASES.keys() - {REFUSED}))
def test_node_case(name):
    case = CASES[name]
    for inputs, expected in case.data_sets:
        before = [np.array(array) for array in inputs]
        for ours, theirs in zip(evaluate(case.model, inputs), expected, strict=True):
            assert_allclose(ours, np.asarray(theirs), case.rtol, case.atol, strict=True)
        np.testing.assert_equal(list(inputs), before)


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
    session = onnxruntime.InferenceSession(model.SerializeToString())
    expected = session.run(None, {f"in{n}": array for n, array in enumerate(inputs)})
    for ours, theirs in zip(evaluate(model, inputs), expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True)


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
