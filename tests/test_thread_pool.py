"""The thread pool: forks, several callers, threads that cannot start, and Ctrl-C."""

import ctypes
import os
import platform
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opdeck
from opdeck.cpu import threads

from .conftest import SANITIZED, needs_threads, python

pytestmark = [needs_threads, pytest.mark.kernels, pytest.mark.usefixtures("thread_count")]
QEMU = "OPDECK_TEST_QEMU" in os.environ
forks = pytest.mark.skipif(
    not hasattr(os, "fork") or QEMU, reason="needs fork, after which qemu cannot start a thread"
)

PRELUDE = """
import os, signal, sys, threading, warnings
import numpy as np, psutil
import opdeck
from opdeck import ops, registry

warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads

def started_by_relu(count):
    opdeck.set_num_threads(count)
    before = psutil.Process().num_threads()
    assert ops.relu(np.ones(2**20, np.float32)).sum() == 2**20
    return psutil.Process().num_threads() - before

timers = []

def press_ctrl_c(after):
    for earlier in timers:
        earlier.cancel()
    timers.append(threading.Timer(after, signal.raise_signal, [signal.SIGINT]))
    timers[-1].start()

def interrupted(call):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs start without it.
    try:
        call()
    except KeyboardInterrupt:
        return True

def ones(*shape):
    return np.ones(shape, np.float32)
"""


def run(source, **variables):
    return python("-c", PRELUDE + textwrap.dedent(source), **variables).split()


def test_workers_start_when_first_needed_and_are_kept():
    assert run("print(*map(started_by_relu, [1, 3, 3, 2, 5]))") == ["0", "2", "0", "0", "2"]


@forks
def test_a_forked_child_starts_workers_of_its_own():
    source = """
    started_by_relu(4)
    if os.fork() == 0:
        signal.alarm(60)
        print(opdeck.get_num_threads(), started_by_relu(3), opdeck.get_num_threads(), flush=True)
        os._exit(0)
    os.wait()
    print(started_by_relu(4))
    """
    assert run(source) == ["4", "2", "3", "0"]


@forks
def test_a_child_of_a_forkserver_that_has_loaded_opdeck_has_threads(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""{PRELUDE}
if __name__ == "__main__":
    import multiprocessing
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["opdeck"])
    with context.Pool(1) as pool:
        print(pool.apply(opdeck.get_num_threads), pool.apply(started_by_relu, [3]))
""")
    assert python(script, OMP_NUM_THREADS=5) == "5 2"


@forks
@pytest.mark.skipif(SANITIZED, reason="the sanitizer's allocator is not safe across such a fork")
@pytest.mark.parametrize(
    ("module", "call"),
    [
        ("cpu.elementwise", "ops.relu(ones(3))"),
        ("_native.kernels", "ops.relu(ones(3))"),
        ("lowering.elementwise", "registry.get('relu', backend='cupy')"),
    ],
)
def test_a_fork_while_another_thread_imports_a_kernel_does_not_hang(module, call):
    source = f"""
    import importlib.machinery, time
    started = threading.Event()
    def delayed(run):
        def exec_module(self, module):
            if {module!r} in module.__name__:
                started.set()
                time.sleep(0.3)
            run(self, module)
        return exec_module
    for loader in (importlib.machinery.SourceFileLoader, importlib.machinery.ExtensionFileLoader):
        loader.exec_module = delayed(loader.exec_module)
    threading.Thread(target=lambda: {call}).start()
    assert started.wait(60)
    if os.fork() == 0:
        signal.alarm(30)
        os._exit(int(ops.relu(ones(3)).sum() != 3))
    print(os.wait()[1])
    """
    assert run(source) == ["0"]


@forks
@pytest.mark.skipif(SANITIZED, reason="the sanitizer's allocator is not safe across such a fork")
def test_a_fork_while_another_thread_is_in_a_kernel_does_not_hang():
    source = """
    opdeck.set_num_threads(3)
    x, done = ones(2**18), threading.Event()
    def keep_calling():
        while not done.is_set():
            ops.relu(x)
    other = threading.Thread(target=keep_calling)
    other.start()
    statuses = []
    for _ in range(30):
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(int(ops.relu(x).sum() != x.size))
        statuses.append(os.wait()[1])
    done.set()
    print(*set(statuses))
    """
    assert run(source) == ["0"]


@pytest.mark.skipif(sys.platform != "linux" or QEMU, reason="needs a limit on addresses")
@pytest.mark.skipif(SANITIZED, reason="the sanitizer needs terabytes of addresses")
@pytest.mark.parametrize(("spare", "all_start"), [(8 << 30, True), (300 << 20, False)])
def test_threads_that_cannot_start_only_mean_fewer_threads(spare, all_start):
    source = f"""
    import resource
    x = ones(2**25)
    y = np.empty_like(x)
    ops.relu(x[:1])
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + {spare}, resource.RLIM_INFINITY))
    opdeck.set_num_threads(1024)
    ops.relu(x, out=y)
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    print((y == 1).all(), len(os.listdir("/proc/self/task")) >= 1024)
    """
    assert run(source) == ["True", str(all_start)]


def test_python_threads_can_call_at_once():
    def pool_and_align(value):
        x = np.full((1, 32, 64, 64 + value % 3), value, np.float32)
        pooled = opdeck.ops.average_pool(x, kernel_size=2)
        return opdeck.ops.roi_max_align(pooled, np.tile([1, 1, 30, 30], (20, 1)), output_size=7)

    opdeck.set_num_threads(3)
    with ThreadPoolExecutor(4) as pool:
        for value, y in enumerate(pool.map(pool_and_align, range(400))):
            assert_array_equal(y, value)


def test_workers_round_as_the_caller_does():
    if sys.platform == "win32":
        upward, libm = 0x200, ctypes.CDLL("ucrtbase")
    else:
        upward = 0x800 if platform.machine() == "x86_64" else 0x400000
        libm = ctypes.CDLL(None)
    a, b = np.ones(2**22, np.float32), np.float32(25)
    nearest = np.float32(1) / b
    assert float(nearest) < 1 / 25
    with threads.forcing(4):
        opdeck.ops.divide(a, b)
        libm.fesetround(upward)
        try:
            results = [opdeck.ops.divide(a, b) for _ in range(5)]
        finally:
            libm.fesetround(0)
    assert_array_equal(results, np.nextafter(nearest, np.float32(1)))


# Each of these would run for far longer than `python` waits.
ENDLESS = {
    "conv": "ops.conv(ones(1, 1, 4 * 10**6), ones(1, 1, 2 * 10**6))",
    "conv_transpose": "ops.conv_transpose(ones(1, 1, 2 * 10**6), ones(1, 1, 2 * 10**6))",
    "conv's weights": """registry.get("conv_backward")(
        ones(1, 1, 2000, 2000), ones(1, 1, 2999, 2999), ones(1, 1, 1000, 1000), wrt="weight")""",
    "max_pool": "ops.max_pool(ones(1, 1, 10**7), kernel_size=6 * 10**6, stride=1)",
    "unpool": "ops.unpool(ones(1, 1, 5 * 10**6), kernel_size=6 * 10**6, stride=1)",
    "align": """ops.roi_max_align(
        ones(1, 8, 9, 9), [[0, 0, 8, 8]], output_size=1000, sampling_ratio=1024)""",
    "align's gradient": """registry.get("roi_max_align_backward")(
        ones(10**4, 8, 7, 7), ones(1, 8, 9, 9), ones(10**4, 4),
        output_size=7, sampling_ratio=1024)""",
    "volume align": """ops.roi_max_align(
        ones(1, 64, 3, 3, 3), [[0, 0, 0, 2, 2, 2]], output_size=2, sampling_ratio=1024)""",
    "rotated align": """ops.roi_align_rotated(
        ones(1, 8, 9, 9), [[4, 4, 5, 5, 30]], output_size=1000, sampling_ratio=1024)""",
    "average align": """ops.roi_average_align(
        ones(1, 1, 2000, 2000), np.tile([0, 0, 2000, 2000], (10**5, 1)), output_size=1)""",
    "nms": """ops.nms(
        np.linspace([0, 0, 1e6, 1, 0], [0, 0, 1e6, 1, 180], 10**5), ones(10**5),
        iou_threshold=0.99, box_format="cxcywhr")""",
    "soft_nms": "ops.soft_nms(np.tile([0, 0, 1, 1], (10**6, 1)), ones(10**6), sigma=1e9)",
    "ctc_loss": "ops.ctc_loss(ones(2 * 10**6, 1, 2), np.ones((1, 3 * 10**5), int))",
    "lrn": "ops.local_response_norm(ones(1, 4 * 10**6, 1), size=4 * 10**6)",
}


@pytest.mark.parametrize("call", ENDLESS.values(), ids=ENDLESS)
def test_ctrl_c_stops_a_kernel_and_the_next_call_works(call):
    if QEMU and "roi_average_align" in call:
        pytest.skip("under qemu, it does not stop within the time that `python` waits")
    source = f"""
    from opdeck.cpu import builds
    # The signal must come in the kernel, however long the Python before that takes.
    def arming(kernel):
        def armed(*arguments, **keywords):
            press_ctrl_c(after=0.2)
            return kernel(*arguments, **keywords)
        return armed
    for library in (builds.kernels[np.dtype(dtype)] for dtype in "fd"):
        vars(library).update({{name: arming(kernel) for name, kernel in vars(library).items()}})
    for count in (1, 3):
        opdeck.set_num_threads(count)
        print(interrupted(lambda: {call}))
    builds.kernels.clear()
    print(int(ops.relu(ones(2**20)).sum()))
    """
    assert run(source) == ["True", "True", "1048576"]


def test_a_handler_that_does_not_raise_can_call_an_op_and_the_kernel_goes_on():
    source = """
    opdeck.set_num_threads(3)
    sums = []
    def handle(*_):
        sums.append(int(ops.relu(ones(2**18)).sum()))
        if len(sums) == 3:
            raise KeyboardInterrupt
        press_ctrl_c(after=0.05)
    x = ones(1, 1, 10**7)
    signal.signal(signal.SIGINT, handle)
    press_ctrl_c(after=0.2)
    try:
        ops.max_pool(x, kernel_size=6 * 10**6, stride=1)
    except KeyboardInterrupt:
        print(*sums)
    """
    assert run(source) == ["262144"] * 3


@forks
def test_a_child_that_a_handler_forks_in_a_kernel_gets_an_error_and_does_not_hang():
    source = """
    opdeck.set_num_threads(3)
    def handle(*_):
        if os.fork():
            os.wait()
            sys.exit()
    x = ones(1, 1, 10**7)
    signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 1)
    try:
        ops.max_pool(x, kernel_size=6 * 10**6, stride=1)
    except RuntimeError as error:
        print(error)
    """
    assert "handler forked" in " ".join(run(source))


@pytest.mark.skipif(SANITIZED, reason="too large to be quick there")
def test_an_op_that_updates_its_arguments_finishes_before_ctrl_c():
    source = """
    opdeck.set_num_threads(1)
    size = 6 * 10**7
    param, grad = np.zeros(size, np.float16), np.ones(size, np.float16)
    m, v = np.zeros((2, size), np.float32)
    def train():
        press_ctrl_c(after=0.02)
        while True:
            ops.adam(param, grad, m, v, step=1)
    ops.adam(param[:1].copy(), grad[:1], m[:1].copy(), v[:1].copy(), step=1)
    print(interrupted(train), m.min() == m.max())
    """
    assert run(source) == ["True", "True"]
