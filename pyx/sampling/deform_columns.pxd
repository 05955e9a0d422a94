# Sampling a block of a deformable convolution's columns.

from sampling.deform_layer cimport CHUNK, SECTION, TILE, Block, Layer, Tile
from sampling.deform_product cimport Upcoming
from sampling.interpolate cimport Pixels
from sampling.taps cimport Taps
from simd.vector cimport real


cdef struct Sampler:  # A thread's memory for sampling.
    real[TILE * CHUNK] rows  # One tap's samples, with a row for each window.
    Taps[SECTION] points  # For each tap of a section, the points of a tile's windows.


cdef inline Pixels chunk_pixels(
    const Layer* layer, Py_ssize_t image, const Block* block
) noexcept nogil:
    cdef Py_ssize_t channels = layer.filters.channels, start = image * channels * layer.pixels
    if layer.channels_last:
        return Pixels(layer.x + start + block.chunk.first, channels, block.chunk.count, False)
    start += block.chunk.first * layer.pixels
    return Pixels(layer.x + start, block.chunk.count, block.chunk.count, False)


# Locate a tile's points, with the mask in their weights. They serve every block that has the same
# section and offset group.
cdef extern void locate_section(
    const Layer* layer, Tile tile, const Block* block, bint with_slopes, Sampler* sampler
) noexcept nogil

# Guess which pixels of a chunk a tile will read; or none, unless they make one short run.
cdef extern Upcoming likely_pixels(const Layer* layer, Tile tile, Py_ssize_t chunk) noexcept nogil

# Fill a block's columns at the located points, with zeros to the end of the last vector. Lines are
# PITCH apart; or, `in_panels`, each piece is the GEMM's panels, from its first line times TILE on.
cdef extern void sample_columns(
    const Layer* layer, Tile tile, const Block* block, Sampler* sampler, bint in_panels,
    real* columns,
) noexcept nogil

# Copy one tap's lines, which are PITCH apart, to the sampler's rows.
cdef extern void lines_to_rows(
    const real* columns, Tile tile, const Block* block, Py_ssize_t tap, Sampler* sampler
) noexcept nogil
