"""The examples that need no download. The training ones are run briefly."""

import re
from pathlib import Path

import numpy as np
import pytest

from .conftest import python

EXAMPLES = Path(__file__).parents[1] / "examples"

# One interpreter makes all the runs, as importing the data's packages takes longer than they do.
RUNS = """
import runpy, sys
import opdeck

script, folder = sys.argv[1:]
for threads, steps in [(1, 0), (1, 4), (2, 4)]:
    opdeck.set_num_threads(threads)
    stem = f"{folder}/{threads}-{steps}"
    sys.argv = [script, f"--steps={steps}", f"--plot={stem}.png", f"--weights={stem}.npz"]
    runpy.run_module(script, run_name="__main__")
"""


def beside_the_examples(code, *arguments):
    prologue = f"import sys; sys.path.insert(0, {str(EXAMPLES)!r})"
    return python("-c", prologue + code, *arguments, OPENBLAS_NUM_THREADS=1)


@pytest.mark.parametrize("script", ["segnet", "read_digits"])
def test_one_and_two_threads_end_with_the_same_weights(script, tmp_path):
    assert beside_the_examples(RUNS, script, tmp_path).count("% of the held-out") == 3
    assert (tmp_path / "2-4.png").read_bytes().startswith(b"\x89PNG")
    with (
        np.load(tmp_path / "1-0.npz") as initial,
        np.load(tmp_path / "1-4.npz") as one,
        np.load(tmp_path / "2-4.npz") as two,
    ):
        assert initial.files == one.files == two.files != []
        for name in initial:
            assert np.isfinite(one[name]).all(), name
            assert initial[name].tobytes() != one[name].tobytes() == two[name].tobytes(), name


def test_the_warp_is_recovered_to_within_a_pixel_everywhere(tmp_path):
    printed = python(EXAMPLES / "register.py", "", tmp_path / "drawn.png")
    before, after = map(float, re.findall(r"([\d.]+) at most", printed))
    assert after < 1 < 50 < before
    assert (tmp_path / "drawn.png").read_bytes().startswith(b"\x89PNG")
