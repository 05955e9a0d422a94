/* Stopping a call early. Any thread may ask `is_stopped`, and when it is the main thread that asks,
 * Python's signal handlers get their turn. */
#ifndef OPDECK_INTERRUPTION_H
#define OPDECK_INTERRUPTION_H

#include <Python.h>
#include <stdatomic.h>

#include "threads.h"

/* A look needs the GIL, which a busy Python thread can withhold for 5 ms. */
#define BETWEEN_LOOKS (100 * MILLISECOND)

typedef struct Interruption Interruption;
struct Interruption {
    atomic_int stopped;
    void (*handle_signals)(Interruption *); /* may call `stop`; NULL if signals must wait */
    unsigned long main_thread;
    long long next_look; /* 0 until the first question */
};

static void start_watching(Interruption *call, void (*handle_signals)(Interruption *),
                           unsigned long main_thread) {
    atomic_init(&call->stopped, 0);
    call->handle_signals = handle_signals;
    call->main_thread = main_thread;
    call->next_look = 0;
}

static void stop(Interruption *call) { atomic_store(&call->stopped, 1); }

static int was_stopped(Interruption *call) {
    return atomic_load_explicit(&call->stopped, memory_order_relaxed);
}

static int takes_signals(Interruption *call) {
    return call->handle_signals && PyThread_get_thread_ident() == call->main_thread;
}

/* For a thread that has just read the clock. */
static int is_stopped_at(Interruption *call, long long time) {
    if (takes_signals(call) && time >= call->next_look && !was_stopped(call)) {
        if (call->next_look) call->handle_signals(call);
        call->next_look = time + BETWEEN_LOOKS;
    }
    return was_stopped(call);
}

static int is_stopped(Interruption *call) {
    return takes_signals(call) ? is_stopped_at(call, now()) : was_stopped(call);
}

#endif
