# All that a plugin's CPU kernels may use, which docs/plugins.md describes. These names are
# released: one can be added, but none can go or change its meaning.

from common.parallel cimport defer_signals, run_tasks, should_stop
from runtime.abi cimport Array, Call, Numbers
from simd.maths cimport (
    vec_abs, vec_copysign, vec_exp, vec_expm1, vec_log, vec_log1p, vec_sigmoid, vec_sqrt, vec_tanh
)
from simd.storage cimport load, load_some, store, store_some, stored, to_real, to_stored
from simd.vector cimport (
    LANES, at_least, ceil_divide, choose, first_lanes, larger, largest_lane, load_reals_some, mask,
    multiply_add, real, splat, store_reals_some, sum_of_lanes, vec
)
