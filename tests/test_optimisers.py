"""The optimisers: steps worked by hand, and what they do to their targets."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opdeck import ops as unpinned
from opdeck.core.plan_cache import recent as plans
from opdeck.testing.cases import FORMS, HOST_FORMS

pytestmark = pytest.mark.kernels

STATES = {
    "sgd": (),
    "momentum_sgd": ("v",),
    "nesterov_ag": ("v",),
    "adagrad": ("h",),
    "adadelta": ("msg", "msdx"),
    "adam": ("m", "v", "vhat"),
    "adamw": ("m", "v"),
}
STATEFUL = [name for name, state in STATES.items() if state]
each_optimiser = pytest.mark.parametrize("name", STATES)


def arguments_of(name, dtype=np.float64):
    rng, shape = np.random.default_rng(0), (3, 37)
    arguments = {key: rng.standard_normal(shape).astype(dtype) for key in ("param", "grad")}
    arguments |= {key: rng.uniform(0.5, 2, shape).astype(dtype) for key in STATES[name]}
    return arguments | ({"step": 2} if name.startswith("adam") else {})


def stepped(op, arguments):
    op(**arguments)
    return [arguments[key] for key in ("param", *STATES[op.name])]


def assert_refused_unchanged(op, arguments, error, message):
    before = {key: np.copy(value) for key, value in arguments.items()}
    with pytest.raises(error, match=f"^{op.name}: {message}"):
        op(**arguments)
    for key, value in arguments.items():
        assert_array_equal(value, before[key], key)


ADAM = {"step": 2, "lr": 1, "beta1": 0.5, "beta2": 0.75, "eps": 1}
RATE = (1 - 0.75**2) ** 0.5 / (1 - 0.5**2)


@pytest.mark.parametrize(
    ("name", "options", "before", "grad", "after"),
    [
        ("sgd", {"lr": 0.5}, [1], 4, [-1]),
        ("momentum_sgd", {"lr": 2, "momentum": 0.5}, [10, 2], 3, [5, -5]),
        ("momentum_sgd", {"lr": 1, "nesterov": True}, [0, 0], 1, [-1.9, -1]),
        ("nesterov_ag", {"lr": 1}, [0, 0], 1, [-2.71, -1]),
        ("adagrad", {"lr": 3, "eps": 1}, [0, 9], 4, [-2, 25]),
        ("adadelta", {"rho": 0.5, "eps": 1}, [0, 14, 3], 4, [-2, 15, 3.5]),
        ("adam", ADAM, [0, 2, 0], 4, [-RATE, 3, 4]),
        ("adam", ADAM, [0, 2, 0, 25], 4, [-RATE / 2, 3, 4, 25]),
        ("adam", ADAM, [0, 2, 0, 1], 4, [-RATE, 3, 4, 4]),
        ("adam", ADAM | {"eta": 0.5, "weight_decay": 0.25}, [8, 2, 0], 4, [7 - RATE / 2, 3, 4]),
        # The corrected means are 3 / 0.75 and 7 / 0.4375, so the step is lr * 4 / (4 + 1).
        ("adamw", ADAM | {"lr": 0.5, "weight_decay": 0.25}, [8, 2, 4], 4, [7 - 0.4, 3, 7]),
        ("adamw", {"step": 1}, [1, 0, 0], 0, [1 - 1e-5, 0, 0]),
    ],
)
def test_one_step(ops, name, options, before, grad, after):
    param, *state = targets = np.repeat(np.float64(before)[:, None], 19, axis=1)
    assert ops[name](param, np.full(19, grad), *state, **options) is None
    assert_allclose(targets.T, [after] * 19, rtol=1e-15)


@each_optimiser
def test_no_gradient_changes_nothing(ops, name):
    expected = arguments_of(name)
    for _ in range(2):
        arguments = arguments_of(name) | {"grad": None}
        for key, got in zip(("param", *STATES[name]), stepped(ops[name], arguments), strict=True):
            assert_array_equal(got, expected[key])


@each_optimiser
def test_a_target_is_updated_however_it_lies(ops, name):
    expected = stepped(ops[name], arguments_of(name))
    forms = [FORMS["strided"], FORMS["reversed"], HOST_FORMS["byte-swapped"], np.asfortranarray]
    for form in forms:
        arguments = {k: form(v) if np.ndim(v) else v for k, v in arguments_of(name).items()}
        assert_array_equal(stepped(ops[name], arguments), expected)


def test_interleaved_targets_do_not_overlap(ops):
    memory = np.zeros((5, 3))
    ops.momentum_sgd(memory[:, 0], np.ones(5), memory[:, 1], lr=1, nesterov=True)
    assert_allclose(memory, [[-1.9, -1, 0]] * 5)


def test_the_gradient_may_overlap_a_target(ops):
    memory = np.arange(101.0)
    ops.sgd(memory[1:], memory[:-1], lr=1)
    assert_array_equal(memory, [0] + [1] * 100)


@pytest.mark.parametrize("name", STATEFUL)
def test_a_float16_parameter_takes_float32_state(ops, name):
    arguments = arguments_of(name, np.float32)
    halves = {key: np.float16(arguments[key] * 1e-3) for key in ("param", "grad")}
    widened = arguments_of(name, np.float32) | {k: np.float32(v) for k, v in halves.items()}
    param, *state = stepped(ops[name], widened)
    got = stepped(ops[name], arguments | halves)
    for ours, expected in zip(got, [np.float16(param), *state], strict=True):
        assert_array_equal(ours, expected, strict=True)
    message = f"{STATES[name][0]} has dtype float16, but"
    assert_refused_unchanged(ops[name], arguments_of(name, np.float16), TypeError, message)


@each_optimiser
def test_a_refused_target_leaves_the_parameter_and_all_its_state_unchanged(ops, name):
    op = ops[name]
    op(**arguments_of(name))  # The refusals must also hold once there is a plan.
    for key in ("param", *STATES[name]):
        arguments = arguments_of(name)
        target = arguments[key]
        for bad, error, message in [
            (HOST_FORMS["read-only"](target), ValueError, f"{key} is read-only"),
            (np.broadcast_to(target[0], target.shape), ValueError, f"{key} is read-only"),
            (target.tolist(), TypeError, f"{key} is written to, so must be an array"),
            (target.astype(int), TypeError, f"{key} has dtype int64, but is updated with floats"),
            (target[:2], ValueError, r"\w+ has shape .*, but param has shape"),
        ]:
            assert_refused_unchanged(op, arguments | {key: bad}, error, message)


@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.parametrize("shift", [0, 110])
def test_targets_that_overlap_are_refused(ops, name, shift):
    ops[name](**arguments_of(name))
    memory, last = np.ones(222), STATES[name][-1]
    shared = {"param": memory[:111].reshape(3, 37), last: memory[shift:][:111].reshape(3, 37)}
    message = f"param and {last} share memory"
    assert_refused_unchanged(ops[name], arguments_of(name) | shared, ValueError, message)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("sgd", {"lr": -1}, ValueError, "lr is -1.0, but must be finite and at least 0"),
        ("sgd", {"lr": np.nan}, ValueError, "lr is nan"),
        ("sgd", {"lr": "fast"}, TypeError, "lr is 'fast', but must be a number"),
        ("sgd", {"grad": 1.0}, ValueError, r"grad has shape \(\), but param has shape \(3, 37\)"),
        ("momentum_sgd", {"momentum": 2}, ValueError, "momentum is 2.0, but must be from 0 to 1"),
        ("momentum_sgd", {"nesterov": 0.5}, TypeError, "nesterov is 0.5, but must be True or"),
        ("adadelta", {"eps": -1}, ValueError, "eps is -1.0"),
        ("adam", {"step": 0}, ValueError, "step is 0, but must be at least 1"),
        ("adam", {"step": 1.0}, TypeError, "step is 1.0, but must be an integer"),
        ("adamw", {"weight_decay": -1}, ValueError, "weight_decay is -1.0, but must be finite"),
        ("adam", {"beta2": 1}, ValueError, "beta2 is 1.0, but must be below 1"),
    ],
)
def test_a_bad_option_is_refused_even_after_a_good_one(name, change, error, message):
    op = getattr(unpinned, name)
    good = {key: op._definition.options[key] for key in change.keys() - {"grad", "step"}}
    op(**arguments_of(name) | good)
    assert_refused_unchanged(op, arguments_of(name) | change, error, message)


def test_a_schedule_takes_effect_and_fills_no_cache(ops):
    param, m, v = np.zeros((3, 5))
    ops.adam(param, np.ones(5), m, v, step=1, lr=1.0, eps=0)
    before = dict(plans)
    for step in range(2, 30):
        ops.adam(param, np.ones(5), m, v, step=step, lr=np.float64(step), eps=0)
    assert plans == before
    # With a constant gradient, each step of Adam is as long as its learning rate.
    assert_allclose(param, -sum(range(30)))


@each_optimiser
def test_a_step_does_not_depend_on_where_its_arrays_start(ops, name):
    op = getattr(ops, name)
    expected = stepped(op, arguments_of(name, np.float32))
    for offset in range(1, 17):
        arguments = arguments_of(name, np.float32)
        memory = np.zeros(arguments["param"].size + 32, np.float32)
        param = memory[offset : offset - 32].reshape(arguments["param"].shape)
        param[...] = arguments["param"]
        assert_array_equal(stepped(op, arguments | {"param": param}), expected)
        assert not memory[:offset].any()
        assert not memory[offset - 32 :].any()
