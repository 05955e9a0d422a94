/* The step between a normalisation's two passes over its data, for the CPU and the GPU.
 *
 * The first pass sums each channel. `settle` makes a group's statistics of those sums, and from
 * them each channel's coefficients. The second pass, forwards and backwards alike, is then
 *
 *     out = SLOPE * (x - CENTRE) + SHIFT + GAIN * dy.
 *
 * Forwards it has no dy, and backwards with the running statistics it has nothing else.
 * Sums are doubles, and are of x less the channel's pivot, so that the variance does not cancel.
 * The second pass runs in reals, except for a channel whose data is so large or so small that its
 * coefficients do not fit. That gets an infinite GAIN, and is left to `rescaled_in_doubles`.
 *
 * This is in the common subset of C and C++. It needs the types `stored` and `real`, `to_real`, and
 * `team_sum`, which adds a double over those who settle a group together.
 */

enum NormKind { GROUPS, RUNNING, BATCH, RENORMALISED }; /* where the statistics come from */
enum { X, X_SQUARED, DY, DY_X, SUMS };                  /* the rows of a table of sums */
enum { CENTRE, SLOPE, SHIFT, GAIN, COEFFICIENTS };
enum { DOUBLE_SLOPE = X, DOUBLE_GAIN = X_SQUARED }; /* the rows with such a channel's own */

typedef struct Norm {
    long long kind;       /* a NormKind */
    long long images;     /* that have statistics of their own; a whole batch is one */
    long long values;     /* that each channel has, in one of those images */
    long long pixels;     /* how many of them lie side by side: 1 if channels do */
    long long channels;   /* of an image */
    long long group_size; /* channels that share their statistics */
    long long updates;    /* whether the running statistics are updated */
    long long unbiased;   /* whether they get the unbiased variance */
    double eps, decay, rmax, dmax;
} Norm;

typedef struct {
    const stored *x, *dy, *gamma, *beta; /* All but x can be null. */
    real *running_mean, *running_var;
    double* sums;       /* (images, SUMS, pitch) */
    real* coefficients; /* (images, COEFFICIENTS, pitch) */
    long long pitch;
} Tables;

typedef struct {
    double mean, variance;
    double drift, tilt; /* the means of gamma * dy, and of that times x - mean */
} Moments;

/* The channel's first value, if that is finite. */
FORMULA real pivot_of(const Norm* norm, const stored* x, long long image, long long channel) {
    real first = to_real(x[image * norm->values * norm->channels + channel * norm->pixels]);
    return first - first == 0 ? first : 0;
}

FORMULA double gamma_of(const Tables* tables, long long channel) {
    return tables->gamma ? to_real(tables->gamma[channel]) : 1;
}

FORMULA double beta_of(const Tables* tables, long long channel) {
    return tables->beta ? to_real(tables->beta[channel]) : 0;
}

/* Whether a coefficient would overflow as a float, or lose digits as a subnormal one. */
FORMULA int is_past_float(double value) {
    const double size = fabs(value);
    return size > 0x1p127 || (size < 0x1p-126 && size > 0);
}

FORMULA double clipped(double value, double low, double high) {
    return value < low ? low : value > high ? high : value;
}

/* Here and in `settle`, a member of a team sees to every `team`th channel of the group. It leaves
 * DY_X taken about the group's mean. */
FORMULA Moments moments_of(const Norm* norm, const Tables* tables, long long image, long long group,
                           int member, int team) {
    const long long pitch = tables->pitch, first = group * norm->group_size + member;
    const long long last = (group + 1) * norm->group_size;
    const double count = norm->values, size = count * norm->group_size;
    double* sums = tables->sums + image * SUMS * pitch;

    double pivots = 0, rest = 0, squares = 0, drift = 0, tilt = 0;
    for (long long c = first; c < last; c += team)
        pivots += pivot_of(norm, tables->x, image, c), rest += sums[X * pitch + c];
    double mean = team_sum(pivots + rest / count) / norm->group_size;
    if (norm->kind == RUNNING && first < last) mean = tables->running_mean[group];
    for (long long c = first; c < last; c += team) {
        double gamma = gamma_of(tables, c), x = sums[X * pitch + c], dy = sums[DY * pitch + c];
        double lead = pivot_of(norm, tables->x, image, c) - mean;
        squares += sums[X_SQUARED * pitch + c] + lead * (2 * x + count * lead);
        sums[DY_X * pitch + c] += dy * lead;
        drift += gamma * dy, tilt += gamma * sums[DY_X * pitch + c];
    }
    Moments moments = {mean, team_sum(squares) / size, team_sum(drift) / size,
                       team_sum(tilt) / size};
    if (moments.variance < 0) moments.variance = 0;
    return moments;
}

FORMULA void track(const Norm* norm, const Tables* tables, long long channel, Moments batch) {
    const double count = norm->values, kept = norm->decay;
    const double correction = norm->unbiased && count > 1 ? count / (count - 1) : 1;
    real *mean = tables->running_mean + channel, *variance = tables->running_var + channel;
    *mean = (real)(kept * *mean + (1 - kept) * batch.mean);
    *variance = (real)(kept * *variance + (1 - kept) * batch.variance * correction);
}

/* Backwards, this leaves the image's shares of beta's and gamma's gradients in DY and DY_X. Where
 * there are running statistics, a group is one channel. */
FORMULA void settle(const Norm* norm, const Tables* tables, long long image, long long group,
                    int member, int team) {
    const Moments moments = moments_of(norm, tables, image, group, member, team);
    if (member >= norm->group_size) return;
    const double variance = norm->kind == RUNNING ? tables->running_var[group] : moments.variance;
    const double scale = 1 / sqrt(variance + norm->eps), mean = moments.mean;
    double r = 1, d = 0;
    if (norm->kind == RENORMALISED) {
        double running_scale = 1 / sqrt(tables->running_var[group] + norm->eps);
        r = clipped(running_scale / scale, 1 / norm->rmax, norm->rmax);
        d = clipped((mean - tables->running_mean[group]) * running_scale, -norm->dmax, norm->dmax);
    }
    if (norm->updates) track(norm, tables, group, moments);

    const long long pitch = tables->pitch, last = (group + 1) * norm->group_size;
    double* sums = tables->sums + image * SUMS * pitch;
    real* coefficients = tables->coefficients + image * COEFFICIENTS * pitch;
    const real centre = (real)mean;
    const int is_far = fabs(mean) >= 0x1p102; /* x - centre could overflow a float. */
    for (long long c = group * norm->group_size + member; c < last; c += team) {
        double gamma = gamma_of(tables, c), gain = r * scale * gamma;
        double slope = gain, shift = gamma * d + beta_of(tables, c);
        if (tables->dy) {
            /* In this order, since the cube of the scale can be past even a double. */
            slope = -r * scale * (scale * (scale * moments.tilt));
            shift = -r * scale * moments.drift;
            sums[DY_X * pitch + c] = r * scale * sums[DY_X * pitch + c] + d * sums[DY * pitch + c];
        }
        /* The shift makes up for the rounding of the mean. */
        if (centre != mean) shift += slope * (centre - mean);
        coefficients[CENTRE * pitch + c] = centre;
        coefficients[SLOPE * pitch + c] = (real)slope;
        coefficients[SHIFT * pitch + c] = (real)shift;
        coefficients[GAIN * pitch + c] = (real)gain;
        if (sizeof(real) == sizeof(double)) continue;
        if (is_far || is_past_float(slope) || is_past_float(gain)) {
            sums[DOUBLE_SLOPE * pitch + c] = slope, sums[DOUBLE_GAIN * pitch + c] = gain;
            coefficients[GAIN * pitch + c] = (real)0x1p128;
        }
    }
}

FORMULA int is_in_doubles(const Tables* tables, long long image, long long channel) {
    return sizeof(real) < sizeof(double) &&
           tables->coefficients[(image * COEFFICIENTS + GAIN) * tables->pitch + channel] > 0x1p127;
}

/* The second pass, for the element at offset `at`. */
FORMULA real rescaled_in_doubles(const Norm* norm, const Tables* tables, long long image,
                                 long long channel, long long at) {
    const long long pitch = tables->pitch;
    const double* sums = tables->sums + image * SUMS * pitch + channel;
    const real* own = tables->coefficients + image * COEFFICIENTS * pitch + channel;
    const double direct = tables->dy ? sums[DOUBLE_GAIN * pitch] * to_real(tables->dy[at]) : 0;
    if (tables->dy && norm->kind == RUNNING) return (real)direct;
    const double centred = (double)to_real(tables->x[at]) - own[CENTRE * pitch];
    return (real)(sums[DOUBLE_SLOPE * pitch] * centred + own[SHIFT * pitch] + direct);
}

/* A row of `settle`'s gradients, added over the images. `carried`, unless it is null, is a table of
 * sums for one image, without padding, that holds the total from one call to the next. */
FORMULA real gradient_of(const Norm* norm, const Tables* tables, double* carried, int row,
                         long long channel) {
    double total = carried ? carried[row * norm->channels + channel] : 0;
    for (long long image = 0; image < norm->images; image++)
        total += tables->sums[(image * SUMS + row) * tables->pitch + channel];
    if (carried) carried[row * norm->channels + channel] = total;
    return (real)total;
}
