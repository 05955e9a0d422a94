// Runs a kernel's threads one at a time, and judges every load and store that they make.
//
// Kernels are compiled with -fsanitize=thread and some of UBSan's checks, but are linked to the
// hooks at the end of this file in place of those tools' run-times. A thread keeps a stack of its
// own only while it waits at a barrier.

#include "runtime.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <set>
#include <tuple>
#include <vector>

uint3 threadIdx, blockIdx, blockDim, gridDim;

extern "C" {
struct Buffer {
    char* start;
    size_t size, item_size;
    int argument;
    bool writable;
};
struct Outcome {
    char fault[256];
    bool used_atomics;
    size_t loads, sectors;  // by warps, of global memory; if asked for
};
}

namespace {

constexpr unsigned WARP = 32, MOST_THREADS = 1024;
constexpr size_t STACK_SIZE = 64 << 10, SECTOR = 32;
enum Order { FORWARDS, BACKWARDS, SHUFFLED };
enum Access { READ, WRITE, ATOMIC };

// Threads

struct Fiber {
    jmp_buf idle, waiting;
    char stack[STACK_SIZE];
};

struct Thread {
    enum { NEW, READY, AT_BARRIER, AT_WARP, DONE } state;
    int line;
    Fiber* fiber;
};

// When an access happened. `phase` counts the barriers and blocks of the launch, from 1.
struct Moment {
    unsigned phase, thread;
};

const Kernel* kernel;
void** arguments;
Outcome* outcome;
jmp_buf scheduler, escape;
std::vector<std::unique_ptr<Fiber>> fibers;
std::vector<Fiber*> free_fibers;
std::vector<unsigned> block_order, thread_order;
Thread threads[MOST_THREADS];
unsigned long long offers[MOST_THREADS], exchanged[MOST_THREADS];
unsigned phase, first_phase_of_block;

template <typename... Values> [[noreturn]] void fail(const char* format, Values... values) {
    const int used = snprintf(outcome->fault, sizeof outcome->fault,
                              "block %u, thread %u: ", blockIdx.x, threadIdx.x);
    snprintf(outcome->fault + used, sizeof outcome->fault - used, format, values...);
    _longjmp(escape, 1);
}

// A fiber is made with ucontext, but switched to with _longjmp, which makes no system call.
void fiber_main() {
    if (_setjmp(fibers.back()->idle)) {
        kernel->call(arguments);
        threads[threadIdx.x].state = Thread::DONE;
        free_fibers.push_back(threads[threadIdx.x].fiber);
    }
    _longjmp(scheduler, 1);
}

void add_fiber() {
    fibers.emplace_back(new Fiber);
    free_fibers.push_back(fibers.back().get());
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = fibers.back()->stack;
    context.uc_stack.ss_size = STACK_SIZE;
    makecontext(&context, fiber_main, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

void resume(unsigned number) {
    Thread& thread = threads[threadIdx.x = number];
    if (thread.state == Thread::NEW) {
        if (free_fibers.empty()) add_fiber();
        thread.fiber = free_fibers.back();
        free_fibers.pop_back();
    }
    if (!_setjmp(scheduler))
        _longjmp(thread.state == Thread::NEW ? thread.fiber->idle : thread.fiber->waiting, 1);
}

void wait(decltype(Thread::state) state, int line) {
    Thread& thread = threads[threadIdx.x];
    thread.state = state;
    thread.line = line;
    if (!_setjmp(thread.fiber->waiting)) _longjmp(scheduler, 1);
}

// If any of the threads [first, stop) waits in `state`, lets them all go on, as all must be there.
bool release(unsigned first, unsigned stop, decltype(Thread::state) state) {
    const auto waits = [&](const Thread& thread) { return thread.state == state; };
    const Thread* leader = std::find_if(threads + first, threads + stop, waits);
    if (leader == threads + stop) return false;
    for (threadIdx.x = first; threadIdx.x < stop; threadIdx.x++)
        if (!waits(threads[threadIdx.x]) || threads[threadIdx.x].line != leader->line)
            fail("deadlock: it never reaches line %d, where others wait for it", leader->line);
    for (unsigned number = first; number < stop; number++) threads[number].state = Thread::READY;
    std::copy(offers + first, offers + stop, exchanged + first);
    return true;
}

void run_block() {
    std::fill_n(threads, blockDim.x, Thread{});
    first_phase_of_block = ++phase;
    for (bool going = true; going;) {
        for (unsigned number : thread_order)
            if (threads[number].state <= Thread::READY) resume(number);
        going = false;
        for (unsigned first = 0; first < blockDim.x; first += WARP)
            going |= release(first, std::min(first + WARP, blockDim.x), Thread::AT_WARP);
        if (!going && (going = release(0, blockDim.x, Thread::AT_BARRIER))) phase++;
    }
}

// Memory

// Two reads are kept, so that a thread's own cannot hide another's.
struct History {
    Moment write, atomic, reads[2];
};

struct Watched : Buffer {
    std::vector<History> histories;
};

std::vector<Watched> watched;  // the arguments, and last the shared memory
bool counting;
// The sectors of each warp's nth execution of each load instruction. A GPU's arrays start on a
// sector, so offsets will do for addresses.
std::map<std::tuple<void*, unsigned>, unsigned> executions;
std::map<std::tuple<void*, unsigned, unsigned>, std::set<size_t>> requests;

// Whether nothing orders an earlier access before the current one.
bool races(Moment earlier) {
    if (earlier.phase < first_phase_of_block) return earlier.phase != 0;
    return earlier.phase == phase && earlier.thread != threadIdx.x;
}

void judge(History& history, Access access, const Watched& buffer, size_t item) {
    const bool shared = buffer.argument < 0;
    const auto latest = [](Moment a, Moment b) { return std::max(a.phase, b.phase); };
    if (shared && latest(history.write, history.atomic) < first_phase_of_block) {
        if (access != WRITE)
            fail("%s", "it reads shared memory that its block has not yet written");
        history = {};
    }
    const char* other =
        races(history.write) || (access != ATOMIC && races(history.atomic))      ? "writes"
        : access != READ && (races(history.reads[0]) || races(history.reads[1])) ? "reads"
                                                                                 : nullptr;
    const char* own = access == READ ? "reads" : "writes";
    if (other && shared)
        fail("race: it %s shared memory that another thread %s, with no barrier between", own,
             other);
    if (other)
        fail("race: it %s element %zu of argument %d, which another thread %s", own, item,
             buffer.argument, other);
    const Moment now = {phase, threadIdx.x};
    if (access == READ) history.reads[races(history.reads[0])] = now;
    else if (access == WRITE) history.write = now;
    else if (!races(history.atomic)) history.atomic = now;
}

void note(void* pointer, size_t size, Access access, void* instruction) {
    const char* address = static_cast<char*>(pointer);
    const auto within = [&](const void* start, size_t length) {
        return size_t(address - static_cast<const char*>(start)) < length &&
               size <= length - (address - static_cast<const char*>(start));
    };
    if (within(threads[threadIdx.x].fiber->stack, STACK_SIZE)) return;
    for (Watched& buffer : watched) {
        if (!within(buffer.start, buffer.size)) continue;
        const size_t offset = address - buffer.start;
        if (access != READ && !buffer.writable)
            fail("it writes const argument %d", buffer.argument);
        for (size_t i = offset / buffer.item_size;
             buffer.writable && i * buffer.item_size < offset + size; i++)
            judge(buffer.histories[i], access, buffer, i);
        if (counting && access == READ && buffer.argument >= 0) {
            const unsigned nth = executions[{instruction, threadIdx.x}]++;
            requests[{instruction, threadIdx.x / WARP, nth}].insert(
                {offset / SECTOR, (offset + size - 1) / SECTOR});
        }
        return;
    }
    for (const uint3* index : {&threadIdx, &blockIdx, &blockDim, &gridDim})
        if (access == READ && within(index, sizeof *index)) return;
    if (access == READ && within(kernel->constants, kernel->shared - kernel->constants)) return;
    const auto nearer = [&](const Watched& a, const Watched& b) {
        const auto distance = [&](const Watched& w) {
            return std::min(std::abs(address - w.start), std::abs(address - (w.start + w.size)));
        };
        return distance(a) < distance(b);
    };
    const Watched& nearest = *std::min_element(watched.begin(), watched.end(), nearer);
    fail("out of bounds: it %s byte %td of argument %d, which has %zu",
         access == READ ? "reads" : "writes", address - nearest.start, nearest.argument,
         nearest.size);
}

void count_sectors() {
    outcome->loads += requests.size();
    for (const auto& [_, sectors] : requests) outcome->sectors += sectors.size();
    requests.clear();
    executions.clear();
}

void arrange(std::vector<unsigned>& numbers, unsigned count, Order order) {
    numbers.resize(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    if (order == BACKWARDS) std::reverse(numbers.begin(), numbers.end());
    if (order == SHUFFLED) std::shuffle(numbers.begin(), numbers.end(), std::mt19937(count));
}

struct Location {
    const char* file;
    unsigned line;
};

}  // namespace

extern "C" {

void emulator_run(const Kernel* to_run, void** values, const Buffer* buffers, int buffer_count,
                  unsigned blocks, unsigned block_size, Order order, bool count, Outcome* result) {
    kernel = to_run, arguments = values, outcome = result, counting = count, phase = 0;
    gridDim = {blocks, 1, 1}, blockDim = {block_size, 1, 1};
    const auto watch = [](const Buffer& buffer) {
        watched.push_back({buffer, std::vector<History>(
                                       buffer.writable ? buffer.size / buffer.item_size + 1 : 0)});
    };
    std::for_each(buffers, buffers + buffer_count, watch);
    watch({const_cast<char*>(kernel->shared), size_t(kernel->shared_end - kernel->shared), 1, -1,
           true});
    arrange(block_order, blocks, order);
    arrange(thread_order, block_size, order);
    if (!_setjmp(escape)) {
        for (unsigned block : block_order) {
            blockIdx.x = block;
            run_block();
            count_sectors();
        }
    }
    // After a fault, threads are left waiting.
    free_fibers.clear();
    for (const auto& fiber : fibers) free_fibers.push_back(fiber.get());
    watched.clear();
    count_sectors();
}

void emulator_barrier(int line) { wait(Thread::AT_BARRIER, line); }

const unsigned long long* emulator_exchange(unsigned mask, unsigned long long offer, int line) {
    if (mask != ~0u || blockDim.x % WARP) fail("line %d: only whole warps are emulated", line);
    offers[threadIdx.x] = offer;
    wait(Thread::AT_WARP, line);
    return exchanged + threadIdx.x / WARP * WARP;
}

void emulator_atomic(void* address, unsigned long size) {
    outcome->used_atomics = true;
    note(address, size, ATOMIC, nullptr);
}

#define CALLER __builtin_return_address(0)
#define HOOKS(size)                                                              \
    void __tsan_read##size(void* at) { note(at, size, READ, CALLER); }           \
    void __tsan_write##size(void* at) { note(at, size, WRITE, CALLER); }         \
    void __tsan_unaligned_read##size(void* at) { note(at, size, READ, CALLER); } \
    void __tsan_unaligned_write##size(void* at) { note(at, size, WRITE, CALLER); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16) void __tsan_read_range(void* at, size_t size) {
    note(at, size, READ, CALLER);
}
void __tsan_write_range(void* at, size_t size) { note(at, size, WRITE, CALLER); }
void __tsan_init() {}

#define UNDEFINED(check, what) \
    void __ubsan_handle_##check##_abort(Location* at) { fail("%s:%u: " what, at->file, at->line); }
UNDEFINED(add_overflow, "integer overflow")
UNDEFINED(sub_overflow, "integer overflow")
UNDEFINED(mul_overflow, "integer overflow")
UNDEFINED(negate_overflow, "integer overflow")
UNDEFINED(divrem_overflow, "integer division by zero, or overflow")
UNDEFINED(shift_out_of_bounds, "a shift out of range")
UNDEFINED(out_of_bounds, "out of bounds: an index past the end of an array")
UNDEFINED(type_mismatch_v1, "a misaligned access")
}
