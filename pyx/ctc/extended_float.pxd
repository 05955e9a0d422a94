# The primitives of extended_float.h.

cdef extern from "ctc/extended_float.h" nogil:
    ctypedef struct ExtendedFloat:  # DOUBLES probabilities
        pass

    ctypedef struct ExtendedRow:
        double* mantissas
        double* exponents

    ExtendedFloat load_extended(ExtendedRow row, Py_ssize_t at)
    void store_extended(ExtendedRow row, Py_ssize_t at, ExtendedFloat x)
    ExtendedFloat masked(ExtendedFloat x, const double* log_mask)  # zero where that is -inf
    ExtendedFloat extended_sum(ExtendedFloat a, ExtendedFloat b, ExtendedFloat c)
    ExtendedFloat extended_product(ExtendedFloat a, ExtendedFloat b)  # mantissa from 1 to 2
    # Divides by a probability that is at least as large, into plain doubles.
    void store_ratios(double* target, ExtendedFloat x, double inverse_mantissa, double exponent)
    # Turns whole vectors of logarithms in `mantissas` into probabilities as precise as reals.
    void exponentiate(ExtendedRow row, Py_ssize_t count)
    # Likewise for exp(logit - peak - excess), without rounding that difference first.
    void exponentiate_logits(ExtendedRow row, Py_ssize_t count, double peak, double excess)
