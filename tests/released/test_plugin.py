"""The first release's example plugin, installed by pip and found through its entry points."""

import pytest

from ..conftest import EMULATES
from .conftest import answer

# The root mean square of 1 and 7 is 5, so the unit row is [0.2, 1.4].
RMS_NORM = """
import json, pickle
{before}
from opdeck import registry

op = registry.get("rms_norm")
y, pullback = op.vjp([[1.0, 7.0]], [5.0, 10.0], eps=0)
dx, d_weight = pullback([[1.0, 1.0]])
backward = registry.get("rms_norm_backward")
copy = pickle.loads(pickle.dumps(op))

import opdeck_example as plugin
print(json.dumps([
    [op is plugin.rms_norm, backward is plugin.rms_norm_backward, copy is plugin.rms_norm],
    [*y[0], *dx[0], *d_weight],
]))
"""

PREFER = """
import json
import numpy as np
from opdeck import ops, registry

x = np.arange(16.0).reshape(1, 1, 4, 4)
found = {"unasked": registry.explain("max_pool", x, kernel_size=2).backend}
with registry.prefer("fast"):
    for size in (2, 3):
        backend = registry.explain("max_pool", x, kernel_size=size).backend
        found[size] = [backend, ops.max_pool(x, kernel_size=size).ravel().tolist()]
print(json.dumps(found))
"""

KIT = """
import json, sys
from opdeck.testing import check

report = check(*sys.argv[1:])
print(json.dumps([report.backend, report.backward, report.passed > 0]))
"""


@pytest.mark.parametrize(
    "before",
    ["", "from opdeck.ops import *", "import opdeck_example"],
    ids=["asked-for-first", "after-the-built-in-ops", "imported-first"],
)
def test_rms_norm_is_the_plugins_and_has_its_values_and_gradients(with_plugin, before):
    identities, values = answer(with_plugin("-c", RMS_NORM.format(before=before)))
    assert identities == [True, True, True]
    assert values == pytest.approx([1, 14, 0.7, -0.1, 0.2, 1.4])


def test_the_fast_kernel_runs_only_if_preferred_and_can_decline(with_plugin):
    assert answer(with_plugin("-c", PREFER)) == {
        "unasked": "cython",
        "2": ["fast", [5, 7, 13, 15]],
        "3": ["cython", [10]],
    }


def test_rms_norm_passes_the_kit_on_its_reference(with_plugin):
    assert answer(with_plugin("-c", KIT, "rms_norm")) == ["reference", "reference", True]


@pytest.mark.skipif(not EMULATES, reason="the emulator cannot run here")
def test_rms_norm_passes_the_kit_on_the_emulator(with_plugin):
    printed = with_plugin("-m", "opdeck", "check", "rms_norm", "--backend", "cuda-emulated")
    assert "rms_norm on cuda-emulated" in printed


def test_the_fast_kernel_passes_the_kit(with_plugin):
    assert answer(with_plugin("-c", KIT, "max_pool", "fast")) == ["fast", None, True]
