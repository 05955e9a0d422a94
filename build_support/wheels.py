"""Builds abi3 wheels into dist/, on x86-64 Linux, and checks what they need of a system."""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from .platforms import OLDEST_PYTHON, PLATFORMS

MOST_BYTES = 10**7


def build(name: str, folder: Path) -> Path:
    """Build and check a platform's wheel, and return its path."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        sys.exit("These wheels are built on x86-64 Linux. Elsewhere, use cibuildwheel.")
    target = PLATFORMS[name]
    if target.is_foreign:
        target.fetch()
    pattern = f"opdeck-*-abi3-{target.tag}.whl"
    for earlier in folder.glob(pattern):
        earlier.unlink()
    shutil.rmtree(target.staging, ignore_errors=True)  # It may hold files since deleted.
    command = [sys.executable, "-m", "build", "--quiet", "--wheel", "--no-isolation"]
    subprocess.run([*command, "-o", folder], env=os.environ | {"OPDECK_WHEEL": name}, check=True)
    (wheel,) = folder.glob(pattern)
    _check(wheel)
    return wheel


def _check(wheel: Path) -> None:
    if wheel.stat().st_size >= MOST_BYTES:
        sys.exit(f"{wheel} has {wheel.stat().st_size} bytes, and must have under {MOST_BYTES}")
    oldest = ".".join(map(str, OLDEST_PYTHON))
    audit = [sys.executable, "-m", "abi3audit", "--strict", "--assume-minimum-abi3", oldest]
    subprocess.run([*audit, wheel], check=True)
    if "manylinux" in wheel.name:
        audit = [sys.executable, "-m", "auditwheel", "show", "--json"]
        report = json.loads(subprocess.check_output([*audit, wheel]))
        found = report["overall_tag"]
        if not found.startswith("manylinux") or _glibc(found) > _glibc(wheel.stem):
            sys.exit(f"auditwheel finds that {wheel} is for {found}")


def _glibc(tag: str) -> list[int]:
    return [int(part) for part in tag.partition("manylinux_")[2].split("_")[:2]]


def main() -> None:
    """Build the wheels that the command line names, or all."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platforms", nargs="*", help=f"any of {', '.join(PLATFORMS)}")
    names = parser.parse_args().platforms or list(PLATFORMS)
    if unknown := set(names) - set(PLATFORMS):
        parser.error(f"{unknown.pop()} is none of {', '.join(PLATFORMS)}")
    for name in names:
        wheel = build(name, Path("dist"))
        print(f"{wheel}: {wheel.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
