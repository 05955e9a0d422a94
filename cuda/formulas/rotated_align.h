/* Where a rotated box is sampled, for the CPU and the GPU.
 *
 * Positions are doubles, in the reference's order of operations, so that every back end agrees on
 * every sample. The ranges here only spare a kernel the samples that are far from a window: they
 * err on the wide side, and `in_window` has the last word.
 *
 * This is in the common subset of C and C++.
 */

#define ROUNDING_SLACK 0x1p-20 /* pixels; far more than a position below 2^26 can be off by */

typedef struct {
    double low, high;
} Interval;

typedef struct {
    Interval x, y;
} Window;

typedef struct {
    long long first, stop;
} SampleRange;

/* Offsets are from the box's centre. Samples are counted through all the bins. */
typedef struct {
    double start, width, step; /* The width is a bin's, and the step a cell's. */
    double density;            /* 1 / step, or 0 if the cells as good as coincide */
    long long bins, cells;     /* The cells are one bin's. */
} RotatedSide;

typedef struct {
    double x, y, cosine, sine;
    RotatedSide down, across;
} RotatedBox;

FORMULA double clamped(double value, double low, double high) {
    value = value > low ? value : low;
    return value < high ? value : high;
}

/* Taylor's series about the nearest right angle. The libraries' functions round differently. */
FORMULA void set_angle(RotatedBox *box, double degrees) {
    degrees = fmod(degrees, 360.0);
    const double quarters = rint(degrees / 90);
    const double radians = (degrees - 90 * quarters) * (3.141592653589793 / 180);
    double cosine = 1, sine = 1;
    UNROLLED for (int n = 18; n > 0; n -= 2) {
        cosine = 1 - radians * radians * (1.0 / (n * (n - 1))) * cosine;
        sine = 1 - radians * radians * (1.0 / (n * (n + 1))) * sine;
    }
    sine *= radians;
    const int turns = (int)quarters;
    const double sign = turns & 2 ? -1 : 1;
    box->cosine = sign * (turns & 1 ? -sine : cosine);
    box->sine = sign * (turns & 1 ? cosine : sine);
}

/* A `ratio` of 0 is adaptive. */
FORMULA RotatedSide rotated_side(double length, long long bins, long long ratio) {
    const double width = length / bins;
    const long long cells = ratio ? ratio : width > 0 ? (long long)ceil(width) : 0;
    const double step = width / (cells ? cells : 1);
    const RotatedSide side = {-length / 2, width, step, fabs(step) > 0x1p-100 ? 1 / step : 0,
                              bins,        cells};
    return side;
}

/* Whether the op's checks would let a box through. All but its angle have been scaled. */
FORMULA int is_sound_box(double x, double y, double width, double height, double degrees) {
    return fabs(x) <= 0x1p24 && fabs(y) <= 0x1p24 && fabs(width) <= 0x1p24 &&
           fabs(height) <= 0x1p24 && degrees - degrees == 0;
}

FORMULA void set_centre(RotatedBox *box, double x, double y) { box->x = x - 0.5, box->y = y - 0.5; }

FORMULA double cell_offset(const RotatedSide *side, long long bin, long long cell) {
    return (side->start + bin * side->width) + (cell + 0.5) * side->step;
}

FORMULA double sample_x(const RotatedBox *box, double u, double v) {
    return (box->x + v * box->sine) + u * box->cosine;
}

FORMULA double sample_y(const RotatedBox *box, double u, double v) {
    return (box->y + v * box->cosine) - u * box->sine;
}

/* The positions from which a block of pixels can be read. For the whole map, those on it. */
FORMULA Window window_around(double top, double left, double rows, double columns) {
    const Window window = {{left - 1, left + columns}, {top - 1, top + rows}};
    return window;
}

FORMULA int in_window(const Window *window, double x, double y) {
    return (x >= window->x.low) & (x <= window->x.high) & (y >= window->y.low) &
           (y <= window->y.high);
}

/* The offsets from the box's centre that a window covers, along the direction (dx, dy). */
FORMULA Interval projection(const RotatedBox *box, const Window *window, double dx, double dy) {
    const double width = (window->x.high - window->x.low) / 2;
    const double height = (window->y.high - window->y.low) / 2;
    const double middle =
        (window->x.low + width - box->x) * dx + (window->y.low + height - box->y) * dy;
    const double radius = width * fabs(dx) + height * fabs(dy);
    const Interval offsets = {middle - radius, middle + radius};
    return offsets;
}

/* Narrows `range` to the t for which origin + t * slope is within `bounds`. */
FORMULA Interval narrowed(Interval range, double origin, double slope, Interval bounds) {
    const double low = bounds.low - ROUNDING_SLACK - origin;
    const double high = bounds.high + ROUNDING_SLACK - origin;
    const Interval nothing = {0x1p60, -0x1p60};
    if (slope == 0) return low <= 0 && high >= 0 ? range : nothing;
    const double first = (slope > 0 ? low : high) / slope, last = (slope > 0 ? high : low) / slope;
    range.low = first > range.low ? first : range.low;
    range.high = last < range.high ? last : range.high;
    return range.low <= range.high ? range : nothing;
}

FORMULA SampleRange samples_within(const RotatedSide *side, Interval offsets) {
    const double count = (double)(side->bins * side->cells);
    const double low = (offsets.low - ROUNDING_SLACK - side->start) * side->density - 0.5;
    const double high = (offsets.high + ROUNDING_SLACK - side->start) * side->density - 0.5;
    SampleRange range = {0, side->bins * side->cells};
    if (side->density == 0) return range;
    range.first = (long long)ceil(clamped(side->density > 0 ? low : high, 0, count));
    range.stop = (long long)floor(clamped(side->density > 0 ? high : low, -1, count - 1)) + 1;
    return range;
}

/* The rows of samples that can meet a window, and the columns. */
FORMULA SampleRange rows_near(const RotatedBox *box, const Window *window) {
    return samples_within(&box->down, projection(box, window, box->sine, box->cosine));
}

FORMULA SampleRange columns_near(const RotatedBox *box, const Window *window) {
    return samples_within(&box->across, projection(box, window, box->cosine, -box->sine));
}

/* The samples that can lie in a window, in the row whose offset is `v`. */
FORMULA SampleRange columns_in_row(const RotatedBox *box, const Window *window, double v) {
    Interval offsets = {-0x1p60, 0x1p60};
    offsets = narrowed(offsets, sample_x(box, 0, v), box->cosine, window->x);
    offsets = narrowed(offsets, sample_y(box, 0, v), -box->sine, window->y);
    return samples_within(&box->across, offsets);
}

/* Those of some samples that belong to one bin, as its cells. */
FORMULA SampleRange cells_of(const RotatedSide *side, long long bin, SampleRange samples) {
    const long long first = samples.first - bin * side->cells;
    const long long stop = samples.stop - bin * side->cells;
    const SampleRange cells = {first > 0 ? first : 0, stop < side->cells ? stop : side->cells};
    return cells;
}

/* The pixels along one of the map's axes that samples at some positions can read. */
FORMULA SampleRange pixels_read(Interval positions, long long size) {
    const double low = positions.low - ROUNDING_SLACK, high = positions.high + ROUNDING_SLACK;
    SampleRange pixels = {0, 0};
    if (size == 0 || low > high || high < -1 || low > size) return pixels;
    pixels.first = (long long)clamped(low, 0, size - 1.0);
    pixels.stop = (long long)clamped(high + 2, 1, (double)size);
    return pixels;
}

/* The least upright rectangle that holds a box. */
FORMULA Window bounds_of(const RotatedBox *box) {
    const double u = box->across.start, v = box->down.start;
    const double x = fabs(u * box->cosine) + fabs(v * box->sine);
    const double y = fabs(u * box->sine) + fabs(v * box->cosine);
    const Window bounds = {{box->x - x, box->x + x}, {box->y - y, box->y + y}};
    return bounds;
}
