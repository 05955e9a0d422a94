"""The back end "cython": each family's primitives, from the kernels in pyx/."""

from ..lowering import import_families

import_families(__name__)
