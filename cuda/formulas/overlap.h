/* The overlap of two boxes, for the CPU and the GPU; see common/formulas.cuh.
 *
 * A box is read once, by `box_from`, into one of three shapes. One with no size, or with a size
 * that a real cannot hold, becomes all zeros, and so overlaps nothing.
 */

enum BoxFormat { CORNERS, CORNER_AND_SIDES, CENTRE_AND_SIDES, VOLUME_CORNERS, CENTRE_AND_ANGLE };
enum BoxShape { RECTANGLE, CUBOID, ROTATED };

/* An upright box has its ends on axis k in fields 2k and 2k + 1. A rotated one has these. */
enum { CENTRE_X, CENTRE_Y, HALF_WIDTH, HALF_HEIGHT, COSINE, SINE, BOX_FIELDS };
typedef struct {
    vec fields[BOX_FIELDS];
} Box;

FORMULA int shape_of(int format) {
    return format == VOLUME_CORNERS ? CUBOID : format == CENTRE_AND_ANGLE ? ROTATED : RECTANGLE;
}
FORMULA int columns_of(int shape) { return shape == CUBOID ? 6 : shape == ROTATED ? 5 : 4; }
FORMULA int axes_of(int shape) { return shape == CUBOID ? 3 : 2; }
FORMULA int fields_of(int shape) { return shape == RECTANGLE ? 4 : BOX_FIELDS; }

/* Both give 0 for NaN. */
FORMULA vec positive_part(vec x) { return greater_or_second(x, splat(0)); }
FORMULA vec ratio_of_sizes(vec shared, vec a, vec b) {
    return positive_part(shared / (a + b - shared));
}

FORMULA vec clamped(vec x, vec limit) {
    return lesser_or_second(greater_or_second(x, -limit), limit);
}

/* Its area, or its volume. */
FORMULA vec size_of(Box box, int shape) {
    if (shape == ROTATED) return 4 * box.fields[HALF_WIDTH] * box.fields[HALF_HEIGHT];
    const vec area = (box.fields[1] - box.fields[0]) * (box.fields[3] - box.fields[2]);
    return shape == CUBOID ? area * (box.fields[5] - box.fields[4]) : area;
}

/* Reading, which needs doubles */

/* For an x of less than 2^51 in size. */
FORMULA vec nearest_whole(vec x) { return x + splat(0x1.8p52) - splat(0x1.8p52); }

/* The remainder is exact, so an angle of any size keeps its meaning. */
FORMULA double bounded_degrees(double degrees) {
    return fabs(degrees) < 0x1p40 ? degrees : fmod(degrees, 360.0);
}

/* Quarter turns only exchange the sides, so they are exact, and at most 45 degrees are left. */
FORMULA Box rotated_box(vec x, vec y, vec width, vec height, vec degrees) {
    const vec quarters = nearest_whole(degrees * splat(1.0 / 90));
    const mask is_even = equal(quarters, 2 * nearest_whole(quarters / 2));
    const vec angle = (degrees - 90 * quarters) * splat(3.14159265358979323846 / 180);
    vec cosine = splat(1), sine = splat(1); /* By Taylor's series, the same on both devices. */
    UNROLLED for (int n = 16; n > 0; n -= 2) {
        cosine = 1 - cosine * (angle * angle * splat(1.0 / (n * (n - 1))));
        sine = 1 - sine * (angle * angle * splat(1.0 / (n * (n + 1))));
    }
    const vec along = choose(is_even, width, height), across = choose(is_even, height, width);
    const Box box = {{x, y, positive_part(along / 2), positive_part(across / 2), cosine,
                      sine * angle}};
    return box;
}

/* `given` has the format's columns, and any angle has been through `bounded_degrees`. */
FORMULA Box box_from(const vec *given, int format, int shape) {
    Box box = {{splat(0)}};
    if (shape == ROTATED) {
        box = rotated_box(given[0], given[1], given[2], given[3], given[4]);
    } else {
        UNROLLED for (int axis = 0; axis < axes_of(shape); axis++) {
            vec lower = given[axis], upper = given[axis + axes_of(shape)];
            if (format == CORNER_AND_SIDES) upper += lower;
            if (format == CENTRE_AND_SIDES) {
                const vec half = upper / 2;
                upper = lower + half, lower -= half;
            }
            box.fields[2 * axis] = lower;
            box.fields[2 * axis + 1] = greater_or_second(upper, lower);
        }
    }
    const vec size = size_of(box, shape);
    const mask has_size = both(at_least(size, splat(0x1p-1074)), equal(size - size, splat(0)));
    UNROLLED for (int field = 0; field < fields_of(shape); field++)
        box.fields[field] = choose(has_size, box.fields[field], splat(0));
    return box;
}

/* An upright box around it, which rounding never makes too small. */
FORMULA Box outline_of(Box box, int shape) {
    if (shape != ROTATED) return box;
    Box outline = {{splat(0)}};
    UNROLLED for (int axis = 0; axis < 2; axis++) {
        const vec centre = box.fields[CENTRE_X + axis];
        vec reach = box.fields[HALF_WIDTH + axis] * box.fields[COSINE] +
                    box.fields[HALF_HEIGHT - axis] * vec_abs(box.fields[SINE]);
        reach += (vec_abs(centre) + box.fields[HALF_WIDTH] + box.fields[HALF_HEIGHT]) *
                 splat(0x1p-48);
        outline.fields[2 * axis] = centre - reach, outline.fields[2 * axis + 1] = centre + reach;
    }
    return outline;
}

/* Intersections */

FORMULA vec shared_length(Box a, Box b, int axis) {
    return positive_part(lesser_or_second(a.fields[2 * axis + 1], b.fields[2 * axis + 1]) -
                         greater_or_second(a.fields[2 * axis], b.fields[2 * axis]));
}

FORMULA vec upright_intersection(Box a, Box b, int axes) {
    const vec area = shared_length(a, b, 0) * shared_length(a, b, 1);
    return axes == 3 ? area * shared_length(a, b, 2) : area;
}

/* The mean of x, clamped to `limit` in size, as x runs from one end to the other. */
FORMULA vec mean_clamped(vec from, vec to, vec limit) {
    const vec low = lesser_or_second(from, to), high = greater_or_second(from, to);
    const vec start = clamped(low, limit), inside = clamped(high, limit) - start;
    const vec below = lesser_or_second(high, -limit) - lesser_or_second(low, -limit);
    const vec above = greater_or_second(high, limit) - greater_or_second(low, limit);
    const vec mean = start + inside * ((inside / 2 + above) / (below + inside + above));
    return choose(equal(inside, splat(0)), start, mean);
}

/* The integral of x dy along an edge from (x, y) to `next_y`, with every point first clamped into
 * the rectangle of half sides (p, q). `slope` is dx / dy. */
FORMULA vec clamped_edge_integral(vec x, vec y, vec next_y, vec slope, vec p, vec q) {
    const vec from = clamped(y, q), to = clamped(next_y, q);
    const vec mean = mean_clamped(x + (from - y) * slope, x + (to - y) * slope, p);
    return choose(equal(from, to), splat(0), mean * (to - from));
}

/* In the frame of `a`, clamping the boundary of `b` into `a` gives a curve around just what they
 * share, whose area Green's theorem gives. That is continuous in every corner, so edges that
 * coincide or are parallel are no special case, as they are where polygons are clipped. */
FORMULA vec intersection_in_frame(Box a, Box b) {
    const vec p = a.fields[HALF_WIDTH], q = a.fields[HALF_HEIGHT];
    const vec w = b.fields[HALF_WIDTH], h = b.fields[HALF_HEIGHT];
    const vec dx = b.fields[CENTRE_X] - a.fields[CENTRE_X];
    const vec dy = b.fields[CENTRE_Y] - a.fields[CENTRE_Y];
    const vec x = dx * a.fields[COSINE] - dy * a.fields[SINE];
    const vec y = dx * a.fields[SINE] + dy * a.fields[COSINE];
    vec c = b.fields[COSINE] * a.fields[COSINE] + b.fields[SINE] * a.fields[SINE];
    vec s = b.fields[SINE] * a.fields[COSINE] - b.fields[COSINE] * a.fields[SINE];
    const mask parallel = at_least(splat(0x1p-500), vec_abs(s)); /* So that slopes stay finite. */
    c = choose(parallel, splat(1), c), s = choose(parallel, splat(0), s);

    /* A separating axis makes the result exactly 0, where the integrals would only cancel. */
    const vec abs_c = vec_abs(c), abs_s = vec_abs(s);
    const vec gap = greater_or_second(
        greater_or_second(vec_abs(x) - (p + w * abs_c + h * abs_s),
                          vec_abs(y) - (q + w * abs_s + h * abs_c)),
        greater_or_second(vec_abs(x * c - y * s) - (w + p * abs_c + q * abs_s),
                          vec_abs(x * s + y * c) - (h + p * abs_s + q * abs_c)));
    const mask meet = at_least(-gap, splat(0x1p-1074));
    if (!any_lane(meet)) return splat(0);

    const vec slopes[2] = {-c / s, s / c};
    vec area = splat(0);
    UNROLLED for (int edge = 0; edge < 4; edge++) {
        const vec u = edge == 1 || edge == 2 ? w : -w, v = edge < 2 ? -h : h;
        const vec next_u = edge < 2 ? w : -w, next_v = edge == 1 || edge == 2 ? h : -h;
        area += clamped_edge_integral(x + (u * c + v * s), y + (v * c - u * s),
                                      y + (next_v * c - next_u * s), slopes[edge % 2], p, q);
    }
    return choose(meet, positive_part(area), splat(0));
}

/* The pair is put in a fixed order, so that the bits do not depend on which box comes first. */
FORMULA vec rotated_intersection(Box a, Box b) {
    vec order = splat(0);
    UNROLLED for (int field = 0; field < BOX_FIELDS; field++)
        order = choose(equal(order, splat(0)), b.fields[field] - a.fields[field], order);
    const mask in_order = at_least(order, splat(0));
    Box first, second;
    UNROLLED for (int field = 0; field < BOX_FIELDS; field++) {
        first.fields[field] = choose(in_order, a.fields[field], b.fields[field]);
        second.fields[field] = choose(in_order, b.fields[field], a.fields[field]);
    }
    return lesser_or_second(intersection_in_frame(first, second),
                            lesser_or_second(size_of(a, ROTATED), size_of(b, ROTATED)));
}

/* The intersection over the union: from 0 to 1, and the same bits either way round. */
FORMULA vec iou_of(Box a, Box b, int shape) {
    const vec shared =
        shape == ROTATED ? rotated_intersection(a, b) : upright_intersection(a, b, axes_of(shape));
    return ratio_of_sizes(shared, size_of(a, shape), size_of(b, shape));
}

/* What soft NMS multiplies a score by. A `sigma` of 0 stands for the linear method. */
FORMULA vec decay_of(vec iou, real sigma, real threshold) {
    if (sigma > 0) return vec_exp(-(iou * iou) / splat(sigma));
    return choose(at_least(splat(threshold), iou), splat(1), 1 - iou);
}
