"""The kernel that checks values finds a fault just where the op's own check does."""

import numpy as np
import pytest

from opdeck import registry
from opdeck.core.abstract_eval import abstract_eval
from opdeck.gpu.value_checks import ALARM_BYTES, RULES, find_faults
from opdeck.testing.cases import is_taken, samples_of

from ..conftest import BUILT_IN

pytestmark = pytest.mark.usefixtures("emulating")

OPS = [name for name in registry.names() if name.removesuffix("_backward") in BUILT_IN]
CHECKED = [name for name in OPS if registry.get(name)._definition.check_values]
ON_THE_HOST = ["inverse_permutation", "permutate", "permutate_backward"]


def is_quiet(definition, arguments):
    options = dict(arguments)
    arrays = definition.bind_arrays((), options)
    call = abstract_eval(definition, arrays, options)
    named = dict(zip(definition.arrays, arrays, strict=True))
    for name, role in definition.roles.items():
        if role in ("index", "float") and named[name] is not None:
            named[name] = np.array(named[name], call.specs[name].dtype, order="C")
    alarms = np.zeros(ALARM_BYTES, np.uint8)
    find_faults(RULES[definition.name](named | call.options), alarms)
    return not alarms.any()


def near_the_limits(array, arguments):
    if array.dtype.kind == "f":
        edge = 2**24 / np.max(arguments.get("spatial_scale", arguments.get("spatial_scales", 1)))
        return [np.nan, -np.inf, edge, -edge * 1.001, -1, 0]
    limits = np.iinfo(array.dtype)
    near = [-100, -2, -1, 0, 1, 2, *range(int(array.max()), int(array.max()) + 3)]
    near += [size for other in arguments.values() for size in getattr(other, "shape", ())]
    return [limits.min, limits.max, *(n for n in near if limits.min <= n <= limits.max)]


def spoiled(definition, sample, rng):
    """Yield the sample with one checked value changed, in several ways."""
    checked = [name for name, role in definition.roles.items() if role in ("index", "float", "any")]
    for name in checked or definition.arrays:
        array = sample.get(name)
        if np.size(array) and array is not None:
            for value in rng.choice(near_the_limits(np.asarray(array), sample), 4):
                changed = np.array(array)
                with np.errstate(over="ignore"):
                    changed.flat[rng.choice([0, -1, rng.integers(changed.size)])] = value
                yield sample | {name: changed}


@pytest.mark.parametrize("name", [name for name in CHECKED if name in RULES])
def test_the_kernel_agrees_with_the_ops_check(name, rng):
    definition, verdicts = registry.get(name)._definition, []
    for sample in samples_of(definition, rng)[: 3 if name.endswith("_backward") else None]:
        assert is_quiet(definition, sample)
        for arguments in spoiled(definition, sample, rng):
            verdicts.append(is_taken(definition, arguments))
            assert is_quiet(definition, arguments) == verdicts[-1], arguments
    assert not all(verdicts)


def test_only_permutations_are_checked_on_the_host():
    assert [name for name in CHECKED if name not in RULES] == ON_THE_HOST


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.float16, bool])
@pytest.mark.parametrize("code", [-1, 0, 1, 2])
def test_codes_are_read_in_their_own_dtype(dtype, code):
    definition = registry.get("hierarchical_softmax")._definition
    tree = {
        "paths": np.int32([0]),
        "codes": np.array([code]).astype(dtype),
        "begins": np.int32([0, 1]),
    }
    arguments = {"x": np.ones((1, 2)), "labels": np.int32([0]), "weight": np.ones((1, 2))} | tree
    assert is_quiet(definition, arguments) == is_taken(definition, arguments)


def test_a_fault_is_found_past_the_first_sweep_of_the_grid():
    ids = np.zeros(256 * ALARM_BYTES + 1, np.int32)
    ids[-1] = 1
    arguments = {"ids": ids, "weight": np.ones((1, 1))}
    assert not is_quiet(registry.get("embedding")._definition, arguments)


@pytest.mark.parametrize(("row", "is_valid"), [([-1, 7], True), ([0, -1], False)])
def test_only_its_first_id_makes_a_row_of_samples_ignored(row, is_valid):
    arguments = {"x": np.ones((1, 1)), "samples": np.int32([row]), "weight": np.ones((1, 1))}
    assert is_quiet(registry.get("negative_sampling")._definition, arguments) == is_valid
