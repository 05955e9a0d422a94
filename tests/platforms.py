"""Installs opdeck for another Python or platform, and tests it from outside the checkout.

Run it on x86-64 Linux, as `python -m tests.platforms NAME [--short]`.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from build_support import wheels
from build_support.platforms import PLATFORMS, conda_environment, require

ROOT = Path.cwd()
WORK = ROOT / "build" / "platforms"
TEST_PACKAGES = ["hypothesis", "ml-dtypes", "psutil", "pytest", "threadpoolctl"]
TESTS = ["test_thread_pool.py", "test_threads.py", "test_concurrency.py", "test_storage.py"]
# Between them: the GEMM, shuffles, masks, parts of vectors and every dtype's conversions.
SHORT_OPS = ["linear", "nms", "softplus"]
SHORT_TESTS = "are_kept or round_as or every_value_survives"


class Installation:
    """The command that starts a Python, with its variables."""

    def __init__(self, *command, **variables):
        self.command = [str(word) for word in command]
        self.environment = os.environ | {name: str(value) for name, value in variables.items()}

    def run(self, *arguments):
        """Return whether it succeeds. Wine's Python needs pipes, and not files or a terminal."""
        with (
            tempfile.TemporaryDirectory() as elsewhere,
            subprocess.Popen(
                [*self.command, *arguments],
                cwd=elsewhere,
                env=self.environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            ) as process,
        ):
            process.stdin.close()
            for line in process.stdout:
                print(line, end="", flush=True)
        return process.returncode == 0

    def ops(self):
        """List the built-in ops."""
        listing = [*self.command, "-c", "import opdeck; print(*opdeck.ops.__all__)"]
        pipes = {"input": "", "capture_output": True, "text": True}
        return subprocess.run(listing, env=self.environment, check=True, **pipes).stdout.split()

    def test(self, short):
        """Run the doctor, the tests of threads and of dtypes, and the kit."""
        pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
        pytest += [str(ROOT / "tests" / name) for name in TESTS] + ["-k", SHORT_TESTS] * short
        ops = SHORT_OPS if short else self.ops()
        jobs = [pytest, *(["-m", "opdeck", "check", *ops[i::16]] for i in range(16) if ops[i:])]
        if not self.run("-m", "opdeck", "doctor"):
            return False
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            return all(list(threads.map(lambda job: self.run(*job), jobs)))


def site_with_wheel(name):
    """Build a platform's wheel, and return a folder that has it and what the tests need."""
    target = PLATFORMS[name]
    wheel = wheels.build(name, target.folder)
    site = (target.folder / "site").resolve()
    shutil.rmtree(site, ignore_errors=True)
    target.install(site, str(wheel), *TEST_PACKAGES, *["colorama"] * target.is_windows)
    return site


def compile_with_gcc(arm):
    """Compile a few files as a source build on ARM would, since the wheel's compiler is clang."""
    prefix = conda_environment(arm.folder / "gcc", "linux-64", "gcc_impl_linux-aarch64=14")
    command = [prefix / "bin" / "aarch64-conda-linux-gnu-gcc", "-O1", "-c", "-o", os.devnull]
    command += ["-Ipyx", "-Icuda", f"-I{arm.includes()[0]}", "-include", "runtime/prelude.h"]
    command += ["-DOPDECK_NEON", "-DOPDECK_REAL_BITS=32", "-DOPDECK_STORED=float"]
    for name in ("normalisation/row_norm", "resizing/permuted", "sampling/taps"):
        subprocess.run([*command, "-DOPDECK_FLOAT32", f"build/cython/pyx/{name}.c"], check=True)


def on_arm():
    """Yield the aarch64 wheel under qemu, with the oldest glibc that it allows."""
    require("qemu-aarch64", "Debian has it in qemu-user.")
    site, arm = site_with_wheel("arm"), PLATFORMS["arm"]
    compile_with_gcc(arm)
    glibc = conda_environment(arm.folder / "glibc", arm.subdir, "sysroot_linux-aarch64=2.28")
    qemu = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", glibc / "aarch64-conda-linux-gnu/sysroot"]
    # Tests start sys.executable, which must therefore be something that this machine can run.
    script = arm.python.resolve() / "bin" / "emulated-python"
    command = shlex.join(map(str, [*qemu, "-0", script, script.with_name("python")]))
    script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    script.chmod(0o755)
    yield Installation(script, PYTHONPATH=site, OPDECK_TEST_QEMU=1)


def on_windows():
    """Yield the Windows wheel under Wine, with Microsoft's own C library."""
    require("wine", "Debian has it in wine and wine64.")
    site, windows = site_with_wheel("windows"), PLATFORMS["windows"]
    yield Installation(
        "wine",
        windows.python.resolve() / "python.exe",
        PYTHONPATH=site,
        WINEPREFIX=windows.folder.resolve() / "wine",
        WINEDEBUG="-all",
        WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml=",
    )


def _installed(name, package, *requirements, **variables):
    python = conda_environment(WORK / name, "linux-64", package, "pip") / "bin" / "python"
    subprocess.run([python, "-m", "pip", "uninstall", "--quiet", "--yes", "opdeck"], check=True)
    install = [python, "-m", "pip", "install", "--quiet", *TEST_PACKAGES, *requirements]
    subprocess.run(install, env=os.environ | variables, check=True)
    return Installation(python)


def on_linux():
    """Yield the x86-64 wheel on the oldest Python and NumPy, and on the newest."""
    wheel = wheels.build("linux", PLATFORMS["linux"].folder)
    yield _installed("3.11", "python=3.11", wheel, "numpy==1.26.*")
    yield _installed("3.14", "python=3.14", wheel)


def free_threaded():
    """Yield a source build by clang, on a Python with no GIL."""
    require("clang", "Debian has it in clang.")
    yield _installed("3.14t", "python-freethreading=3.14", ROOT, CC="clang")


KINDS = {"arm": on_arm, "windows": on_windows, "linux": on_linux, "free-threaded": free_threaded}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("--short", action="store_true", help="a few ops, and a few tests")
    given = parser.parse_args()
    if not all(installation.test(given.short) for installation in KINDS[given.kind]()):
        sys.exit(f"opdeck fails on {given.kind}")
