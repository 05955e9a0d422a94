"""Importing this gives the back end "cupy" its kernels."""

from ..lowering import import_families
from . import value_checks  # noqa: F401 (adds the back end's screens)

import_families(__name__.rpartition(".")[0])
