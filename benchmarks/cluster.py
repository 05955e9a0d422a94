"""One image in a Zarr store, on a cluster of two workers, beside `map_overlap` with SciPy."""

import json
import resource
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import distributed
import numpy as np
import scipy.ndimage
import zarr

import opdeck
from opdeck import ops

_CHUNK, _POOL, _BOX, _BINS = 1024, 4, 64, 8
_SMALL, _LARGE = 7, 22  # Chunks along a side. The areas are as 1 to 9.9.
_WORKER_BYTES = 500 * 10**6
_WEIGHT = np.random.default_rng(0).standard_normal((4, 3, 3, 3), np.float32)


def _write(path: Path, side: int) -> None:
    tile = np.random.default_rng(0).integers(256, size=(1, 3, _CHUNK, _CHUNK), dtype=np.uint8)
    _store(da.tile(da.from_array(tile), (side, side)), path)


def _store(array: Any, path: Path) -> None:
    """Write it uncompressed, so that no codec is timed."""
    shutil.rmtree(path, ignore_errors=True)
    form = {"shape": array.shape, "chunks": array.chunksize, "dtype": array.dtype}
    da.store(array, zarr.create_array(path, **form, compressors=None), lock=False)


def _filter(image: Any) -> Any:
    return ops.max_pool(ops.conv(image, _WEIGHT, padding=1), kernel_size=_POOL)


def _filter_with_overlap(image: Any) -> Any:
    return ops.max_pool(ops.conv(image, _WEIGHT, padding=1), kernel_size=3, stride=2, padding=1)


def _correlate(block: Any) -> Any:
    planes = block[0].astype(np.float32)
    correlate = partial(scipy.ndimage.correlate, mode="constant")
    return np.stack([sum(map(correlate, planes, own)) for own in _WEIGHT])[None]


def _pool(block: Any) -> Any:
    for axis in (2, 3):
        block = np.maximum.reduce([np.moveaxis(block, axis, 0)[i::_POOL] for i in range(_POOL)])
        block = np.moveaxis(block, 0, axis)
    return block


def _filter_with_scipy(image: Any) -> Any:
    def both(block: Any) -> Any:
        return _pool(_correlate(block)[..., 1:-1, 1:-1])

    chunks = (1, len(_WEIGHT), _CHUNK // _POOL, _CHUNK // _POOL)
    halo = {"depth": {2: 1, 3: 1}, "boundary": 0, "trim": False}
    return da.map_overlap(both, image, **halo, chunks=chunks, meta=np.empty((0,) * 4, np.float32))


def _corners(image: Any) -> Any:
    return np.random.default_rng(0).integers(image.shape[-1] - _BOX, size=(10_000, 2))


def _crop(image: Any) -> Any:
    corners = _corners(image)
    boxes = np.hstack([corners, corners + _BOX])
    return ops.roi_average_pool(image, boxes, output_size=_BINS).compute()


def _crop_by_slicing(image: Any) -> Any:
    patches = [image[0, :, y : y + _BOX, x : x + _BOX] for x, y in _corners(image).tolist()]
    bins = np.stack(da.compute(*patches)).reshape(-1, 3, _BINS, _BOX // _BINS, _BINS, _BOX // _BINS)
    return bins.mean(axis=(3, 5), dtype=np.float32)


def _peak_bytes() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # Linux's getrusage would include the parent's peak.
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _on_a_cluster(job: Callable[[Any], Any], path: Path) -> tuple[float, float, Any]:
    """Return a job's time, graph included, the most memory of any worker, and its result."""
    settings = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": _WORKER_BYTES}
    local = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": "ERROR"}
    with distributed.LocalCluster(**settings, **local) as cluster, cluster.get_client() as client:
        client.run(opdeck.set_num_threads, 1)
        start = time.perf_counter()
        result = job(da.from_zarr(path))
        seconds = time.perf_counter() - start
        return seconds, max(client.run(_peak_bytes).values()) / 1e6, result


def measure() -> Iterator[tuple[str, float, str]]:
    """Filter a small image and a large one, and crop the large one."""
    with tempfile.TemporaryDirectory() as name:
        small, large, ours, theirs, spare = (Path(name, f"{n}.zarr") for n in range(5))
        _write(small, _SMALL)
        _write(large, _LARGE)
        for what, network, source, target in [
            ("a 0.15 GB Zarr image", _filter, small, ours),
            ("a 1.5 GB one, of 9.9 times the area", _filter, large, ours),
            ("that one, by `map_overlap` with SciPy", _filter_with_scipy, large, theirs),
            ("the 0.15 GB one, pooling with overlap", _filter_with_overlap, small, spare),
            ("the 1.5 GB one, pooling with overlap", _filter_with_overlap, large, spare),
        ]:
            seconds, memory, _ = _on_a_cluster(
                lambda x, n=network, t=target: _store(n(x), t), source
            )
            yield f"Dask: `conv` and `max_pool` on {what}", seconds, "s"
            yield "A worker's most memory in that", memory, "MB"
        if not da.allclose(da.from_zarr(ours), da.from_zarr(theirs), atol=1e-2).compute():
            raise AssertionError("opdeck and SciPy give different images")

        seconds, _, crops = _on_a_cluster(_crop, large)
        yield "Dask: 10,000 boxes from the 1.5 GB image", seconds, "s"
        seconds, _, expected = _on_a_cluster(_crop_by_slicing, large)
        yield "The same by slicing the Dask array", seconds, "s"
        np.testing.assert_allclose(crops, expected, rtol=1e-5)


if __name__ == "__main__":
    for figure in measure():
        print(json.dumps(figure), flush=True)
