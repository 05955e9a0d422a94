"""Builds a plugin's Cython kernels, for each instruction set and dtype, as opdeck builds its own.

It needs Cython 3.1 and setuptools 77, or later ones. In `setup.py`::

    setup(
        ext_modules=kernel_extensions("my_plugin.kernels", ["src/my_plugin/kernels.pyx"]),
        cmdclass={"build_ext": BuildKernels},
    )
"""

from ._command import BuildKernels, kernel_extensions

__all__ = ["BuildKernels", "kernel_extensions"]
