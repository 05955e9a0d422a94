"""Where the headers of the CPU kernels are."""

from pathlib import Path


def get_include() -> str:
    """Return the folder of `opdeck_kernel.pxd`, which a plugin's Cython kernels cimport from.

    Both Cython and the C compiler need it on their paths, which `opdeck.setup_helpers` sees to.
    The other files there are private.
    """
    package = Path(__file__).resolve().parents[1]
    installed = package / "include"
    return str(installed if installed.is_dir() else package.parent / "pyx")
