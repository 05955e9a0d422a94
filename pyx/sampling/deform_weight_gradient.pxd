from sampling.deform_layer cimport Layer
from simd.storage cimport stored

cdef extern void deformable_weight_gradient(
    const Layer* layer, const stored* dy, stored* dweight, int threads
) noexcept nogil
