"""Packing and unpacking, with a transpose in registers for channels-first arrays."""

from simd.storage cimport load_some, store_some, stored
from simd.vector cimport LANES, load_reals, real, splat, store_reals, transpose, vec


cdef inline void pack_square(
    const stored* source, Py_ssize_t channel_step, Py_ssize_t channels, Py_ssize_t pixels,
    real* buffer, Py_ssize_t pitch,
) noexcept nogil:
    cdef vec[LANES] square
    cdef int i
    for i in range(LANES):
        square[i] = load_some(source + i * channel_step, pixels) if i < channels else splat(0)
    transpose(square)
    for i in range(LANES):
        if i < pixels:
            store_reals(buffer + i * pitch, square[i])


cdef inline void unpack_square(
    const real* buffer, Py_ssize_t pitch, Py_ssize_t channels, Py_ssize_t pixels,
    stored* target, Py_ssize_t channel_step,
) noexcept nogil:
    cdef vec[LANES] square
    cdef int i
    for i in range(LANES):
        square[i] = load_reals(buffer + i * pitch) if i < pixels else splat(0)
    transpose(square)
    for i in range(LANES):
        if i < channels:
            store_some(target + i * channel_step, square[i], pixels)


cdef void pack(
    const stored* source, Steps steps, Py_ssize_t channels, Py_ssize_t pixels,
    real* buffer, Py_ssize_t pitch,
) noexcept nogil:
    """Copy a run of pixels to a buffer, where they are `pitch` reals apart.

    Whole vectors are written, with zeros after the channels. A pitch below LANES is allowed: each
    pixel then overwrites the zeros of the one before, and the buffer needs LANES reals to spare.
    """
    cdef Py_ssize_t channel, pixel, start
    if steps.channel == 1:
        for pixel in range(pixels):
            for channel from 0 <= channel < channels by LANES:
                store_reals(
                    buffer + pixel * pitch + channel,
                    load_some(source + pixel * steps.pixel + channel, channels - channel),
                )
        return
    for channel from 0 <= channel < channels by LANES:
        for pixel from 0 <= pixel < pixels by LANES:
            # The usual case gets a copy of its own, free of tests. The last square steps back to
            # be whole, because parts of vectors are slow to store on some processors.
            if channels - channel >= LANES and pixels >= LANES:
                start = min(pixel, pixels - LANES)
                pack_square(
                    source + channel * steps.channel + start, steps.channel, LANES, LANES,
                    buffer + start * pitch + channel, pitch,
                )
            elif pixels - pixel >= LANES:  # So do the few channels of a photograph.
                pack_square(
                    source + channel * steps.channel + pixel, steps.channel, channels - channel,
                    LANES, buffer + pixel * pitch + channel, pitch,
                )
            else:
                pack_square(
                    source + channel * steps.channel + pixel, steps.channel, channels - channel,
                    pixels - pixel, buffer + pixel * pitch + channel, pitch,
                )


cdef void unpack(
    const real* buffer, Py_ssize_t pitch, Py_ssize_t channels, Py_ssize_t pixels,
    stored* target, Steps steps,
) noexcept nogil:
    """Undo `pack`."""
    cdef Py_ssize_t channel, pixel, start
    if steps.channel == 1:
        for pixel in range(pixels):
            for channel from 0 <= channel < channels by LANES:
                store_some(
                    target + pixel * steps.pixel + channel,
                    load_reals(buffer + pixel * pitch + channel),
                    channels - channel,
                )
        return
    for channel from 0 <= channel < channels by LANES:
        for pixel from 0 <= pixel < pixels by LANES:
            if channels - channel >= LANES and pixels >= LANES:
                start = min(pixel, pixels - LANES)
                unpack_square(
                    buffer + start * pitch + channel, pitch, LANES, LANES,
                    target + channel * steps.channel + start, steps.channel,
                )
            else:
                unpack_square(
                    buffer + pixel * pitch + channel, pitch, channels - channel, pixels - pixel,
                    target + channel * steps.channel + pixel, steps.channel,
                )


cdef void clear_pixels(
    stored* target, Steps steps, Py_ssize_t channels, Py_ssize_t pixels
) noexcept nogil:
    """Write zeros to a run of pixels in an array."""
    cdef bint across = steps.channel == 1
    cdef Py_ssize_t run, i, length = channels if across else pixels
    for run in range(pixels if across else channels):
        for i from 0 <= i < length by LANES:
            store_some(
                target + run * (steps.pixel if across else steps.channel) + i, splat(0), length - i
            )
