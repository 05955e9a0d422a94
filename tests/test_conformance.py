"""Every built-in kernel against its reference: through the kit, and at a realistic size."""

import numpy as np
import pytest

import opdeck
from opdeck import registry
from opdeck.core.op import ops
from opdeck.core.tree import leaves
from opdeck.testing import check
from opdeck.testing.cases import backward_arguments, fresh, in_dtype

from .conftest import BUILDS, BUILT_IN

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


@pytest.mark.parametrize("name", BUILT_IN)
def test_kernel_passes_the_kit(name, build, monkeypatch):
    if build != BUILDS[-1]:  # The reference is slow on a workload, so only one build pays for it.
        monkeypatch.setattr(registry.get(name)._definition, "workload", None)
    report = check(name)
    assert (report.backend, report.declined) == ("cython", 0)
    assert report.backward == ("cython" if registry.get(name)._definition.gradient else None)


@pytest.mark.parametrize("build", BUILDS[:-1], indirect=True)
@pytest.mark.parametrize("name", BUILT_IN)
def test_the_other_builds_give_a_workload_the_same_bits_on_any_threads(name, build, thread_count):
    for op, arguments in workload_calls(name, np.float32):
        results = set()
        for count in (1, 2, 7):
            opdeck.set_num_threads(count)
            results.add(b"".join(array.tobytes() for array in outcome(op, arguments)))
        assert len(results) == 1, op.name
