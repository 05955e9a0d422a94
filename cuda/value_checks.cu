// Looks for any value that an op's `check_values` would refuse. It says only that there is one: the
// host then runs that function, for its message.

#include "common/floats.cuh"
#include "common/indices.cuh"

constexpr int MOST_RULES = 4;
constexpr int MOST_SCALES = 6;

enum RuleKind : index_t {
    BELOW,            // Each index is `ignored`, or else from 0 to `count` - 1 and not `forbidden`.
    BELOW_IN_LENGTH,  // Likewise, in each row of `width` up to its length in `lengths`.
    BELOW_IN_KEPT_ROWS,  // Likewise, but `ignored` excuses a row of `width` by starting it.
    RISING,              // As BELOW, and none is less than the one before.
    TOTAL,               // As BELOW, and they add up to `count` - 1.
    BOUNDED,             // Each float times its column's scale is at most `limit` in size.
    UNIT,                // Each float is 1 or -1.
    UNIT_INTEGER         // Each signed integer is.
};

struct Rule {
    index_t kind, size;
    index_t type;  // A FloatType, or the bytes in an integer.
    index_t count, ignores, ignored, forbidden, width, wide_lengths;
    index_t scale_count;  // The scales repeat after so many values.
    double scales[MOST_SCALES];
    double limit;
};

struct Rules {
    Rule each[MOST_RULES];
};

__device__ inline index_t load_integer(const void* values, index_t bytes, index_t i) {
    if (bytes == 1) return static_cast<const signed char*>(values)[i];
    if (bytes == 2) return static_cast<const short*>(values)[i];
    return load_index(values, bytes == 8, i);
}

// Indexing the scales by a variable would move the rules to local memory.
__device__ inline double scale_at(const Rule& rule, index_t i) {
    const index_t column = i % rule.scale_count;
    double scale = rule.scales[0];
#pragma unroll
    for (int n = 1; n < MOST_SCALES; n++) scale = n == column ? rule.scales[n] : scale;
    return scale;
}

__device__ inline bool breaks(const Rule& rule, const void* values, const void* lengths,
                              index_t i) {
    if (rule.kind == BOUNDED || rule.kind == UNIT) {
        const double size = fabs(load_as_double(values, rule.type, i));
        return rule.kind == UNIT ? size != 1 : !(size * scale_at(rule, i) <= rule.limit);
    }
    const index_t value = load_integer(values, rule.type, i);
    if (rule.kind == UNIT_INTEGER) return value != 1 && value != -1;
    if (rule.kind == RISING && i && value < load_integer(values, rule.type, i - 1)) return true;
    if (value >= 0 && value < rule.count && value != rule.forbidden) return false;
    if (rule.kind == BELOW_IN_LENGTH)
        return i % rule.width < load_index(lengths, rule.wide_lengths, i / rule.width);
    if (rule.kind == BELOW_IN_KEPT_ROWS && rule.ignores)
        return load_integer(values, rule.type, i - i % rule.width) != rule.ignored;
    return !(rule.ignores && value == rule.ignored);
}

__device__ inline bool is_broken(const Rule& rule, const void* values, const void* lengths) {
    bool broken = false;
    for (index_t i : grid_range(rule.size)) broken |= breaks(rule, values, lengths, i);
    if (rule.kind == TOTAL && blockIdx.x == 0) {
        unsigned long long total = 0;
        for (index_t i : thread_range(rule.size)) total += load_integer(values, rule.type, i);
        broken |= block_sum(total) != rule.count - 1;
    }
    return broken;
}

// A thread looks at the same place in each rule's array, and a block owns a byte of `alarms`. Only
// the last rule can have `lengths`.
__global__ void find_faults(const void* a, const void* b, const void* c, const void* d,
                            const void* lengths, Rules rules, unsigned char* alarms) {
    const void* const arrays[MOST_RULES] = {a, b, c, d};
    bool broken = false;
#pragma unroll
    for (int n = 0; n < MOST_RULES; n++) broken |= is_broken(rules.each[n], arrays[n], lengths);
    if (block_sum(int(broken)) && threadIdx.x == 0) alarms[blockIdx.x] = 1;
}
