/* The thread pool behind `run_tasks`, which is the only parallel loop.
 *
 * A loop's items are cut into ranges. The caller posts the loop and takes ranges from its counter,
 * and so does any worker that turns up in time. The caller then waits only for the ranges that are
 * in progress. So a worker that is asleep, has lost its core or never started costs nothing but its
 * help, and any number of callers can share the pool.
 *
 * The counter only says that a range is left. A thread takes it from a share of its own while that
 * lasts, so from one loop to the next it meets the same part of the data, which its cache holds.
 */
#ifndef OPDECK_THREAD_POOL_H
#define OPDECK_THREAD_POOL_H

#include <fenv.h>

#include "abi.h"
#include "interruption.h"
#include "threads.h"

enum {
    RANGES_PER_THREAD = 8, /* Enough that a thread which is held up leaves its share to others. */
    MOST_SHARES = 64,      /* Further threads go halves with others. */
    FIRST_PIECES = 1024,   /* A thread times this part of the items, to size its later pieces. */
    LOCK_ATTEMPTS = 200,
};
#define PIECE_TIME (50 * MILLISECOND)   /* How long a thread goes without asking whether to stop. */
#define WORKER_SPIN (200 * MICROSECOND) /* Covers the Python between one call and the next. */
#define LEAST_CALLER_SPIN (20 * MICROSECOND)
#define MOST_CALLER_SPIN (2 * MILLISECOND)

typedef struct Loop {
    Task task;
    const void *job;
    Py_ssize_t items;
    int threads;   /* at most, the caller included */
    char *scratch; /* `scratch_step` bytes for each of them */
    size_t scratch_step;
    Interruption *interruption;

    Py_ssize_t ranges;
    fenv_t rounding;        /* The caller's, which flushing subnormals to zero is part of. */
    int joined;             /* Threads so far. The pool's lock guards this, */
    struct Loop *next;      /* and this. */
    atomic_llong taken;     /* ranges */
    atomic_int in_progress; /* Workers that are in a range. The loop must outlive them. */
    int shares;             /* of neighbouring ranges */
    atomic_int claimed[MOST_SHARES]; /* The first range of each share that nobody has. */
} Loop;

static struct {
    Lock lock;
    Condition loop_posted, worker_left;
    Loop *loops;
    int workers, spinning;
    atomic_uint posts;
    atomic_int sleeping_callers;
    unsigned generation; /* Each forked child has a new one. */
} pool;

/* Also in a forked child, which has none of its parent's workers and starts its own. */
static void reset_pool(void) {
    init_lock(&pool.lock);
    init_condition(&pool.loop_posted);
    init_condition(&pool.worker_left);
    pool.loops = NULL;
    pool.workers = pool.spinning = 0;
    atomic_store(&pool.sleeping_callers, 0);
    pool.generation++;
}

/* Returns 0, or an error number. */
static int create_pool(void) {
    reset_pool();
    return call_in_children(reset_pool);
}

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* The lock is held for far less time than it takes to sleep and wake. */
static void lock_pool(void) {
    for (int attempt = 0; attempt < LOCK_ATTEMPTS; attempt++, relax())
        if (try_lock(&pool.lock)) return;
    lock(&pool.lock);
}

static void unlock_pool(void) { unlock(&pool.lock); }

/* Ranges */

static Py_ssize_t range_start(const Loop *loop, Py_ssize_t range) {
    const Py_ssize_t longer = loop->items % loop->ranges;
    return range * (loop->items / loop->ranges) + (range < longer ? range : longer);
}

static int share_start(const Loop *loop, int share) { return share * loop->ranges / loop->shares; }

/* Whether a range is left. If so, the thread must claim one. */
static int take_range(Loop *loop) { return atomic_fetch_add(&loop->taken, 1) < loop->ranges; }

/* Returns a range of `share`, which moves on when it has none. */
static int claim_range(Loop *loop, int *share) {
    for (;; *share = (*share + 1) % loop->shares) {
        const int end = share_start(loop, *share + 1);
        if (atomic_load(&loop->claimed[*share]) >= end) continue;
        const int range = atomic_fetch_add(&loop->claimed[*share], 1);
        if (range < end) return range;
    }
}

/* Runs the range that the thread has taken, and then any others that are left, in pieces short
 * enough to stop soon. Returns the time that the last range took. */
static long long run_ranges(Loop *loop, int thread, int share) {
    char *scratch = loop->scratch + thread * loop->scratch_step;
    double piece = 1 + loop->items / FIRST_PIECES;
    long long time = now(), range_time = 0;
    do {
        const Py_ssize_t range = claim_range(loop, &share), end = range_start(loop, range + 1);
        range_time = 0;
        for (Py_ssize_t first = range_start(loop, range), last; first < end; first = last) {
            if (is_stopped_at(loop->interruption, time)) return 0;
            last = piece < end - first ? first + (Py_ssize_t)piece : end;
            loop->task(loop->job, first, last, scratch);
            const long long elapsed = now() - time;
            piece = 1 + (double)(last - first) * PIECE_TIME / (elapsed + 1);
            time += elapsed, range_time += elapsed;
        }
    } while (take_range(loop));
    return range_time;
}

/* Workers */

/* With the lock held. Takes a range of a loop that can use another thread, if there is one. */
static Loop *join_loop(int *thread) {
    for (Loop *loop = pool.loops; loop; loop = loop->next) {
        if (loop->joined == loop->threads || !take_range(loop)) continue;
        *thread = loop->joined++;
        atomic_fetch_add(&loop->in_progress, 1);
        return loop;
    }
    return NULL;
}

static void leave_loop(Loop *loop) {
    if (atomic_fetch_sub(&loop->in_progress, 1) > 1 || !atomic_load(&pool.sleeping_callers)) return;
    lock_pool();
    wake_all(&pool.worker_left);
    unlock_pool();
}

/* With the lock held, which it gives up meanwhile. A worker spins by yielding: if its core is
 * wanted, it then loses it here, where nobody waits for it, and not in the middle of a range. */
static void await_post(void) {
    const unsigned seen = atomic_load(&pool.posts);
    pool.spinning++;
    unlock_pool();
    const long long deadline = now() + WORKER_SPIN;
    while (atomic_load(&pool.posts) == seen && now() < deadline) yield_core();
    lock_pool();
    pool.spinning--;
    if (atomic_load(&pool.posts) == seen) wait_for(&pool.loop_posted, &pool.lock);
}

/* Workers are numbered from 1. */
static void work(int number) {
    for (;;) {
        int thread;
        Loop *loop;
        lock_pool();
        while (!(loop = join_loop(&thread))) await_post();
        unlock_pool();
        fesetenv(&loop->rounding);
        run_ranges(loop, thread, number % loop->shares);
        leave_loop(loop);
    }
}

/* With the lock held. A thread that cannot start only means fewer threads. */
static void start_workers(int wanted) {
    while (pool.workers < wanted && start_thread(pool.workers + 1)) pool.workers++;
}

/* Callers */

static void post(Loop *loop) {
    const int wanted = loop->threads - 1;
    fegetenv(&loop->rounding);
    lock_pool();
    start_workers(wanted);
    loop->next = pool.loops;
    pool.loops = loop;
    atomic_fetch_add(&pool.posts, 1);
    const int missing = wanted - pool.spinning, wants_all = wanted >= pool.workers;
    unlock_pool();
    if (missing > 0 && wants_all) wake_all(&pool.loop_posted);
    else for (int i = 0; i < missing; i++) wake_one(&pool.loop_posted);
}

static void withdraw(Loop *loop) {
    lock_pool();
    Loop **link = &pool.loops;
    while (*link != loop) link = &(*link)->next;
    *link = loop->next;
    unlock_pool();
}

static void sleep_until_a_worker_leaves(Loop *loop) {
    lock_pool();
    atomic_fetch_add(&pool.sleeping_callers, 1);
    if (atomic_load(&loop->in_progress)) wait_at_most(&pool.worker_left, &pool.lock, PIECE_TIME);
    atomic_fetch_sub(&pool.sleeping_callers, 1);
    unlock_pool();
}

/* Runs a loop whose first seven fields are set. If a signal's handler forks meanwhile, the child
 * must stop the call, and then has no workers to wait for. */
static void run_loop(Loop *loop) {
    const Py_ssize_t most = loop->threads == 1 ? 1 : loop->threads * RANGES_PER_THREAD;
    const unsigned generation = pool.generation;
    loop->ranges = loop->items < most ? loop->items : most;
    loop->shares = loop->threads < MOST_SHARES ? loop->threads : MOST_SHARES;
    for (int share = 0; share < loop->shares; share++)
        atomic_init(&loop->claimed[share], share_start(loop, share));
    loop->joined = 1;
    atomic_init(&loop->taken, 1);
    atomic_init(&loop->in_progress, 0);
    if (loop->threads > 1) post(loop);
    const long long range_time = run_ranges(loop, 0, 0);
    if (loop->threads == 1 || pool.generation != generation) return;
    withdraw(loop);

    /* A worker that is running needs about as long as a range takes. One that takes longer has
     * probably lost its core, and can have the caller's. */
    const long long spin = LEAST_CALLER_SPIN + 2 * range_time;
    const long long deadline = now() + (spin < MOST_CALLER_SPIN ? spin : MOST_CALLER_SPIN);
    while (atomic_load(&loop->in_progress) && now() < deadline) relax();
    while (atomic_load(&loop->in_progress) && pool.generation == generation) {
        sleep_until_a_worker_leaves(loop);
        is_stopped(loop->interruption);
    }
}

#endif
