"""The CPU's primitives for embeddings and sparse products."""

from ..core.arrays import Array
from ..core.dtypes import arithmetic_dtype
from ..lowering.lookups import Lookups, as_tables
from .builds import ANY_DTYPE, backend, kernels
from .threads import threads_for


class _Lookups(Lookups):
    def pick(self, source: Array, indices: Array, target: Array, ignored: int = -1) -> None:
        kernels[ANY_DTYPE].gather_rows(source, indices, target, ignored, threads_for(target.size))

    def sum_by_key(
        self,
        source: Array,
        keys: Array,
        picks: Array,
        weights: Array,
        target: Array,
        ignored: int = -1,
    ) -> None:
        if weights is not None:
            weights = weights.astype(arithmetic_dtype(target.dtype), copy=False)
        threads = threads_for(target.size + keys.size * target.shape[-1])
        kernels[target.dtype].sum_by_key(
            as_tables(source), keys, picks, weights, as_tables(target), ignored, threads
        )

    def dot_rows(
        self, keyed: Array, keys: Array, picked: Array, picks: Array, products: Array
    ) -> None:
        threads = threads_for(products.size * picked.shape[-1])
        kernels[picked.dtype].sddmm(
            as_tables(keyed), keys, as_tables(picked), picks, products, threads
        )


lookups = _Lookups()
lookups.bind(backend)
