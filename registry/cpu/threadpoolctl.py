"""Importing this lets threadpoolctl, from version 3.2, limit the pool's threads."""

from pathlib import Path

from threadpoolctl import LibController, register

from . import threads
from .builds import runtime


class _Controller(LibController):  # type: ignore[misc]
    user_api = "openmp"  # The name under which programs limit compiled loops other than BLAS's.
    internal_api = "opdeck"
    filename_prefixes = (Path(runtime.__file__).name.lower(),)

    def get_num_threads(self) -> int:
        return threads.get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        threads.limit_this_thread(num_threads)

    def get_version(self) -> None:
        return None


register(_Controller)
