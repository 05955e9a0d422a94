# The taps and weights of one axis. formulas/resizing.h says what each of these is.

cdef extern from "common/formulas.h":
    pass

cdef extern from "formulas/resizing.h" nogil:
    ctypedef struct Scaling:
        pass

    ctypedef struct Table:
        Scaling scaling
        long long adjoint, first_row, rows, source_start, pitch

    ctypedef struct Span:
        long long start, stop

    ctypedef struct Footprint:
        Span support

    Span clip_span(Span span, long long start, long long stop)
    Span onto_array(const Scaling* axis, Span support)
    Span as_run(const Table* table, Span columns)
    Span run_of(const Table* table, long long row)
    Footprint footprint_of(const Scaling* axis, long long result)
    double weight_of(const Scaling* axis, const Footprint* footprint, long long pixel)
