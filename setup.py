"""Builds the CPU kernels. Metadata and tool settings are in pyproject.toml.

OPDECK_BUILDS=avx2,avx512 builds only for the instruction sets named, where "native" is the fastest
that this machine can run. OPDECK_SANITIZE=1 builds with AddressSanitizer and UBSan, and
OPDECK_OPENMP=0 without threads.
"""

import sys
from pathlib import Path

from setuptools import setup

sys.path.insert(0, str(Path(__file__).parent))

from build_support.command import BUILD_BASE, BuildKernels, extensions

setup(
    # In pyproject.toml, this would stop a setuptools older than 77, as `make gpu-report` may meet.
    license="MIT",
    ext_modules=extensions(),
    cmdclass={"build_ext": BuildKernels},
    options={"build": {"build_base": str(BUILD_BASE)}},
)
