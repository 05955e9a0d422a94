# A deformable convolution, and the blocks that it is taken in.
#
# A block of columns has a line for each tap of a section in each channel of a chunk, and a tile's
# windows along each line. Chunks and sections depend on the weight's shape alone, and they decide
# the order of every sum over channels and taps.

from common.pack cimport Steps, steps_of
from common.windows cimport Axis
from gemm.operands cimport NR
from runtime.abi cimport AnyArray, Array, Call, Integers
from sampling.taps cimport BLOCK
from simd.storage cimport stored
from simd.vector cimport ceil_divide, real

cdef enum:
    CHUNK = 32  # Channels, all of one offset group.
    SECTION = 9  # taps
    LINES = CHUNK * SECTION  # about the depth that the GEMM's blocks have
    TILE = BLOCK  # Windows. A block of columns takes under a third of the L2 cache.
    PITCH = TILE + 16  # Lines of a tile that are this far apart share no set of the L1 cache.


cdef struct Filters:  # The sizes of a weight, and of its parts.
    Py_ssize_t outputs, taps, group_outputs, group_channels
    Py_ssize_t channels, offset_groups, offset_group_channels
    Py_ssize_t sections, chunks, offset_group_chunks
    Steps steps  # within one output's filter, where a tap counts as a pixel


cdef struct Layer:
    Call* call
    Filters filters
    Axis[2] axes
    Py_ssize_t images, pixels, windows
    bint channels_last
    const stored* x  # channels-last; or else each chunk by itself is, after `interleave_chunks`
    const real* packed  # The filters, with a matrix for each Piece.
    const void* offset
    Py_ssize_t offset_size  # bytes in an element: a double's, a float's or a `stored`'s
    const stored* mask  # or NULL
    double spare_bytes  # of scratch memory that the call may still take


cdef struct Span:
    Py_ssize_t first, count


cdef struct Block:
    Span chunk, section
    Py_ssize_t offset_group
    Span groups  # those that have channels in the chunk


cdef struct Piece:  # The lines of a block that one group's filters multiply.
    Span channels  # from the chunk's first
    Span lines
    Py_ssize_t matrix  # Where the packed filters have a row of those lines for each of its outputs.


cdef struct Tile:
    Py_ssize_t image
    Span windows


cdef inline Filters filters_of(
    Array weight, Py_ssize_t groups, Py_ssize_t offset_groups, bint channels_last
) noexcept nogil:
    cdef Filters filters
    filters.outputs = weight.shape[0]
    filters.group_channels = weight.shape[3 if channels_last else 1]
    filters.taps = weight.shape[2] * weight.shape[1 if channels_last else 3]
    filters.group_outputs = filters.outputs // groups
    filters.channels, filters.offset_groups = filters.group_channels * groups, offset_groups
    filters.offset_group_channels = filters.channels // offset_groups
    filters.sections = ceil_divide(filters.taps, SECTION)
    filters.offset_group_chunks = ceil_divide(filters.offset_group_channels, CHUNK)
    filters.chunks = filters.offset_group_chunks * offset_groups
    filters.steps = steps_of(filters.group_channels, filters.taps, channels_last)
    return filters


cdef inline Span span_of(Py_ssize_t number, Py_ssize_t size, Py_ssize_t total) noexcept nogil:
    """Return one of the spans of `size` that `total` is cut into."""
    return Span(number * size, min(total - number * size, size))


cdef inline Py_ssize_t chunk_with(const Filters* filters, Py_ssize_t channel) noexcept nogil:
    return (
        channel // filters.offset_group_channels * filters.offset_group_chunks
        + channel % filters.offset_group_channels // CHUNK
    )


cdef inline Block block_of(
    const Filters* filters, Py_ssize_t chunk, Py_ssize_t section
) noexcept nogil:
    cdef Block block
    block.offset_group = chunk // filters.offset_group_chunks
    block.chunk = span_of(chunk % filters.offset_group_chunks, CHUNK, filters.offset_group_channels)
    block.chunk.first += block.offset_group * filters.offset_group_channels
    block.section = span_of(section, SECTION, filters.taps)
    block.groups.first = block.chunk.first // filters.group_channels
    block.groups.count = (
        ceil_divide(block.chunk.first + block.chunk.count, filters.group_channels)
        - block.groups.first
    )
    return block


cdef inline Piece piece_of(
    const Filters* filters, const Block* block, Py_ssize_t group
) noexcept nogil:
    cdef Py_ssize_t start = group * filters.group_channels - block.chunk.first
    cdef Py_ssize_t first = max(start, 0), taps = block.section.count
    cdef Py_ssize_t count = min(start + filters.group_channels, block.chunk.count) - first
    cdef Py_ssize_t lines_before = (
        block.section.first * filters.channels + (block.chunk.first + first) * taps
    )
    return Piece(
        Span(first, count), Span(first * taps, count * taps), lines_before * filters.group_outputs
    )


cdef inline Py_ssize_t place_in_filter(
    const Filters* filters, const Block* block, Py_ssize_t group, const Piece* piece
) noexcept nogil:
    """Return where a piece starts in each of its group's filters, as the weight has them."""
    cdef Py_ssize_t channel = (
        block.chunk.first + piece.channels.first - group * filters.group_channels
    )
    return channel * filters.steps.channel + block.section.first * filters.steps.pixel


cdef inline Py_ssize_t fewest_tiles(const Layer* layer) noexcept nogil:
    """Return how many tiles an image needs."""
    return ceil_divide(layer.windows, TILE)


cdef inline Tile tile_of(const Layer* layer, Py_ssize_t number, Py_ssize_t tiles) noexcept nogil:
    """Each image is cut into `tiles` of whole panels, as evenly as can be."""
    cdef Py_ssize_t panels = ceil_divide(layer.windows, NR), i = number % tiles
    cdef Py_ssize_t each = panels // tiles, longer = panels % tiles
    cdef Py_ssize_t first = (i * each + min(i, longer)) * NR
    cdef Py_ssize_t count = min((each + (i < longer)) * NR, layer.windows - first)
    return Tile(number // tiles, Span(first, count))


cdef inline Steps window_steps(const Layer* layer, Py_ssize_t channels) noexcept nogil:
    return steps_of(channels, layer.windows, layer.channels_last)


cdef inline Py_ssize_t place_of(
    const Layer* layer, Py_ssize_t channels, Tile tile, Py_ssize_t channel
) noexcept nogil:
    """Return where a channel of a tile starts, in an array that has `channels` for each window."""
    cdef Steps steps = window_steps(layer, channels)
    return (
        tile.image * channels * layer.windows + channel * steps.channel
        + tile.windows.first * steps.pixel
    )


cdef inline int affordable_threads(double room, double scratch, int threads) noexcept nogil:
    return <int>max(min(room / scratch, <double>threads), 1.0)


# `window` has the strides, the padding and the dilations. `held` is the bytes of the call's arrays.
cdef extern Layer deformable_layer(
    Call* call, Array x, Array weight, const real* packed, AnyArray offset, const stored* mask,
    Integers window, Py_ssize_t groups, bint channels_last, double held,
) noexcept nogil

# Replace a channels-first `x` by a copy in which each chunk's channels lie side by side.
cdef extern void interleave_chunks(Layer* layer, int threads) noexcept nogil
