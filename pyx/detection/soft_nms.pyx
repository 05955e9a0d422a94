"""Soft non-maximum suppression. The tree finds the scores that a kept box lowers, and a tournament
among blocks of places finds the next best box."""

# dtypes: float64

from libc.math cimport INFINITY
from libc.stdint cimport UINT32_MAX, UINT64_MAX, int64_t, uint32_t

from common.indices cimport indices_of
from common.parallel cimport allocate, run_tasks, should_stop
from detection.boxes cimport (
    CUBOID, RECTANGLE, ROTATED, Box, Floats, box_at, boxes_at, decay_of, float_at, floats_of, iou_of
)
from detection.ranking cimport Rank, key_of_double, outranks
from detection.tree cimport (
    LEAVES_BETWEEN_QUESTIONS, Search, Span, Tree, build_tree, find_leaves, search_bytes, search_in
)
from runtime.abi cimport AnyArray, Call, IndexArray
from simd.vector cimport (
    LANES, any_lane, at_least, both, ceil_divide, choose, first_lanes, load_reals, mask, real,
    splat, store_reals, vec
)

cdef enum:
    BLOCK_BOXES = 16


cdef struct Leader:  # The best box that is left in some blocks.
    Rank rank
    uint32_t place


cdef struct Job:
    Tree tree
    Search search
    real* scores  # by place; minus infinity for a box that is taken
    char* taken  # by place
    Leader* leaders  # Entry k is the better of 2k and 2k + 1, and entry `blocks + b` block b's.
    Py_ssize_t blocks
    real sigma
    real iou_threshold
    real score_threshold
    bint can_rise  # As a negative score decays, or an infinite one to NaN, which ranks highest.
    Call* call
    int64_t* kept
    real* kept_scores
    Py_ssize_t most


cdef inline Leader leader_of(const Job* job, Py_ssize_t block) noexcept nogil:
    cdef Rank rank = Rank(UINT64_MAX, UINT32_MAX)
    cdef Leader best
    best.rank, best.place = rank, 0
    cdef Py_ssize_t first = block * BLOCK_BOXES, place
    for place in range(first, min(first + BLOCK_BOXES, job.tree.count)):
        rank = Rank(key_of_double(job.scores[place]), job.tree.numbers[place])
        if not job.taken[place] and outranks(rank, best.rank):
            best.rank, best.place = rank, place
    return best


cdef inline Leader winner_of(const Leader* leaders, Py_ssize_t match) noexcept nogil:
    return leaders[2 * match + outranks(leaders[2 * match + 1].rank, leaders[2 * match].rank)]


cdef void replay(const Job* job, Py_ssize_t block) noexcept nogil:
    """Find a block's leader again, and replay its matches for as long as their results change."""
    cdef Py_ssize_t entry = job.blocks + block
    cdef Leader* leaders = job.leaders
    cdef Leader winner = leader_of(job, block)
    while winner.rank.key != leaders[entry].rank.key or winner.place != leaders[entry].place:
        leaders[entry] = winner
        entry //= 2
        if not entry:
            return
        winner = winner_of(leaders, entry)


cdef inline bint decay_leaf(const Job* job, Box box, Span span, int shape) noexcept nogil:
    """Decay a leaf's scores by their overlaps with a box. Return whether any may have changed."""
    cdef vec least = splat(job.score_threshold), scores, iou, decayed
    cdef mask changing
    cdef bint changed = False
    cdef Py_ssize_t done
    for done from 0 <= done < span.count by LANES:
        scores = load_reals(job.scores + span.first + done)
        changing = both(first_lanes(span.count - done), at_least(scores, least))
        if not any_lane(changing):
            continue
        iou = iou_of(box, boxes_at(job.tree.table, span.first + done, shape), shape)
        decayed = scores * decay_of(iou, job.sigma, job.iou_threshold)
        store_reals(job.scores + span.first + done, choose(changing, decayed, scores))
        changed = True
    return changed


cdef inline Py_ssize_t decay_around(const Job* job, Py_ssize_t place, int shape) noexcept nogil:
    """Decay the scores of the boxes that one overlaps. Return how many leaves were tried."""
    cdef Box box = box_at(job.tree.table, place, shape)
    cdef real threshold = 0 if job.sigma else job.iou_threshold
    cdef Py_ssize_t leaves = find_leaves(&job.tree, job.search, place, box, threshold, shape)
    cdef Py_ssize_t leaf, block, stop
    cdef Leader leader
    cdef Span span
    for leaf in range(leaves):
        span = job.search.leaves[leaf]
        if not decay_leaf(job, box, span, shape):
            continue
        stop = ceil_divide(span.first + span.count, BLOCK_BOXES)
        for block in range(span.first // BLOCK_BOXES, stop):
            leader = job.leaders[job.blocks + block]
            if job.can_rise or key_of_double(job.scores[leader.place]) != leader.rank.key:
                replay(job, block)
    return leaves


cdef bint start_tournament(Call* call, Job* job, Floats scores) noexcept nogil:
    """Return false if the call was stopped."""
    cdef Py_ssize_t count = job.tree.count, i
    job.blocks = ceil_divide(count, BLOCK_BOXES)
    job.scores = <real*>allocate(call, (count + LANES) * (sizeof(real) + 1.0))
    job.leaders = <Leader*>allocate(call, 2.0 * job.blocks * sizeof(Leader))
    cdef char* memory = <char*>allocate(call, search_bytes(&job.tree))
    if job.scores == NULL or job.leaders == NULL or memory == NULL:
        return False
    job.taken, job.search = <char*>(job.scores + count + LANES), search_in(&job.tree, memory)
    job.can_rise = job.score_threshold < 0
    for i in range(count):
        job.scores[i], job.taken[i] = float_at(scores, job.tree.numbers[i]), False
        job.can_rise |= job.scores[i] == INFINITY
    store_reals(job.scores + count, splat(-INFINITY))
    for i in range(job.blocks):
        job.leaders[job.blocks + i] = leader_of(job, i)
    for i in range(job.blocks - 1, 0, -1):
        job.leaders[i] = winner_of(job.leaders, i)
    return True


cdef void select_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """Keep one box after another. It is a single task only so that the GIL is released."""
    cdef Job* job = <Job*>shared
    cdef Py_ssize_t count = 0, work = 0, place
    while count < min(job.most, job.tree.count):
        place = job.leaders[1].place
        if job.scores[place] < job.score_threshold:
            break
        job.kept[1 + count], job.kept_scores[count] = job.tree.numbers[place], job.scores[place]
        count += 1
        job.scores[place], job.taken[place] = -INFINITY, True
        replay(job, place // BLOCK_BOXES)
        if job.tree.shape == RECTANGLE:
            work += 1 + decay_around(job, place, RECTANGLE)
        elif job.tree.shape == CUBOID:
            work += 1 + decay_around(job, place, CUBOID)
        else:
            work += 1 + decay_around(job, place, ROTATED)
        if work > LEAVES_BETWEEN_QUESTIONS:
            if should_stop(job.call):
                return
            work = 0
    job.kept[0] = count


cdef public void soft_nms(
    Call* call,
    AnyArray boxes,  # in: (total, the format's columns), of float32 or float64
    AnyArray scores,  # in: (total,), likewise
    IndexArray groups,  # in: (total,), or None
    int64_t* kept,  # out: (total + 1,): how many are kept, and then their numbers; not shared
    real* kept_scores,  # out: (most,)
    int format,
    double sigma,  # 0 for the linear method
    double iou_threshold,
    double score_threshold,
    Py_ssize_t most,  # from 1 to `total`, which is below 2^32
) noexcept nogil:
    cdef Py_ssize_t number
    cdef Job job
    cdef Tree* tree = &job.tree
    job.sigma, job.iou_threshold, job.score_threshold = sigma, iou_threshold, score_threshold
    tree.numbers, tree.count, kept[0] = <uint32_t*>allocate(call, 4.0 * scores.size), 0, 0
    if tree.numbers == NULL:
        return
    for number in range(scores.size):
        tree.numbers[tree.count] = number
        tree.count += not float_at(floats_of(scores), number) < score_threshold
    if not (
        tree.count
        and build_tree(call, tree, floats_of(boxes), format, indices_of(groups), <real*>kept, 1)
        and start_tournament(call, &job, floats_of(scores))
    ):
        return
    job.call, job.kept, job.kept_scores, job.most = call, kept, kept_scores, most
    run_tasks(call, select_task, &job, 1, 1, 0)
