"""Ops that the first release pickled, each opened by a process that has not imported opdeck."""

import pytest

from ..conftest import python
from .conftest import FILES, answer

LOAD = """
import json, pathlib, pickle, sys

ops = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
pins = {key: [op.name, op.device, op.backend] for key, op in ops.items()}
x = [[[[1.0, 2.0], [9.0, 4.0]]]]
"""

BUILT_IN = """
import opdeck

same = ops["plain"] is opdeck.ops.max_pool
pooled = [ops[key](x, kernel_size=2).item() for key in ("plain", "cpu", "cython", "reference")]
print(json.dumps([pins, same, pooled, ops["backward"]([3.0, 5.0], [-1.0, 2.0]).tolist()]))
"""

PLUGIN = """
import opdeck_example

same = ops["plain"] is opdeck_example.rms_norm
row, weight = [[1.0, 7.0]], [5.0, 10.0]
y = ops["plain"](row, weight, eps=0)
dx, d_weight = ops["backward"]([[1.0, 1.0]], row, weight, eps=0)
print(json.dumps([pins, same, ops["fast"](x, kernel_size=2).item(), [*y[0], *dx[0], *d_weight]]))
"""


def test_built_in_ops_load_with_their_pins_and_run():
    pins, same, pooled, dx = answer(python("-c", LOAD + BUILT_IN, FILES / "ops.pickle"))
    assert pins == {
        "plain": ["max_pool", None, None],
        "cpu": ["max_pool", "cpu", None],
        "cuda": ["max_pool", "cuda", None],
        "cython": ["max_pool", "cpu", "cython"],
        "reference": ["max_pool", "cpu", "reference"],
        "backward": ["relu_backward", None, None],
    }
    assert same
    assert pooled == [9, 9, 9, 9]
    assert dx == [0, 5]


def test_a_plugins_ops_load_as_the_plugins_and_run(with_plugin):
    printed = with_plugin("-c", LOAD + PLUGIN, FILES / "plugin_ops.pickle")
    pins, same, pooled, values = answer(printed)
    assert pins == {
        "plain": ["rms_norm", None, None],
        "backward": ["rms_norm_backward", None, None],
        "fast": ["max_pool", "cpu", "fast"],
    }
    assert same
    assert pooled == 9
    assert values == pytest.approx([1, 14, 0.7, -0.1, 0.2, 1.4])
