"""The keys under which plans are kept: equal only for calls that one plan can serve."""

import collections
import enum

import ml_dtypes
import numpy as np
import pytest

from opdeck import ops
from opdeck.core import plan_cache
from opdeck.core._plain_calls import describe

from .conftest import python

X = np.zeros((2, 3), np.float32)


def read_only(array):
    array.flags.writeable = False
    return array


def test_calls_that_differ_in_anything_have_different_descriptions():
    values = [None, True, False, 0, 1, -1, 0.0, -0.0, 1.0, "", "1", "é", (), (1,), ((1,),), (1, 1)]
    calls = [([X], {"a": value}) for value in [*values, ((1,), 1), ((1, 1),), 2**63 - 1]]
    calls += [([X], {"b": 1}), ([X], {"a": 1, "b": 1}), ([X], {"a": "b", "c": 1})]
    dtypes = [np.float16, ml_dtypes.bfloat16, np.float64, np.int32, np.uint32, bool]
    wide = np.zeros((4, 12), np.float32)
    arrays = [X, X[...], X.T.copy(), X.copy("F"), X[None].copy(), read_only(X.copy()), None]
    arrays += [*map(X.astype, dtypes), wide[:2, :3], wide[::2, :3], wide[:2, ::4], np.zeros(())]
    arrays.append(np.zeros(25, np.uint8)[1:].view(np.float32).reshape(2, 3))
    calls += [([array], {}) for array in arrays] + [([X, None], {}), ([None, X], {})]
    descriptions = [describe(*call) for call in calls]
    assert None not in descriptions
    assert len(set(descriptions)) == len(calls)


def test_values_and_addresses_are_no_part_of_a_description():
    assert describe([X + 1], {"size": (10**9, "a" * 9)}) == describe(
        [X], {"size": (10**9, "a" * 9)}
    )


def nested(depth):
    value = ()
    for _ in range(depth):
        value = (value,)
    return value


@pytest.mark.parametrize(
    "option",
    [
        [1],
        2**63,
        np.float64(1),
        "\ud800",
        "a" * 2000,
        tuple(range(500)),
        nested(500),
        enum.IntEnum("Size", "one").one,
        collections.namedtuple("Pair", "a b")(1, 2),
    ],
    ids=lambda option: type(option).__name__,
)
def test_other_options_are_left_to_python(option):
    assert describe([X], {"a": option}) is None


@pytest.mark.parametrize(
    "array", [X.astype(">f4"), X.astype("S4"), X.astype("m8[s]"), np.ma.array(X), 1.0, [X]]
)
def test_other_arrays_are_left_to_python(array):
    assert describe([X, array], {}) is None


def test_importing_another_family_keeps_the_plans():
    source = """
from opdeck import ops
from opdeck.core.plan_cache import recent
import numpy as np

ops.relu(np.ones(3))
before = dict(recent)
ops.softmax(np.ones(3))
print(len(before) > 0, before.items() <= recent.items())
"""
    assert python("-c", source) == "True True"


def test_a_plan_for_new_shapes_is_kept_once_they_come_again():
    plan_cache._forget()
    ops.softmax(np.ones((2, 3)))
    counts = []
    for _ in range(3):
        ops.softmax(np.ones((5, 7)))
        counts.append(len(plan_cache.recent))
    assert counts == [2, 3, 3]  # The first call's plan is also kept as the model.
