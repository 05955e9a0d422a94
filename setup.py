"""Builds the CPU kernels. Metadata and tool settings are in pyproject.toml.

OPDECK_BUILDS=avx2,avx512 builds only for the instruction sets named, where "native" is the fastest
that this machine can run. OPDECK_SANITIZE=1 builds with AddressSanitizer and UBSan, and
OPDECK_OPENMP=0 without threads. OPDECK_ABI3=1 builds for every Python from 3.11 on, and
`make wheels` names a platform in OPDECK_WHEEL.
"""

import sys
from pathlib import Path

from setuptools import setup

sys.path.insert(0, str(Path(__file__).parent))

from build_support.command import BuildOpdeck, command_options, extensions

setup(
    # In pyproject.toml, this would stop a setuptools older than 77, as `make gpu-report` may meet.
    license="MIT",
    ext_modules=extensions(),
    cmdclass={"build_ext": BuildOpdeck},
    options=command_options(),
)
