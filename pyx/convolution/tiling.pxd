# A tile is the part of a result that one task makes at a time: a range on each of the four axes.
# Its buffer has the pixels in row-major order, each with its channels side by side.

from convolution.geometry cimport AXES, FeatureMap, Slice
from simd.vector cimport LANES, real, whole_vectors


cdef struct Tile:
    Py_ssize_t[AXES] first
    Py_ssize_t[AXES] count


cdef inline Py_ssize_t pitch_for(Py_ssize_t channels) noexcept nogil:
    """Few channels are packed tight. Many are kept off powers of two, which share cache sets."""
    if channels <= LANES:
        return channels
    return whole_vectors(channels) + (LANES if whole_vectors(channels) % 64 == 0 else 0)


cdef inline Py_ssize_t offset_of(const FeatureMap* map, const Tile* tile) noexcept nogil:
    return (
        tile.first[0] * map.strides[0] + tile.first[1] * map.strides[1]
        + tile.first[2] * map.strides[2] + tile.first[3] * map.strides[3]
    )


cdef extern Py_ssize_t cut_tiles(
    const FeatureMap* map, Py_ssize_t pixels, Py_ssize_t unit, Py_ssize_t* extents
) noexcept nogil
cdef extern Tile tile_at(
    const FeatureMap* map, const Py_ssize_t* extents, Py_ssize_t number
) noexcept nogil
cdef extern Py_ssize_t list_offsets(
    const Py_ssize_t* counts, const Py_ssize_t* steps, Py_ssize_t start, Py_ssize_t* offsets,
    Py_ssize_t spacing,
) noexcept nogil
cdef extern void pack_source(
    const FeatureMap* map, const Slice* slices, Py_ssize_t first_channel, Py_ssize_t channels,
    real* buffer, Py_ssize_t pitch,
) noexcept nogil
cdef extern void copy_tile(
    const FeatureMap* map, const Tile* tile, Py_ssize_t first_channel, Py_ssize_t channels,
    real* buffer, Py_ssize_t pitch, bint to_buffer,
) noexcept nogil
