"""The back end "cupy": binds the built-in ops to the kernels in cuda/."""
