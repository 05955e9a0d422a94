/* Masks as vectors of all-ones and all-zeros lanes, for instruction sets with no mask registers. */
#ifndef OPDECK_SIMD_LANE_MASKS_H
#define OPDECK_SIMD_LANE_MASKS_H

#include "types.h"

typedef ivec mask;
PRIMITIVE mask equal(vec a, vec b) { return (mask)(a == b); }
PRIMITIVE mask at_least(vec a, vec b) { return (mask)(a >= b); }
PRIMITIVE mask is_nan(vec a) { return (mask)(a != a); }
PRIMITIVE mask within(ivec a, ivec limit) { return (mask)((a >= 0) & (a < limit)); }
PRIMITIVE mask both(mask a, mask b) { return a & b; }
PRIMITIVE mask either(mask a, mask b) { return a | b; }
PRIMITIVE ivec choose_lane(mask m, ivec yes, ivec no) { return (m & yes) | (~m & no); }
PRIMITIVE vec choose(mask m, vec yes, vec no) { return (vec)choose_lane(m, (ivec)yes, (ivec)no); }

#endif
