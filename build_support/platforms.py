"""The platforms that have wheels, and their Python and NumPy, fetched on x86-64 Linux."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

OLDEST_PYTHON = (3, 11)
_VERSION = ".".join(map(str, OLDEST_PYTHON))


class Platform(NamedTuple):
    """A platform, by the names that the wheel format, zig and conda-forge have for it."""

    tag: str
    triple: str
    subdir: str

    @property
    def machine(self) -> str:
        """Either "x86_64" or "aarch64"."""
        return self.triple.split("-")[0]

    @property
    def is_windows(self) -> bool:
        """Whether it is Windows."""
        return "windows" in self.triple

    @property
    def is_foreign(self) -> bool:
        """Whether it is not that of the machine which builds the wheels."""
        return self.subdir != "linux-64"

    @property
    def folder(self) -> Path:
        """Holds all that is fetched or built for it."""
        return Path("build", "platforms", self.tag)

    @property
    def staging(self) -> Path:
        """Where its wheel's files are gathered."""
        return self.folder / "staging"

    @property
    def python(self) -> Path:
        """The prefix of its Python."""
        return self.folder / "python"

    @property
    def numpy(self) -> Path:
        """Holds its NumPy, whose headers differ between platforms."""
        return self.folder / "numpy"

    def includes(self) -> tuple[Path, Path]:
        """Return the folders of Python's headers and of NumPy's."""
        python = "include" if self.is_windows else f"include/python{_VERSION}"
        return self.python / python, self.numpy / "numpy" / "_core" / "include"

    def fetch(self) -> None:
        """Download its Python and its NumPy, unless they are there."""
        conda_environment(self.python, self.subdir, f"python={_VERSION}")
        if not self.numpy.exists():
            self.install(self.numpy, "numpy>=2")

    def install(self, folder: Path, *arguments: str) -> None:
        """Have pip put this platform's wheels in a folder."""
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary", ":all:"]
        pip += ["--python-version", _VERSION, "--platform", self.tag]
        if self.tag.startswith("manylinux"):
            pip += ["--platform", f"manylinux2014_{self.machine}"]
        subprocess.run([*pip, "--target", str(folder), *arguments], check=True)


PLATFORMS = {
    "linux": Platform("manylinux_2_28_x86_64", "x86_64-linux-gnu.2.28", "linux-64"),
    "arm": Platform("manylinux_2_28_aarch64", "aarch64-linux-gnu.2.28", "linux-aarch64"),
    "windows": Platform("win_amd64", "x86_64-windows-gnu", "win-64"),
    "macos": Platform("macosx_11_0_arm64", "aarch64-macos.11.0", "osx-arm64"),
}


def conda_environment(prefix: Path, subdir: str, *packages: str) -> Path:
    """Install conda-forge's packages for a platform, unless that is done, and return the prefix."""
    prefix, done = prefix.resolve(), prefix / "complete"
    if not done.exists():
        require("micromamba", f"It fetches conda-forge's {packages[0]} for {subdir}.")
        shutil.rmtree(prefix, ignore_errors=True)
        create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge"]
        subprocess.run([*create, "--prefix", prefix, "--platform", subdir, *packages], check=True)
        done.touch()
    return prefix


def require(program: str, purpose: str) -> None:
    """Exit with a message, unless a program is on the PATH."""
    if not shutil.which(program):
        sys.exit(f"Install {program}, which is not on the PATH. {purpose}")
