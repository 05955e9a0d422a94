"""Maps the brown stain in a slide that need not fit in memory, and crops 10,000 patches from it.

The slide is tiled from scikit-image's picture of stained colon tissue, and kept in a Zarr store.
It needs `pip install "dask[array,distributed]" scikit-image zarr`.
"""

import argparse
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import skimage.data
from distributed import Client, progress

import opdeck
from opdeck import ops

PATCHES, PATCH_SIDE = 10_000, 64


def stain_map(slide: Any) -> Any:
    """Blur red minus blue, and keep each 8 x 8 square's strongest. A NumPy array works too."""
    bell = np.float32([1, 4, 6, 4, 1]) / 16
    weight = np.einsum("y,x,c->yxc", bell, bell, np.float32([1, 0, -1]) / 255)[None]
    brown = ops.fused_conv(slide, weight, activation="relu", padding="same", channels_last=True)
    return ops.max_pool(brown, kernel_size=8, channels_last=True)


def run(client: Client, what: str, lazy: Any) -> Any:
    """Compute something on the cluster, with a progress bar."""
    print(what)
    future = client.compute(lazy)
    progress(future)
    print()
    return future.result()


def main() -> None:
    """Write the slide, and then read it twice."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write slide.zarr and stain.zarr")
    parser.add_argument("--tiles", type=int, default=32, help="of 512 pixels, along each side")
    arguments = parser.parse_args()
    slide_path, stain_path = arguments.folder / "slide.zarr", arguments.folder / "stain.zarr"
    if arguments.tiles < 1 or slide_path.exists() or stain_path.exists():
        parser.error("give at least one tile, and a folder that has neither store yet")

    with Client(host="127.0.0.1", threads_per_worker=1, dashboard_address=None) as client:
        client.run(opdeck.set_num_threads, 1)  # Each core has a worker already.
        tissue = da.from_array(skimage.data.immunohistochemistry()[None], chunks=-1)
        tiled = da.tile(tissue, (1, arguments.tiles, arguments.tiles, 1))
        run(
            client, f"Writing {tiled.nbytes / 1e9:.2f} GB", tiled.to_zarr(slide_path, compute=False)
        )

        slide = da.from_zarr(slide_path)  # (1, height, width, 3), in chunks of 512 x 512
        run(client, "Mapping the stain", stain_map(slide).to_zarr(stain_path, compute=False))

        corners = np.random.default_rng(0).uniform(0, slide.shape[1] - PATCH_SIDE, (PATCHES, 2))
        boxes = np.hstack([corners, corners + PATCH_SIDE])
        crops = ops.roi_average_align(slide, boxes, output_size=16, channels_last=True)
        patches = run(client, "Cropping", crops)

    brownest = np.argmax((patches[..., 0] - patches[..., 2]).mean(axis=(1, 2)))
    print(f"Of {len(patches)} patches, the brownest is at {corners[brownest].round()}.")


if __name__ == "__main__":
    main()
