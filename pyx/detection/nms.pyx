"""Non-maximum suppression, in the order of the tree's places rather than by score.

A box's rivals are those whose IoU with it is above the threshold. It is kept if all its better
rivals are dropped, and it then drops the others. Otherwise the best of them is settled first, as in
the nearest-neighbour chain algorithm. That takes a few searches for each box that is kept,
stays in one part of the tree, and so in the cache, and leaves only the kept boxes to be sorted.

Threads share the fates. Only a box's one true fate is ever written, so a race can repeat a search
but cannot change the result.
"""

# dtypes: float64

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from common.indices cimport indices_of
from common.parallel cimport allocate, run_tasks, should_stop
from detection.boxes cimport (
    CUBOID, RECTANGLE, ROTATED, Box, Floats, box_at, boxes_at, floats_of, iou_of, lowest_set,
    set_lanes
)
from detection.ranking cimport list_best, outranks, radix_sort, rank_of
from detection.tree cimport (
    LEAVES_BETWEEN_QUESTIONS, Search, Span, Tree, build_tree, find_leaves, search_bytes, search_in
)
from runtime.abi cimport AnyArray, Call, IndexArray
from simd.vector cimport LANES, at_least, real, splat, vec


cdef extern from * nogil:
    """
    #define fate_at(fates, place) __atomic_load_n((fates) + (place), __ATOMIC_RELAXED)
    #define set_fate(fates, place, fate) __atomic_store_n((fates) + (place), fate, __ATOMIC_RELAXED)
    """
    char fate_at(const char* fates, Py_ssize_t place)
    void set_fate(char* fates, Py_ssize_t place, char fate)

cdef enum:
    OPEN, KEPT, DROPPED

cdef enum:
    GROWTH = 4  # Of the number of candidates, each time that too few of them are kept.
    BOXES_PER_THREAD = 128  # Searches for so many take about as long as waking a thread.


cdef struct Job:
    Call* call
    Tree tree
    Floats scores
    char* fates  # by place
    real threshold


cdef struct Rivals:  # Those in one leaf.
    uint32_t first
    uint32_t bits  # from `first` on


cdef inline Py_ssize_t find_rivals(
    const Job* job, Search search, Py_ssize_t place, Rivals* rivals, Py_ssize_t* work, int shape
) noexcept nogil:
    """List the leaves that have a box's rivals, and return how many. `work` counts those tried."""
    cdef Box box = box_at(job.tree.table, place, shape)
    cdef Py_ssize_t leaves = find_leaves(&job.tree, search, place, box, job.threshold, shape)
    cdef Py_ssize_t found = 0, leaf, done
    cdef vec threshold = splat(job.threshold), iou
    cdef Span span
    cdef uint64_t bits
    for leaf in range(leaves):
        span, bits = search.leaves[leaf], 0
        for done from 0 <= done < span.count by LANES:
            iou = iou_of(box, boxes_at(job.tree.table, span.first + done, shape), shape)
            bits |= <uint64_t>set_lanes(at_least(threshold, iou)) << done
        bits |= <uint64_t>1 << min(<size_t>(place - span.first), <size_t>span.count)  # Itself.
        bits = ~bits & ((<uint64_t>1 << span.count) - 1)
        rivals[found] = Rivals(span.first, bits)
        found += bits != 0
    work[0] += leaves + 1
    return found


cdef inline Py_ssize_t best_left(
    const Job* job, const Rivals* rivals, Py_ssize_t count, Py_ssize_t best
) noexcept nogil:
    """Return the place of the best among a box and its rivals that are not dropped."""
    cdef const uint32_t* numbers = job.tree.numbers
    cdef Py_ssize_t leaf, place
    cdef uint32_t bits
    for leaf in range(count):
        bits = rivals[leaf].bits
        while bits:
            place = rivals[leaf].first + lowest_set(bits)
            bits &= bits - 1
            if fate_at(job.fates, place) != DROPPED and outranks(
                rank_of(job.scores, numbers[place]), rank_of(job.scores, numbers[best])
            ):
                best = place
    return best


cdef inline void drop(char* fates, const Rivals* rivals, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t leaf
    cdef uint32_t bits
    for leaf in range(count):
        bits = rivals[leaf].bits
        while bits:
            set_fate(fates, rivals[leaf].first + lowest_set(bits), DROPPED)
            bits &= bits - 1


cdef inline Py_ssize_t longest_chain(const Tree* tree) noexcept nogil:
    return tree.count // 8 + 16


cdef inline Py_ssize_t thin_out(uint32_t* chain, Py_ssize_t length) noexcept nogil:
    """Forget every other link of a full chain. Those are found again on the way back."""
    cdef Py_ssize_t link
    for link in range(length // 2):
        chain[link] = chain[2 * link]
    return length // 2


cdef inline void settle(
    const Job* job, Py_ssize_t first, Py_ssize_t last, char* scratch, int shape
) noexcept nogil:
    cdef Search search = search_in(&job.tree, scratch)
    cdef Rivals* rivals = <Rivals*>(scratch + search_bytes(&job.tree))
    cdef uint32_t* chain = <uint32_t*>(rivals + job.tree.leaves)
    cdef Py_ssize_t start, length, place, found, best, work = 0
    for start in range(first, last):
        chain[0], length = start, 1
        while length:
            place = chain[length - 1]
            if fate_at(job.fates, place) != OPEN:
                length -= 1
                continue
            if work > LEAVES_BETWEEN_QUESTIONS:
                if should_stop(job.call):
                    return
                work = 0
            found = find_rivals(job, search, place, rivals, &work, shape)
            best = best_left(job, rivals, found, place)
            if best != place and fate_at(job.fates, best) == KEPT:
                # Where areas underflow, a box can find a rival that did not find it.
                set_fate(job.fates, place, DROPPED)
            elif best != place:
                if length == longest_chain(&job.tree):
                    length = thin_out(chain, length)
                chain[length] = best
                length += 1
            else:
                drop(job.fates, rivals, found)
                set_fate(job.fates, place, KEPT)
                length -= 1


cdef void settle_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one place."""
    cdef Job job = (<const Job*>shared)[0]
    if job.tree.shape == RECTANGLE:
        settle(&job, first, last, scratch, RECTANGLE)
    elif job.tree.shape == CUBOID:
        settle(&job, first, last, scratch, CUBOID)
    else:
        settle(&job, first, last, scratch, ROTATED)


cdef Py_ssize_t rank_kept(const Job* job, Py_ssize_t total, char* flags) noexcept nogil:
    """Leave the kept boxes in the tree's numbers, the best first, and return how many there are.
    That uses up the tree. `flags` has room for all `total` boxes, and a word more."""
    cdef uint32_t* numbers = job.tree.numbers
    cdef uint64_t* keys = <uint64_t*>job.tree.table.data
    cdef Py_ssize_t count = 0, first, i
    cdef uint64_t word
    memset(flags, 0, total + sizeof(word))
    for i in range(job.tree.count):
        flags[numbers[i]] = job.fates[i] != DROPPED
    for first from 0 <= first < total by sizeof(word):  # In order, since the sort is stable.
        memcpy(&word, flags + first, sizeof(word))
        if word:
            for i in range(first, min(first + <Py_ssize_t>sizeof(word), total)):
                numbers[count] = i
                count += flags[i]
    for i in range(count):
        keys[i] = rank_of(job.scores, numbers[i]).key
    radix_sort(numbers, keys, count)
    return count


cdef public void nms(
    Call* call,
    AnyArray boxes,  # in: (total, the format's columns), of float32 or float64
    AnyArray scores,  # in: (total,), likewise
    IndexArray groups,  # in: (total,), or None
    int64_t* kept,  # out: (total + 1,): how many are kept, and then their numbers; not shared
    int format,
    double threshold,
    Py_ssize_t most,  # from 1 to `total`, which is below 2^32
    int threads,
) noexcept nogil:
    """Worse boxes never change the fate of better ones, so the best few may be enough."""
    cdef Py_ssize_t total = scores.size, wanted = 2 * most + 16, count = 0, i
    cdef Job job
    cdef Tree* tree = &job.tree
    job.call, job.scores, job.threshold = call, floats_of(scores), threshold
    tree.numbers, tree.count = <uint32_t*>allocate(call, 5.0 * total), 0
    if tree.numbers == NULL:
        return
    job.fates = <char*>(tree.numbers + total)
    while count < most and tree.count < total:
        tree.count = list_best(job.scores, total, wanted, tree.numbers)
        wanted = GROWTH * max(wanted, tree.count)
        if not tree.count:  # Another thread has changed the scores.
            continue
        if not build_tree(
            call, tree, floats_of(boxes), format, indices_of(groups), <real*>kept, threads
        ):
            return
        memset(job.fates, OPEN, tree.count)
        if threshold < 1:  # No IoU is above 1, but a search could not rule that out.
            run_tasks(
                call, settle_task, &job, tree.count,
                min(threads, tree.count // BOXES_PER_THREAD + 1),
                search_bytes(tree) + tree.leaves * sizeof(Rivals) + 4.0 * longest_chain(tree),
            )
        if should_stop(call):
            return
        count = rank_kept(&job, total, <char*>kept)
    kept[0] = min(count, most)
    for i in range(kept[0]):
        kept[1 + i] = tree.numbers[i]
