"""The back end "cupy": each family's primitives, from the kernels in cuda/."""
