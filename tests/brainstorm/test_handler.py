"""opdeck.compat.brainstorm, beside the real NumpyHandler and in a real network."""

import copy
import inspect

import brainstorm as bs
import numpy as np
import pytest
from brainstorm.data_iterators import Minibatches
from brainstorm.handlers import NumpyHandler
from brainstorm.handlers.base_handler import Handler as Interface
from numpy.testing import assert_allclose, assert_array_equal

from opdeck.compat.brainstorm import Handler

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:brainstorm")

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape)


def matrices(count):
    return list(normal(count, 4, 5))


COND, LABELS = np.float64(RNG.integers(0, 3, (4, 5))), np.float64([[4], [0], [2], [4]])
IMAGES = normal(2, 7, 9, 3)
# The window, the padding and the stride. With the last, whole windows lie in the padding.
WINDOWS = [((2, 2), 0, (2, 2)), ((3, 2), 1, (2, 1)), ((2, 1), 3, (1, 2))]


def pooled(window, padding, stride, channels=3):
    counts = (np.array([7, 9]) + 2 * padding - window) // stride + 1
    return normal(2, *counts, channels)


def window_calls(window, padding, stride):
    y, argmax, dy = (pooled(window, padding, stride) for _ in range(3))
    NumpyHandler(np.float64).maxpool2d_forward_batch(
        IMAGES, window, y.copy(), padding, stride, argmax
    )
    pooling, dx = [IMAGES, window, y, padding, stride], normal(*IMAGES.shape)
    yield "maxpool2d_forward_batch", [*pooling, 0 * argmax]
    yield "maxpool2d_backward_batch", [*pooling, argmax, dx, dy]
    yield "avgpool2d_forward_batch", pooling
    yield "avgpool2d_backward_batch", [*pooling, dx, dy]
    weights, bias, y = normal(5, *window, 3), normal(5), pooled(window, padding, stride, 5)
    yield "conv2d_forward_batch", [IMAGES, weights, bias, y, padding, stride]
    yield "conv2d_backward_batch", [IMAGES, weights, padding, stride, dx, y, 2 * weights, bias]


CALLS = [
    *((name, [(2, 3)]) for name in ("allocate", "ones", "zeros")),
    *((name, matrices(1)) for name in ("create_from_numpy", "get_numpy_copy", "is_fully_finite")),
    ("is_fully_finite", [np.array([1, np.inf])]),
    *(
        (name, matrices(2))
        for name in (
            "copy_to",
            "set_from_numpy",
            "abs_t",
            "sign_t",
            "rel",
            "sigmoid",
            "tanh",
            "softmax_m",
        )
    ),
    *((name, [1 + COND, *matrices(1)]) for name in ("log_t", "sqrt_t")),
    *(
        (f"{name}_tt", matrices(3))
        for name in ("add", "subtract", "mult", "mult_add", "divide", "modulo")
    ),
    *(
        (f"{name}_mv", [normal(4, 5), normal(*shape), normal(4, 5)])
        for name in ("add", "subtract", "mult", "mult_add", "divide")
        for shape in ((1, 5), (4, 1))
    ),
    *((f"{name}_st", [0.3, *matrices(2)]) for name in ("add", "mult", "mult_add")),
    *((f"{name}_deriv", matrices(4)) for name in ("rel", "sigmoid", "tanh")),
    *((name, [*matrices(2), COND]) for name in ("copy_to_if", "add_into_if")),
    ("fill", [normal(4, 5), 0.3]),
    ("fill_if", [normal(4, 5), 0.3, COND]),
    ("clip_t", [normal(4, 5), -0.3, 0.6, normal(4, 5)]),
    *((name, [normal(3, 4), normal(4, 5), normal(3, 5)]) for name in ("dot_mm", "dot_add_mm")),
    *(
        (name, [normal(4, 3), normal(5, 4), normal(3, 5), True, True])
        for name in ("dot_mm", "dot_add_mm")
    ),
    *(
        ("sum_t", [normal(4, 5), axis, normal(*out)])
        for axis, out in ((None, ()), (0, (5,)), (1, (4, 1)))
    ),
    ("broadcast_t", [normal(2, 1, 3), 1, normal(2, 4, 3)]),
    ("binarize_v", [LABELS, normal(4, 5)]),
    ("index_m_by_v", [normal(4, 5), LABELS, normal(4, 1)]),
    ("merge_tt", [normal(2, 3, 1), normal(2, 3, 4), normal(2, 3, 5)]),
    ("split_add_tt", [normal(2, 3, 5), normal(2, 3, 1), normal(2, 3, 4)]),
    *(call for window in WINDOWS for call in window_calls(*window)),
]
RANDOM = {"fill_gaussian", "generate_probability_mask"}


def test_every_method_of_the_interface_is_compared_and_has_its_arguments():
    assert Interface.__abstractmethods__ - RANDOM <= {name for name, _ in CALLS}
    for name in Interface.__abstractmethods__:
        ours, theirs = (inspect.signature(getattr(kind, name)) for kind in (Handler, Interface))
        assert list(ours.parameters) == list(theirs.parameters), name


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "arguments"), CALLS, ids=[name for name, _ in CALLS])
def test_a_method_leaves_and_returns_what_the_numpy_handlers_does(name, arguments, dtype):
    ours = [a.astype(dtype) if isinstance(a, np.ndarray) else a for a in arguments]
    theirs = copy.deepcopy(ours)
    ours.append(getattr(Handler(dtype=dtype), name)(*ours))
    theirs.append(getattr(NumpyHandler(dtype), name)(*theirs))
    tolerance = 200 * np.finfo(dtype).eps
    for mine, expected in zip(ours, theirs, strict=True):
        if isinstance(expected, np.ndarray):
            assert (mine.shape, mine.dtype) == (expected.shape, expected.dtype)
            assert_allclose(mine, expected, rtol=tolerance, atol=tolerance)
        else:
            assert mine == expected


@pytest.mark.parametrize(
    ("table", "count"),
    [
        ("act_func", 2),
        ("act_func_deriv", 4),
        ("inplace_act_func", 1),
        ("inplace_act_func_deriv", 2),
    ],
)
def test_the_tables_of_activations_are_the_numpy_handlers(table, count):
    for name, function in getattr(NumpyHandler(np.float64), table).items():
        theirs = normal(count, 4, 5)
        ours = theirs.copy()
        function(*theirs)
        getattr(Handler(dtype=np.float64), table)[name](*ours)
        assert_allclose(ours, theirs, atol=1e-14)


def test_random_fills_follow_their_seed_as_the_numpy_handlers_do():
    def draws(handler):
        values, mask = handler.zeros((50, 3)), handler.zeros((50, 3))
        handler.fill_gaussian(5, 2, values)
        handler.generate_probability_mask(mask, 0.3)
        return np.stack([values, mask])

    assert_array_equal(draws(Handler(seed=3)), draws(NumpyHandler(np.float32, seed=3)))
    assert (draws(Handler(seed=3)) != draws(Handler(seed=4))).any()


def test_bad_input_is_refused_and_changes_nothing():
    out = np.ones((1, 3))
    with pytest.raises(IndexError, match="from 0 to 2"):
        Handler().binarize_v(np.array([[3.0]]), out)
    huge = np.broadcast_to(np.float32(0), (1, 4097, 4096, 1))
    with pytest.raises(ValueError, match="more elements than float32 can number"):
        Handler().maxpool2d_forward_batch(huge, (1, 1), out, 0, (1, 1), huge)
    with pytest.raises(ValueError, match="device is 'gpu', but must be 'cpu' or 'cuda'"):
        Handler(device="gpu")
    assert (out == 1).all()


def stripes(count):
    """Noisy images whose class is the direction of their stripes."""
    labels = RNG.integers(0, 2, count)
    pattern = np.indices((8, 8))[labels] % 2
    images = pattern[..., None] + 0.5 * normal(count, 8, 8, 1)
    return {"default": images[None], "targets": np.float64(labels)[None, :, None]}


def trained(handler, data):
    bs.global_rnd.set_seed(0)
    first, last = bs.tools.get_in_out_layers("classification", (8, 8, 1), 2, projection_name="FC")
    layers = bs.layers
    network = bs.Network.from_layer(
        first
        >> layers.Convolution2D(4, kernel_size=(3, 3), padding=1, activation="tanh")
        >> layers.Pooling2D((3, 3), type="max", stride=(2, 2), padding=1)
        >> layers.BatchNorm()
        >> layers.Convolution2D(4, kernel_size=(2, 2))
        >> layers.Pooling2D((2, 2), type="avg")
        >> layers.Dropout(drop_prob=0.1)
        >> layers.Lstm(5)
        >> last
    )
    network.set_handler(handler)
    network.initialize(bs.initializers.Gaussian(0.6), seed=1)
    trainer = bs.Trainer(
        bs.training.MomentumStepper(learning_rate=0.1, momentum=0.9), verbose=False
    )
    trainer.add_hook(bs.hooks.StopAfterEpoch(25))
    trainer.train(network, Minibatches(20, shuffle=False, **data))
    return network


def predictions(network, data):
    network.provide_external_data(data)
    network.forward_pass(training_pass=False)
    return network.get("Output.outputs.predictions")


def test_a_network_trains_as_on_the_numpy_handler_and_is_saved_and_reloaded(tmp_path):
    data, held_out = stripes(100), stripes(50)
    network = trained(Handler(dtype=np.float64, seed=2), data)
    theirs = trained(NumpyHandler(np.float64, seed=2), data)
    assert_allclose(network.get("parameters"), theirs.get("parameters"), atol=1e-8)
    expected = predictions(network, held_out)
    assert np.mean(expected.argmax(-1) == held_out["targets"][..., 0]) > 0.9

    network.save_as_hdf5(tmp_path / "network.h5")
    reloaded = bs.Network.from_hdf5(tmp_path / "network.h5")
    assert (type(reloaded.handler), reloaded.handler.dtype) == (Handler, np.float64)
    assert_array_equal(predictions(reloaded, held_out), expected)


def test_the_stored_description_never_changes():
    stored = {"@type": "OpdeckHandler", "device": "cpu", "dtype": "float32"}
    assert bs.get_description(Handler()) == stored
    assert bs.get_description(bs.create_from_description(stored)) == stored
