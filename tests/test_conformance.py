"""Every built-in kernel against its reference: through the kit, and at a realistic size."""

import hashlib
import pickle

import numpy as np
import pytest

import opdeck
from opdeck import registry
from opdeck.core import reference, verification
from opdeck.core.op import ops
from opdeck.core.tree import leaves
from opdeck.testing import check
from opdeck.testing.cases import backward_arguments, fresh, in_dtype

from .conftest import BUILDS, BUILT_IN, EMULATES

pytestmark = pytest.mark.kernels


def workload_calls(name, dtype):
    """Yield the op and then its backward op, each with arguments of a realistic size."""
    op, rng = registry.get(name), np.random.default_rng(0)
    definition = op._definition
    arguments = in_dtype(definition, definition.workload(rng), dtype)
    yield op, arguments
    if definition.gradient:
        backward = definition.gradient.backward
        saved = backward_arguments(op, arguments, rng)
        yield registry.get(backward.name), in_dtype(backward, saved, dtype)


def outcome(op, arguments):
    """List the arrays that a call returns or updates, leaving `arguments` as they are."""
    own = fresh(op._definition, arguments)
    return leaves([op(**own), [own.get(name) for name in op._definition.mutates]])


def test_opdeck_ops_lists_every_built_in_forward_op():
    built_in = map(registry.get, filter(ops.is_built_in, registry.names()))
    assert {op.name for op in built_in if not op._definition.forward} == set(BUILT_IN)


@pytest.fixture(scope="module", params=BUILT_IN)
def op(request):
    """Run one op's tests in a row, and its reference and error scale once for each call.

    The kit gives every kernel the same cases, and spends most of its time on their answers.
    """
    evaluate, answers = reference.evaluate, {}

    def remembered(definition, arrays, options, least, scale=None):
        call = definition.name, list(arrays), options, least, scale is None
        key = hashlib.sha256(pickle.dumps(call)).digest()
        if key not in answers:
            answers[key] = pickle.dumps(evaluate(definition, arrays, options, least, scale))
        return pickle.loads(answers[key])

    with pytest.MonkeyPatch.context() as patch:
        for module in (reference, verification):
            patch.setattr(module, "evaluate", remembered)
        yield registry.get(request.param)


def assert_passed(report, op, backend):
    assert (report.backend, report.declined) == (backend, 0)
    assert report.backward == (backend if op._definition.gradient else None)


def test_kernel_passes_the_kit(op, build, monkeypatch):
    if build != BUILDS[-1]:  # The reference is slow on a workload, so only one build pays for it.
        monkeypatch.setattr(op._definition, "workload", None)
    assert_passed(check(op), op, "cython")


@pytest.mark.skipif(not EMULATES, reason="the CUDA emulator cannot run here")
def test_emulated_kernel_passes_the_kit(op):
    assert_passed(check(op, "cuda-emulated"), op, "cuda-emulated")


@pytest.mark.parametrize("build", BUILDS[:-1], indirect=True)
@pytest.mark.parametrize("name", BUILT_IN)
def test_the_other_builds_give_a_workload_the_same_bits_on_any_threads(name, build, thread_count):
    for op, arguments in workload_calls(name, np.float32):
        results = set()
        for count in (1, 2, 7):
            opdeck.set_num_threads(count)
            results.add(b"".join(array.tobytes() for array in outcome(op, arguments)))
        assert len(results) == 1, op.name
