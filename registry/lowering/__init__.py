"""What the CPU's and the GPU's bindings share, for the families whose formulas both compile.

Those formulas are the `.h` files in cuda/. Each module here has a `bind`, which gives a back end
its kernels for a family in terms of a function or two that run on its device.
"""
