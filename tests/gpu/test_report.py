"""The driver behind `make gpu-report`."""

import io
import os
from functools import partial

import pytest

from benchmarks.gpu_report import run_steps


@pytest.mark.parametrize("workers", [1, 2])
def test_the_report_goes_on_past_a_failure_in_a_new_process(workers):
    steps = [("first", os.getpid), ("second", partial(int, "?")), ("third", os.getpid)]
    file = io.StringIO()
    assert run_steps(steps, file, workers, seconds=600) == 1
    first, second, third = file.getvalue().splitlines()
    assert second.startswith("- **second failed**: ValueError")
    assert workers > 1 or int(first) != int(third)


def test_steps_after_the_deadline_are_listed_as_not_run():
    file = io.StringIO()
    assert run_steps([("late", os.getpid)], file, 1, seconds=0) == 1
    assert "late was not run" in file.getvalue()
