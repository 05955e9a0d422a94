"""The conformance kit catches each fault that is planted in a kernel, and says which."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import opdeck
from opdeck import DispatchError, MismatchError
from opdeck.core.tree import leaves
from opdeck.testing import Report, check

from .conftest import needs_threads

pytestmark = pytest.mark.usefixtures("catalogues")


def maps(rng):
    for channels_last in (True, False):
        yield {"x": rng.standard_normal((2, 3, 19)), "channels_last": channels_last}


def declare(fault=None, *, slope=2, surrogate=False, samples=maps):
    """Declare the op `double`, with a kernel that is right until `fault(x, out)` has run."""

    @opdeck.op(outputs=lambda x: x, samples=samples, layout="x")
    def double(x, *, channels_last=False):
        return 2 * x

    @double.backward(wrt="x", surrogate=surrogate)
    def double_backward(dy, x):
        return slope * dy

    backend = opdeck.Backend("planted", device="cpu", api=1)

    @backend.kernel("double")
    def _(x, *, out, channels_last):
        np.add(x, x, out=out)
        if fault:
            fault(x, out)

    return backend


def assert_caught(message, name="double"):
    with pytest.raises(MismatchError, match=f"(?s)^{name} on planted: {message}"):
        check("double", "planted")


def beyond(array, step):
    """View the element just before `array` (a step of -1) or just after it (1)."""
    end = array.reshape(-1)[::-step][:1]
    return as_strided(end, (2,), (step * array.itemsize,))[1:]


def nudge(out, roundings=100):
    out.flat[-1:] += roundings * np.finfo(out.dtype).eps * np.abs(out).max(initial=0)


def test_a_sound_kernel_passes_with_a_count_of_its_cases():
    declare()
    # Two samples and an empty one, in three dtypes, forward and backward.
    assert check("double") == Report("double", "planted", 18, 0, "reference")
    assert check("double", "planted") == Report("double", "planted", 9, 0, None)


FAULTS = {
    "float16 values": (
        lambda x, out: x.itemsize == 2 and nudge(out, 4),
        r"the result is .*float16",
    ),
    "float32 values": (lambda x, out: x.itemsize == 4 and nudge(out), r"the result is .*float32"),
    "float64 done in float32": (
        lambda x, out: np.copyto(out, np.float32(out)),
        r"the result is .*in sample 0: x=float64\[2, 3, 19\]",
    ),
    "a NaN": (lambda x, out: out.put(20, np.nan), r"the result is nan at \[0, 1, 1\]"),
    "an infinity": (lambda x, out: out.put(0, np.inf), "the result is inf"),
    "a write before out": (lambda x, out: beyond(out, -1).fill(0), "it wrote outside out"),
    "a write after out": (lambda x, out: beyond(out, 1).fill(0), "it wrote outside out"),
    "a write after an input": (lambda x, out: beyond(x, 1).fill(0), "it wrote outside x"),
    "a changed input": (lambda x, out: x.put(0, 0), "it changed its input x"),
    "a read after an input": (
        lambda x, out: np.add(out, 0 * beyond(x, 1), out=out),
        "two runs differ.* outside its inputs",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(fault):
    plant, message = FAULTS[fault]
    declare(plant)
    assert_caught(message)


def test_a_nan_that_goes_missing_is_caught():
    declare(
        lambda x, out: np.nan_to_num(out, copy=False),
        samples=lambda rng: [{"x": np.array([[[1.0, np.nan]]])}],
    )
    assert_caught(r"the result is 0.0 at \[0, 0, 1\], but the reference gives nan")


def whole_vectors_only(x, *, out, channels_last):
    width = x.shape[-1] // 8 * 8
    out[..., :width] = 2 * x[..., :width]


def accumulating(x, *, out, channels_last):
    out[...] = 0 * out + 2 * x


def wrong_when_channels_last(x, *, out, channels_last):
    out[...] = 2 * (x[..., ::-1] if channels_last else x)


def with_axes_confused(x, *, out, channels_last):
    out[...] = 2 * x.swapaxes(0, 1).reshape(x.shape)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (whole_vectors_only, r"it left out\[0, 0, 16\] unwritten"),
        (accumulating, r"two runs differ.* reads out"),
        (wrong_when_channels_last, "the result is .*channels_last=True"),
        (with_axes_confused, "the result is"),
    ],
)
def test_a_wrong_loop_is_caught(kernel, message):
    declare().kernel("double")(kernel)
    assert_caught(message)


@pytest.mark.parametrize(
    "name",
    [
        n
        for n in opdeck.ops.__all__
        if "channels_last" in opdeck.registry.get(n)._definition.options
    ],
)
def test_a_built_in_ops_samples_have_both_layouts_and_awkward_sizes(name, rng):
    definition = opdeck.registry.get(name)._definition
    samples = list(definition.samples(rng))
    shapes = [x.shape for sample in samples for x in leaves(next(iter(sample.values())))]
    assert {sample.get("channels_last", False) for sample in samples} == {False, True}
    assert any(0 in shape for shape in shapes)
    assert any(len(set(s)) == len(s) and s[-1] > 16 and s[-1] % 2 for s in shapes)


def test_bits_that_change_from_run_to_run_are_caught():
    runs = itertools.count()
    declare(lambda x, out: next(runs) % 2 and nudge(out, 1))
    assert_caught("two runs differ: it is not repeatable")


@needs_threads
@pytest.mark.parametrize("count", [2, 7])
def test_bits_that_change_with_the_thread_count_are_caught(thread_count, count):
    opdeck.set_num_threads(3)
    declare(lambda x, out: opdeck.get_num_threads() == count and nudge(out, 1))
    assert_caught(f"the bits change when it runs again on {count} threads")
    assert opdeck.get_num_threads() == 3


@pytest.mark.parametrize(
    ("form", "shows"),
    [
        ("strided", lambda x: x.strides[-1] == 2 * x.itemsize),
        ("reversed", lambda x: x.strides[-1] < 0),
        ("broadcast", lambda x: x.size and x.strides[0] == 0),
        # Older NumPy makes DLPack's arrays read-only too.
        ("(read-only|exported through DLPack)", lambda x: not x.flags.writeable),
        ("unaligned", lambda x: not x.flags.aligned),
        ("byte-swapped", lambda x: not x.dtype.isnative),
    ],
)
def test_a_fault_with_one_form_of_input_is_caught(monkeypatch, form, shows):
    # The core hides most forms from kernels, so the fault has to be planted there as well.
    monkeypatch.setattr("opdeck.core.plan.densify", lambda array, dtype: array)
    declare(lambda x, out: shows(x) and nudge(out, 1000))
    assert_caught(f"with inputs that are {form}, the result")


def test_a_kernel_that_raises_on_empty_input_is_caught_with_its_sample():
    declare(lambda x, out: x.max())
    with pytest.raises(ValueError, match=r"(?s)zero-size.*in sample 2: x=float16\[0, 3, 19\]"):
        check("double")


def test_a_wrong_gradient_is_caught_by_finite_differences():
    declare(slope=2.01)
    with pytest.raises(MismatchError, match=r"^double: the gradient of x .* finite differences"):
        check("double")


def test_a_gradient_that_no_sample_can_show_is_not_passed():
    declare(samples=lambda rng: [{"x": np.full((1, 1, 2), np.inf)}])
    with pytest.raises(MismatchError, match="no sample lets the gradient of x be checked"):
        check("double")


def test_a_surrogate_gradient_is_held_to_its_reference_alone():
    backend = declare(slope=1, surrogate=True)
    backend.kernel("double_backward")(lambda dy, x, *, out, **_: np.copyto(out, dy))
    assert check("double").backward == "planted"
    backend.kernel("double_backward")(lambda dy, x, *, out, **_: np.copyto(out, 2 * dy))
    assert_caught("the result is", name="double_backward")


def test_declined_cases_are_counted_but_declining_all_fails():
    def decline(x, out):
        if x.itemsize <= widest:
            raise opdeck.Decline("too narrow")

    declare(decline)
    widest = 2
    assert check("double", "planted") == Report("double", "planted", 6, 3, None)
    widest = 8
    with pytest.raises(DispatchError, match="planted declined every sample: too narrow"):
        check("double", "planted")


def test_nothing_to_check_is_an_error():
    declare(samples=None)
    with pytest.raises(ValueError, match="double has no samples"):
        check("double")
    with pytest.raises(DispatchError, match="it has no kernel for max_unpool"):
        check("max_unpool", "planted")


# The trials that came with API 2


def planted(kernel, api, backward=None, **settings):
    """Check `kernel` as that of an op that doubles, on a back end that was written for `api`."""

    @opdeck.op(
        outputs=lambda x: x, samples=lambda rng: [{"x": rng.random((3, 19))}], api=2, **settings
    )
    def double(x):
        return 2 * x

    @double.backward(wrt="x")
    def double_backward(dy, x):
        return 2 * dy

    backend = opdeck.Backend("planted", device="cpu", api=api)
    backend.kernel("double")(lambda x, *, out: np.copyto(out, kernel(x), "unsafe"))
    backward = backward or kernel
    backend.kernel("double_backward")(lambda dy, x, *, out: np.copyto(out, backward(dy), "unsafe"))
    return check(double, "planted")


def doubled(x):
    return x + x


def a_bit_off_if(condition):
    return lambda x: np.nextafter(x + x, x) if condition(x) else x + x


PER_SAMPLE = {"per_sample": "x"}
LATER_FAULTS = {
    "small values lost": (
        lambda x: np.where(abs(x) < 1e-7, 0 * x, x + x) if x.itemsize == 4 else x + x,
        {},
        "the result is .*in sample 0, with mixed magnitudes",
    ),
    "wrong past 64 channels": (
        lambda x: (x + x) * (np.arange(x.shape[1]) < 64),
        {"workload": lambda rng: {"x": rng.random((2, 70))}},
        r"the result is -?0.0 at \[0, 64\].*in the workload",
    ),
    "another path for one sample": (
        a_bit_off_if(lambda x: len(x) == 1),
        PER_SAMPLE,
        "it is declared per_sample, but a sample's .* changes when it is alone",
    ),
    "another path for a NaN": (
        a_bit_off_if(lambda x: np.isnan(x).any()),
        PER_SAMPLE,
        "it is declared per_sample, but a sample's .* changes beside NaN",
    ),
    "another path for a large batch": (
        a_bit_off_if(lambda x: len(x) > 32),
        PER_SAMPLE,
        "it is declared per_sample, but a sample's .* changes among 41",
    ),
}


@pytest.mark.parametrize("fault", LATER_FAULTS)
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_fault_that_only_a_later_trial_shows_is_caught(fault, direction):
    kernel, settings, message = LATER_FAULTS[fault]
    forward = kernel if direction == "forward" else doubled
    with pytest.raises(MismatchError, match=f"(?s)on planted: {message}"):
        planted(forward, 2, kernel, **settings)


@pytest.mark.parametrize("fault", LATER_FAULTS)
def test_a_kernel_for_api_1_is_spared_the_later_trials(fault):
    kernel, settings, _ = LATER_FAULTS[fault]
    assert planted(kernel, 1, **settings) == Report("double", "planted", 12, 0, "planted")


def test_a_false_claim_of_per_sample_is_caught_without_a_kernel():
    @opdeck.op(outputs=lambda x: x, samples=maps, per_sample="x", api=2)
    def peak(x, *, channels_last):
        return np.maximum.accumulate(x)

    with pytest.raises(MismatchError, match="a sample's result changes when it is alone"):
        check(peak)
