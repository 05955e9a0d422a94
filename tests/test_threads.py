"""How many threads the CPU kernels use, and calling them from threads and forked children."""

import math
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_limits

import opdeck
from opdeck.cpu import threads
from opdeck.testing import check

from .conftest import needs_openmp, python

pytestmark = [needs_openmp, pytest.mark.usefixtures("thread_count")]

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
    ("membership", "files", "cores"),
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
def test_the_tightest_cgroup_quota_counts(tmp_path, membership, files, cores):
    for name, text in (files | ({"cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert threads._cgroup_quota(tmp_path, tmp_path / "cgroup") == cores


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


FORK_AFTER_A_PARALLEL_CALL = """
import os, signal, numpy, opdeck

def total():
    opdeck.set_num_threads(4)
    return int(opdeck.ops.max_pool(numpy.ones((1, 16, 256, 256)), kernel_size=2).sum())

total()
if os.fork() == 0:
    signal.alarm(60)
    print(total(), opdeck.get_num_threads(), flush=True)
    os._exit(0)
os.wait()
print(total(), opdeck.get_num_threads())
"""


def test_a_forked_child_drops_to_one_thread_and_does_not_hang():
    total = 16 * 128 * 128
    assert python("-c", FORK_AFTER_A_PARALLEL_CALL).splitlines() == [f"{total} 1", f"{total} 4"]


def test_python_threads_can_call_at_once():
    def pool_and_align(value):
        x = np.full((1, 32, 64, 64 + value % 3), value, np.float32)
        pooled = opdeck.ops.average_pool(x, kernel_size=2)
        return opdeck.ops.roi_max_align(pooled, np.tile([1, 1, 30, 30], (20, 1)), output_size=7)

    opdeck.set_num_threads(2)
    with ThreadPoolExecutor(4) as pool:
        for value, y in enumerate(pool.map(pool_and_align, range(40))):
            assert_array_equal(y, value)
