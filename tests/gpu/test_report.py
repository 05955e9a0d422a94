"""The driver behind `make gpu-report`."""

import io
import os
from functools import partial

from benchmarks.gpu_report import Report, _ops_of
from benchmarks.workers import Failure, Step, run_steps
from opdeck import ops
from opdeck.lowering import FAMILIES


def process():
    yield str(os.getpid())


def row_then_error():
    yield "a row"
    error = ValueError("wrong")
    error.add_note("in sample 3")
    raise error


def outcomes_of(*functions, seconds=600):
    outcomes = []
    run_steps([Step(f"step {n}", f) for n, f in enumerate(functions)], outcomes.append, 1, seconds)
    return outcomes


def test_a_failure_keeps_its_traceback_and_the_rows_before_it_and_ends_its_process():
    first, second, row, failure, last = outcomes_of(process, process, row_then_error, process)
    assert first == second != last
    assert (row, failure.title) == ("a row", "step 2")
    assert all(part in failure.details for part in ("row_then_error", "wrong", "in sample 3"))


def test_the_steps_go_on_past_a_crash():
    crash, after = outcomes_of(partial(os._exit, 9), partial(list, ["next"]))
    assert (crash, after) == (Failure("step 0", "Its process ended with status 9."), "next")


def test_steps_after_the_deadline_are_listed_as_not_run():
    (late,) = outcomes_of(process, seconds=0)
    assert "was not run" in late.details


def test_a_failure_does_not_break_up_a_table():
    file = io.StringIO()
    report = Report(file)
    for outcome in ("| a |", Failure("b", "why"), "| c |"):
        report.add(outcome)
    report.finish()
    assert file.getvalue() == "| a |\n| c |\n\n## Failed: b\n\n```text\nwhy\n```\n"


def test_each_op_is_in_one_family():
    assert sorted(op for family in FAMILIES for op in _ops_of(family)) == sorted(ops.__all__)
