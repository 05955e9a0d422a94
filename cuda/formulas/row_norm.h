/* The step between a layer or RMS normalisation's sums and its results, for the CPU and the GPU;
 * see common/formulas.cuh. */

/* Takes a row's elements to mean 0 and variance 1. The zoom is a power of two, and is 1 unless the
 * row is so large or so small that a difference or the scale would not fit in a float. */
typedef struct {
    real zoom, centre, scale, shift;
} Standardiser;

/* The mean is `pivot + lead`, which has more digits than their sum. */
FORMULA Standardiser standardiser_of(double pivot, double lead, double variance, double eps) {
    const double scale = 1 / sqrt((variance < 0 ? 0 : variance) + eps), mean = pivot + lead;
    double zoom = 1, zoomed_scale = scale;
    if (sizeof(real) < sizeof(double)) {
        if (scale < 0x1p-100) zoom = 0x1p-64, zoomed_scale = scale * 0x1p64;
        if (scale > 0x1p100 && fabs(mean) < 0x1p60) zoom = 0x1p64, zoomed_scale = scale * 0x1p-64;
    }
    const real centre = (real)(mean * zoom);
    /* The shift makes up for the rounding of the mean. */
    const double lost = (centre - pivot * zoom) - lead * zoom;
    const Standardiser row = {(real)zoom, centre, (real)zoomed_scale, (real)(lost * zoomed_scale)};
    return row;
}

FORMULA vec standardised(Standardiser row, vec x) {
    vec centred = multiply_add(x, splat(row.zoom), splat(-row.centre));
    return multiply_add(centred, splat(row.scale), splat(row.shift));
}

/* The gradient of x, from `g`, that of its standardised value `unit`. `drift` is the row's mean of
 * g, or 0 if the row was not centred, and `tilt` is its mean of g * unit. */
FORMULA vec through_moments(Standardiser row, vec g, vec unit, real drift, real tilt) {
    return multiply_add(unit, splat(-tilt), g - drift) * row.scale * row.zoom;
}
