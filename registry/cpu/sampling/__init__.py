"""The CPU's primitives for the ops that interpolate a map at given points."""

from . import deform_conv, deformable_attention, grid_sample  # noqa: F401 (each binds its kernels)
