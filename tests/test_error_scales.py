"""`verifying()` judges each element by its own terms: small faults fail, and right kernels pass."""

import numpy as np
import pytest

import opdeck
from opdeck import MismatchError, registry
from opdeck.core.abstract_eval import abstract_eval
from opdeck.core.dtypes import is_float
from opdeck.core.reference import evaluate
from opdeck.core.tree import leaves, map_leaves
from opdeck.core.verification import Expectation
from opdeck.ops.samples.roi import random_boxes
from opdeck.testing.cases import backward_arguments, in_dtype, outputs_of, samples_of

from .conftest import BUILT_IN

WHOLE_NUMBERS = ("ctc_greedy_decode", "inverse_permutation", "nms")
FORWARD = [name for name in BUILT_IN if name not in WHOLE_NUMBERS]
BACKWARD = [f"{name}_backward" for name in FORWARD if registry.get(name)._definition.gradient]


# Small faults fail


class Call:
    """One float32 call, with a right answer in which faults can be planted."""

    def __init__(self, definition, arguments):
        options = in_dtype(definition, arguments, np.float32)
        self.arrays = definition.bind_arrays((), options)
        self.definition = definition.for_call(self.arrays, options)
        call = abstract_eval(self.definition, self.arrays, options)
        self.options, self.outputs = call.options, call.outputs
        self.expectation = Expectation(self.definition, self.arrays, self.options)
        self.exact = self._answer(self.expectation._result, self.expectation._mutated)

    def _evaluate(self, arrays, precision=np.float64):
        return self._answer(*evaluate(self.definition, arrays, self.options, precision))

    def _answer(self, result, updated):
        return map_leaves(lambda _, part: np.asarray(part), self.outputs, result), updated

    def parts(self, answer):
        return leaves([answer[0], list(answer[1].values())])

    def uncancelled(self, rng):
        """List, for each part, the positions of its sound elements, the smallest first.

        No error scale has a say in this. An element has cancelled if jogging the data changes it a
        hundred times as much, in proportion, or if the reference loses it in float32. One that is
        near to underflow counts as 0.
        """

        def jog(array):
            return array * (1 + 1e-9 * rng.standard_normal(array.shape))

        roles = self.definition.roles.values()
        jogged = [
            map_leaves(jog, array) if role in ("data", "state") else array
            for array, role in zip(self.arrays, roles, strict=True)
        ]
        answers = self.exact, self._evaluate(jogged), self._evaluate(self.arrays, np.float32)
        found = []
        with np.errstate(all="ignore"):
            for parts in zip(*map(self.parts, answers), strict=True):
                exact, moved, rounded = (part.astype(float).ravel() for part in parts)
                change = np.maximum(abs(moved / exact - 1) / 1e-7, abs(rounded / exact - 1) / 1e-3)
                sound = np.flatnonzero((abs(exact) > 1e-25) & (abs(exact) < 1e38) & (change < 1))
                found.append(sound[np.argsort(abs(exact[sound]))])
        return found

    def passes(self, part=0, where=(), factor=1):
        """Tell whether the right answer passes, with some elements multiplied by `factor`."""
        with np.errstate(over="ignore"):
            result = map_leaves(lambda s, a: a.astype(s.dtype, "C"), self.outputs, self.exact[0])
            updated = {n: map_leaves(np.float32, a) for n, a in self.exact[1].items()}
        updated = {n: map_leaves(np.array, a) for n, a in updated.items()}
        if len(where):
            self.parts((result, updated))[part].flat[where] *= factor
        arrays = [
            updated.get(n, a) for n, a in zip(self.definition.arrays, self.arrays, strict=True)
        ]
        try:
            self.expectation.require("planted", result, arrays, self.outputs)
        except MismatchError:
            return False
        return True


def calls_of(name, rng):
    """Yield the op's samples, and its workload unless the reference takes seconds over that."""
    definition = registry.get(name)._definition
    yield from samples_of(definition, rng)
    if "roi" in name:
        return
    rng = np.random.default_rng(0)  # So that adding a sample leaves the workload as it is.
    if definition.forward:
        forward = registry.get(definition.forward.name)
        yield backward_arguments(forward, forward._definition.workload(rng), rng)
    else:
        yield definition.workload(rng)


def test_only_three_ops_have_no_floating_point_result(rng):
    for name in WHOLE_NUMBERS:
        definition = registry.get(name)._definition
        for sample in samples_of(definition, rng):
            assert not any(is_float(spec.dtype) for spec in leaves(outputs_of(definition, sample)))


@pytest.mark.parametrize("name", FORWARD + BACKWARD)
def test_a_small_fault_fails_in_every_part_of_every_sample(name, rng):
    missed, tried = [], 0
    for number, arguments in enumerate(calls_of(name, rng)):
        call = Call(registry.get(name)._definition, arguments)
        assert call.passes()
        for part, sound in enumerate(call.uncancelled(rng)):
            if len(sound) and call.parts(call.exact)[part].dtype.kind == "f":
                tried += 1
                if call.passes(part, sound[len(sound) // 2 :][:1], 1.001):
                    missed.append(f"0.1% in the median of part {part} of sample {number}")
                if call.passes(part, sound[: 1 + len(sound) // 10], 0):
                    missed.append(f"zeros for the least tenth of part {part} of sample {number}")
    assert tried
    assert missed == []


def negate_the_first_channel(y):
    y[:, 0] *= -1


FAINT = np.random.default_rng(0).standard_normal((1, 3, 4, 4)) * [[[1e-8]], [[1]], [[1]]]
HIDDEN_BY_THE_LARGEST = {
    "zeros beside 1e7": ("sigmoid", [1e7, 0, 1, -2], {}, lambda y: y.fill(0)),
    "a long softmax 15% off": (
        "softmax",
        np.random.default_rng(0).uniform(-1, 1, 140_001) * np.r_[4, np.ones(140_000)] + 3,
        {},
        lambda y: np.multiply(y, 1.15, out=y),
    ),
    "anything beside a mask": ("softmax", [1, 2, -1e9], {}, lambda y: y.fill(7)),
    "a faint channel negated": (
        "average_pool",
        FAINT,
        {"kernel_size": 2},
        negate_the_first_channel,
    ),
}


@pytest.mark.parametrize("case", HIDDEN_BY_THE_LARGEST)
def test_a_fault_that_large_values_hide_from_api_1_fails_under_api_2(catalogues, case):
    name, x, options, spoil = HIDDEN_BY_THE_LARGEST[case]
    x, right = np.float32(x), registry.get(name, backend="cython")

    def wrong(x, *, out, **given):
        spoil(right(x, **given, out=out))

    for api in (1, 2):
        opdeck.Backend(f"api{api}", device="cpu", api=api).kernel(name)(wrong)
    with registry.verifying():
        registry.get(name, backend="api1")(x, **options)
        with pytest.raises(MismatchError, match=f"^{name} on api2: the result is"):
            registry.get(name, backend="api2")(x, **options)


# Right kernels pass


def photograph(rng, channels, side):
    """Whole numbers from 0 to 255: shading with grain, a blown-out sky and a black shadow."""
    rows, columns = np.indices((side, side)) / side
    phases = rng.uniform(0, 6, (2, channels, 1, 1))
    light = 130 + 170 * np.sin(5 * rows + phases) * np.cos(3 * columns + phases / 2)
    light *= np.where(rows + columns > 1.5, 0.02, 1)
    return np.clip(np.round(light + 2 * rng.standard_normal(light.shape)), 0, 255)


def activations(rng, channels, side):
    """After a ReLU: mostly zeros, in patches, with channels of very different strengths."""
    smooth = photograph(rng, channels, side) / 100 + 0.3 * rng.standard_normal((side, side))
    return np.maximum(smooth - 1.5, 0) * np.exp(2 * rng.standard_normal((channels, 1, 1)))


def layers(rng, x):
    """Yield ordinary calls on a batch of feature maps."""
    channels, side = x.shape[1:3]
    per_channel = [np.float32(rng.uniform(0.5, 2, channels)) for _ in range(4)]
    weight = np.float32(rng.standard_normal((channels, channels, 3, 3)) / 17)
    regions = random_boxes(rng, 3, (3, side), (side, side)), [0, 1, 1]
    scores = x[:, :, 0].transpose(2, 0, 1) / 8
    yield "conv", (x, weight, per_channel[0]), {"padding": 1}
    yield "conv", (x, np.abs(weight)), {"stride": 2}
    yield "conv_transpose", (x, weight), {}
    yield "average_pool", (x,), {"kernel_size": 3, "stride": 2}
    yield "group_norm", (x, *per_channel[:2]), {"groups": 8}
    yield "batch_norm", (x, *per_channel), {"training": True}
    yield "layer_norm", (x[0, :4], x[1, 0, 0], x[1, 1, 0]), {}
    yield "rms_norm", (x[0, :4],), {"axis": 1}
    yield "local_response_norm", (x,), {}
    yield "softmax_cross_entropy", (x, x.argmax(axis=1)), {"reduction": "none"}
    yield "ctc_loss", (scores, [[3, 4, 4], [9, 1, 2]]), {"reduction": "none"}
    yield "lstm_cell", (x[0, 0, :, : side // 4], x[0, 1] - x[0, 2]), {}
    for name in ("softmax", "log_softmax"):
        yield name, (x,), {"axis": 1}
    for name in ("roi_average_align", "roi_max_align", "roi_average_pool"):
        yield name, (x, *regions), {"output_size": 3}
    for name in ("sigmoid", "tanh", "softplus", "elu", "erfc", "gelu", "silu"):
        yield name, (x[0, :4] - x[1, :4],), {}


@pytest.mark.parametrize("source", [photograph, activations])
def test_right_kernels_pass_on_lifelike_data(ops, rng, source):
    for name, arrays, options in layers(rng, np.float32(source(rng, 32, 12))):
        with registry.verifying():
            y, pullback = ops[name].vjp(*arrays, **options)
            gradients = pullback(*(rng.standard_normal(part.shape) for part in leaves(y)))
        assert np.isfinite(gradients[0]).all()


@pytest.mark.parametrize("name", ["fused_conv", "linear"])
@pytest.mark.parametrize(("activation", "end"), [("gelu", -39), ("gelu_tanh", -22), ("silu", -750)])
def test_right_kernels_pass_far_in_an_activations_tail(kernels, rng, name, activation, end):
    pixels = (5,) if name == "fused_conv" else ()
    x, weight = rng.standard_normal((2, 3, *pixels)), rng.standard_normal((40, 3, *pixels))
    with registry.verifying():
        y, pullback = kernels[name].vjp(x, weight, np.linspace(end, 0, 40), activation=activation)
        dbias = pullback(np.ones_like(y))[2]
    assert ((dbias < 0) & (dbias > -1e-200)).any()


def test_max_align_is_not_swamped_by_a_large_pixel_of_small_weight(ops):
    x = np.float32([[[[1e8, 1]]]])
    y = ops.roi_max_align(x, [[0.5 - 2**-30, 0, 1.5 - 2**-30, 1]], output_size=1, sampling_ratio=1)
    assert y.item() == pytest.approx(1 + 1e8 * 2**-30, rel=1e-6)


# Declaring a scale


def declare_total(**settings):
    """Declare an op whose terms cancel, and whose float32 reference is its only kernel."""

    @opdeck.op(outputs=lambda x: opdeck.Spec(x.shape[:-1], x.dtype), **{"api": 2} | settings)
    def total(x):
        return x.cumsum(axis=-1)[..., -1]

    return total


CANCELLING = np.float32([[1e8, 1, -1e8]])


@pytest.mark.parametrize(
    "settings",
    [
        {"error_scale": "absolute"},
        {"error_scale": lambda x: np.abs(x).sum(axis=-1)},
        {"error_scale": lambda out: 1e8 * out},
        {"api": 1},
    ],
)
def test_an_op_may_be_off_by_roundings_of_the_terms_that_it_declares(catalogues, settings):
    with registry.verifying():
        assert declare_total(**settings)(CANCELLING) == 0


def test_an_op_that_declares_no_scale_is_held_to_its_own_size_and_told_so(catalogues):
    message = "the reference gives 1.0 .*; if terms cancel there, declare the op's error_scale"
    with registry.verifying(), pytest.raises(MismatchError, match=message):
        declare_total()(CANCELLING)


def test_a_scale_of_nan_allows_nothing(catalogues):
    with registry.verifying(), pytest.raises(MismatchError):
        declare_total(error_scale=lambda: np.nan)(CANCELLING)


def test_a_bad_scale_is_refused(catalogues):
    with pytest.raises(TypeError, match="total: error_scale is 'sum', but must be a function or"):
        declare_total(error_scale="sum")
    with pytest.raises(ValueError, match="total: error_scale needs an op that declares api=2"):
        declare_total(error_scale="absolute", api=1)
    message = r"total: error_scale gives shape \(1, 3\), but the reference gives \(1,\)"
    with registry.verifying(), pytest.raises(ValueError, match=message):
        declare_total(error_scale=lambda x: x)(CANCELLING)
