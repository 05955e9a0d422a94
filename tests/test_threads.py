"""How many threads the CPU kernels use."""

import math
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import opdeck
from opdeck.cpu import cores, threads
from opdeck.testing import check

from .conftest import needs_threads, python

pytestmark = [needs_threads, pytest.mark.usefixtures("thread_count")]

PRINT_COUNT = "import opdeck; print(opdeck.get_num_threads())"
on_linux = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity masks")


def test_the_count_that_is_set_holds_in_every_thread():
    opdeck.set_num_threads(np.int64(5))
    with ThreadPoolExecutor(1) as other:
        assert opdeck.get_num_threads() == other.submit(opdeck.get_num_threads).result() == 5


@pytest.mark.parametrize(
    ("count", "error"),
    [(0, ValueError), (1025, ValueError), (2.0, TypeError), (True, TypeError), (None, TypeError)],
)
def test_a_bad_count_is_refused(count, error):
    opdeck.set_num_threads(3)
    with pytest.raises(error, match=f"^set_num_threads: n is {count}"):
        opdeck.set_num_threads(count)
    assert opdeck.get_num_threads() == 3


def test_small_inputs_run_serially():
    opdeck.set_num_threads(4)
    assert (threads.threads_for(1000), threads.threads_for(10**8)) == (1, 4)


@pytest.mark.parametrize("setting", ["5", "5,2"])
def test_omp_num_threads_sets_the_default(setting):
    assert python("-c", PRINT_COUNT, OMP_NUM_THREADS=setting) == "5"


@on_linux
@pytest.mark.parametrize("variables", [{}, {"OMP_NUM_THREADS": "many"}, {"OMP_NUM_THREADS": 0}])
def test_the_default_is_otherwise_the_cores_that_the_process_may_use(variables):
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert python("-c", f"{pin}; {PRINT_COUNT}", **variables) == "1"


def version_1(quota):
    return {"cpu,cpuacct/a/cpu.cfs_quota_us": quota, "cpu,cpuacct/a/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "100000 50000"}, 2),
        ("0::/not/mounted", {"cpu.max": "300000 100000"}, 3),
        ("5:memory:/b\n4:cpu,cpuacct:/a", version_1("250000"), 2.5),
        ("4:cpu,cpuacct:/a", version_1("-1"), math.inf),
        ("0::/", {"cpu.max": ""}, math.inf),
        (None, {}, math.inf),
    ],
)
def test_the_tightest_cgroup_quota_counts(tmp_path, membership, files, quota):
    for name, text in (files | ({"cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cores._cgroup_quota(tmp_path, tmp_path / "cgroup") == quota


def test_threadpoolctl_limits_the_count_for_a_block():
    opdeck.set_num_threads(4)
    with threadpool_limits(2, user_api="openmp"):
        assert opdeck.get_num_threads() == 2
    assert opdeck.get_num_threads() == 4


def test_the_kit_does_not_make_a_passing_limit_last():
    opdeck.set_num_threads(4)
    with threadpool_limits(1, user_api="openmp"):
        check("max_unpool")
        assert opdeck.get_num_threads() == 1
    with ThreadPoolExecutor(1) as other:
        assert opdeck.get_num_threads() == other.submit(opdeck.get_num_threads).result() == 4


def test_a_limit_that_has_ended_does_not_hide_a_later_count():
    opdeck.set_num_threads(4)
    with threadpool_limits(2):
        assert opdeck.get_num_threads() == 2
    with ThreadPoolExecutor(1) as other:
        other.submit(opdeck.set_num_threads, 3).result()
    assert opdeck.get_num_threads() == 3


def test_a_limit_on_blas_alone_leaves_the_count():
    opdeck.set_num_threads(4)
    with threadpool_limits(1, user_api="blas"):
        assert opdeck.get_num_threads() == 4


def test_threadpoolctl_is_optional():
    absent = "import sys; sys.modules['threadpoolctl'] = None"
    assert python("-c", f"{absent}; {PRINT_COUNT}", OMP_NUM_THREADS=3) == "3"
