"""Compiles the CPU kernels for each instruction set and dtype."""

from setuptools import setup

from opdeck.setup_helpers import BuildKernels, kernel_extensions

setup(
    ext_modules=kernel_extensions("opdeck_example.kernels", ["src/opdeck_example/cosine.pyx"]),
    cmdclass={"build_ext": BuildKernels},
)
