"""Importing this gives the back end "cupy" its kernels."""

from ..lowering import import_families

import_families(__name__.rpartition(".")[0])
