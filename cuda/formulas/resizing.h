/* The taps and weights of resizing on one axis, for the CPU and the GPU.
 *
 * Every function takes a constant time, whatever the ratio of the sizes. Distances are counted in
 * parts of a pixel, which are whole numbers where the step is a ratio of sizes. So a weight that
 * should be 0 is exactly 0.
 *
 * This is in the common subset of C and C++. lowering/common/scalings.py fills the structs.
 */

enum Filter { ROUND_DOWN, ROUND_HALF_UP, LINEAR, CUBIC, BINS };

typedef struct Scaling {
    long long pixels, results, filter;
    long long normalised; /* Whether taps beyond the edge are left out, and not moved onto it. */
    /* Result i lies at (i * stride + start) / parts; or, if not `exact`, at
     * (i + shift) * step - shift, and a pixel has one part. */
    long long exact, stride, start, parts;
    double step, shift;
    double width; /* The parts over which the filter falls from its peak to its first root. */
    double behind, ahead; /* How many pixels from a result its taps can lie. */
    double cubic_a;
} Scaling;

/* Some rows of an axis's matrix, or with `adjoint` of its transpose. Each has a run of taps, which
 * counts from the column `source_start`, and `pitch` places for their weights. */
typedef struct Table {
    Scaling scaling;
    long long adjoint, first_row, rows, source_start, source_size, pitch;
} Table;

typedef struct Span {
    long long start, stop;
} Span;

typedef struct Place {
    long long whole;
    double part;
} Place;

FORMULA long long clamp_index(long long index, long long least, long long most) {
    return index < least ? least : index > most ? most : index;
}

FORMULA Span clip_span(Span span, long long start, long long stop) {
    const Span inside = {clamp_index(span.start, start, stop), clamp_index(span.stop, start, stop)};
    return inside;
}

FORMULA Place place_of(const Scaling *axis, long long result) {
    if (!axis->exact) {
        const double at = (result + axis->shift) * axis->step - axis->shift;
        const Place rounded = {(long long)floor(at), at - floor(at)};
        return rounded;
    }
    /* The estimate is off by at most 1, so the remainder is small even if its products wrap. */
    typedef unsigned long long wrapping;
    const long long estimate = (long long)((result + axis->shift) * axis->step - axis->shift);
    const wrapping numerator = (wrapping)result * axis->stride + axis->start;
    const long long rest = (long long)(numerator - (wrapping)estimate * axis->parts);
    const long long carry = (rest >= axis->parts) - (rest < 0);
    const Place place = {estimate + carry, (double)(rest - carry * axis->parts)};
    return place;
}

/* How many widths from a place lies the point `offset` pixels after its whole one. */
FORMULA double distance_to(const Scaling *axis, Place place, double offset) {
    return fabs(offset * axis->parts - place.part) / axis->width;
}

/* The pixels that are less than `radius` widths from a place, in the array or beyond it. */
FORMULA Span within_widths(const Scaling *axis, Place place, int radius) {
    Span span = {place.whole + 1 - radius, place.whole + radius + (place.part > 0)};
    if (axis->width != axis->parts) {
        /* The pixel nearest to each end is tested as its weight will be, so the two round alike. */
        const double first = rint((place.part - radius * axis->width) / axis->parts);
        const double last = rint((place.part + radius * axis->width) / axis->parts);
        span.start = place.whole + (long long)first + (distance_to(axis, place, first) >= radius);
        span.stop = place.whole + (long long)last + (distance_to(axis, place, last) < radius);
    }
    return span;
}

/* A result's taps, in the array or beyond it. */
FORMULA Span support_of(const Scaling *axis, long long result, Place place) {
    if (axis->filter == LINEAR || axis->filter == CUBIC)
        return within_widths(axis, place, axis->filter == CUBIC ? 2 : 1);
    Span span = {place.whole, place.whole + 1};
    if (axis->filter == BINS) {
        const Place next = place_of(axis, result + 1);
        span.stop = next.whole + (next.part > 0);
    } else if (axis->filter == ROUND_HALF_UP && 2 * place.part >= axis->parts) {
        span.start++, span.stop++;
    }
    return span;
}

FORMULA Span onto_array(const Scaling *axis, Span support) {
    const Span taps = {clamp_index(support.start, 0, axis->pixels - 1),
                       clamp_index(support.stop, 1, axis->pixels)};
    return taps;
}

FORMULA Span taps_of(const Scaling *axis, long long result) {
    return onto_array(axis, support_of(axis, result, place_of(axis, result)));
}

/* The first result whose taps start after a pixel or, if not `starts`, stop after it. */
FORMULA long long first_result_after(const Scaling *axis, long long pixel, int starts) {
    if (pixel + starts <= 0) return 0;
    if (pixel + starts >= axis->pixels) return axis->results;
    const double place = starts ? pixel + axis->behind : pixel - axis->ahead;
    const double guess = axis->step > 0 ? (place + axis->shift) / axis->step - axis->shift : 0;
    long long result = guess < 0 ? 0 : guess < axis->results ? (long long)guess : axis->results;
    for (; result > 0; result--) {
        const Span taps = taps_of(axis, result - 1);
        if ((starts ? taps.start : taps.stop) <= pixel) break;
    }
    for (; result < axis->results; result++) {
        const Span taps = taps_of(axis, result);
        if ((starts ? taps.start : taps.stop) > pixel) break;
    }
    return result;
}

/* Columns of the whole matrix, as a run of the table. */
FORMULA Span as_run(const Table *table, Span columns) {
    columns.start -= table->source_start, columns.stop -= table->source_start;
    const Span run = clip_span(columns, 0, table->source_size);
    return clip_span(run, run.start, run.start + table->pitch);
}

/* The run of a table's row, which counts from `first_row`. Neither end falls as the row rises. */
FORMULA Span run_of(const Table *table, long long row) {
    const long long at = table->first_row + row;
    if (!table->adjoint) return as_run(table, taps_of(&table->scaling, at));
    const Span users = {first_result_after(&table->scaling, at, 0),
                        first_result_after(&table->scaling, at, 1)};
    return as_run(table, users);
}

/* Keys's cubic is in factors, which keep its digits near its roots. */
FORMULA double filter_at(const Scaling *axis, double t) {
    const double a = axis->cubic_a;
    if (axis->filter == LINEAR) return t < 1 ? 1 - t : 0;
    if (t < 1) return (t - 1) * (((a + 2) * t - 1) * t - 1);
    return t < 2 ? a * (t - 1) * ((t - 2) * (t - 2)) : 0;
}

/* The filter's sum over those pixels of the array from `start` to `stop`, where it must be a single
 * polynomial. A cubic's mean at evenly spaced points is its value in their middle, plus half its
 * second derivative there times their variance. */
FORMULA double sum_of_piece(const Scaling *axis, Place place, long long start, long long stop) {
    start = clamp_index(start, 0, axis->pixels), stop = clamp_index(stop, 0, axis->pixels);
    const double count = (double)(stop - start), a = axis->cubic_a;
    if (count <= 0) return 0;
    const double t = distance_to(axis, place, (start - place.whole) + (count - 1) / 2);
    if (axis->filter == LINEAR) return count * filter_at(axis, t);
    const double spacing = axis->parts / axis->width;
    const double variance = spacing * spacing * (count * count - 1) / 12;
    const double half_curvature = t < 1 ? 3 * (a + 2) * t - (a + 3) : a * (3 * t - 5);
    return count * (filter_at(axis, t) + half_curvature * variance);
}

/* What all of a result's weights have in common. */
typedef struct Footprint {
    Place place;
    Span support;
    double gain;
} Footprint;

FORMULA Footprint footprint_of(const Scaling *axis, long long result) {
    const Place place = place_of(axis, result);
    const Span support = support_of(axis, result, place);
    Footprint footprint = {place, support, 1};
    if (axis->filter == BINS) footprint.gain /= (double)(support.stop - support.start);
    if (axis->normalised) {
        const Span lobe = within_widths(axis, place, 1);
        const double total = sum_of_piece(axis, place, support.start, lobe.start)
                             + sum_of_piece(axis, place, lobe.start, place.whole + 1)
                             + sum_of_piece(axis, place, place.whole + 1, lobe.stop)
                             + sum_of_piece(axis, place, lobe.stop, support.stop);
        if (total != 0) footprint.gain /= total;
    }
    return footprint;
}

/* The weight of one of a result's taps. */
FORMULA double weight_of(const Scaling *axis, const Footprint *footprint, long long pixel) {
    if (axis->filter != LINEAR && axis->filter != CUBIC) return footprint->gain;
    Span taps = {pixel, pixel + 1};
    if (!axis->normalised && pixel == 0) taps.start = footprint->support.start;
    if (!axis->normalised && pixel == axis->pixels - 1) taps.stop = footprint->support.stop;
    const Place place = footprint->place;
    double weight = 0;
    for (long long tap = taps.start; tap < taps.stop; tap++)
        weight += filter_at(axis, distance_to(axis, place, (double)(tap - place.whole)));
    return weight * footprint->gain;
}
