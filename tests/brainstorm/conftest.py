"""Lets Brainstorm 0.5 run on NumPy 1.26 and h5py 3."""

import warnings

import h5py
import numpy as np

np.int, np.float = int, float  # noqa: NPY001
h5py.Dataset.value = property(lambda dataset: dataset[()])
with warnings.catch_warnings(action="ignore"):
    import brainstorm  # noqa: F401
