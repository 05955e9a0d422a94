"""Embeddings and sparse products, as rows that are picked from a table or summed by key."""

from abc import abstractmethod
from typing import Any

from ..core.arrays import Array
from .common.arrays import skipped_index
from .common.binding import Lowering, serves


def as_tables(matrices: Array) -> Array:
    """View one matrix, or a batch of them, as a batch."""
    return matrices if matrices.ndim == 3 else matrices.reshape(1, *matrices.shape)


class Lookups(Lowering):
    """The family's kernels. A table is a matrix, or a batch of them with entries for each."""

    @abstractmethod
    def pick(self, source: Array, indices: Array, target: Array, ignored: int = -1) -> None:
        """Fill `target` from rows of `source`. Both are `(sets, rows, width)`, of any one dtype."""

    @abstractmethod
    def sum_by_key(
        self,
        source: Array,
        keys: Array,
        picks: Array,
        weights: Array,
        target: Array,
        ignored: int = -1,
    ) -> None:
        """Fill row k of `target` with the weighted sum of the rows that are picked under key k.

        With no `picks`, entry i picks row i, and with no `weights` each is 1. There may be no keys.
        """

    @abstractmethod
    def dot_rows(
        self, keyed: Array, keys: Array, picked: Array, picks: Array, products: Array
    ) -> None:
        """Fill `products` with the product of each entry's row of `keyed` and row of `picked`."""

    @serves("embedding")
    def _embedding(
        self, ids: Array, weight: Array, *, out: Array, ignore_index: int | None
    ) -> None:
        if out.size:
            rows = out.reshape(1, ids.size, weight.shape[1])
            self.pick(as_tables(weight), ids, rows, skipped_index(ignore_index))

    @serves("embedding_backward")
    def _embedding_backward(
        self, dy: Array, ids: Array, weight: Array, *, out: Array, ignore_index: int | None
    ) -> None:
        if out.size:
            rows = dy.reshape(ids.size, out.shape[1])
            self.sum_by_key(rows, ids, None, None, out, skipped_index(ignore_index))

    @serves("coo_matmul")
    def _coo_matmul(
        self, data: Array, row: Array, col: Array, b: Array, *, out: Array, **_: Any
    ) -> None:
        if out.size:
            self.sum_by_key(b, row, col, data, out)

    @serves("coo_matmul_backward")
    def _coo_matmul_backward(
        self, dy: Array, data: Array, row: Array, col: Array, b: Array, *, out: Any, **_: Any
    ) -> None:
        ddata, db = out
        if ddata is not None and ddata.size:
            self.dot_rows(dy, row, b, col, ddata)
        if db is not None and db.size:
            self.sum_by_key(dy, col, row, data, db)
