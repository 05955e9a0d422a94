/* Linux, macOS and other Unix systems. threads.h lists what this defines. */
#ifndef OPDECK_POSIX_THREADS_H
#define OPDECK_POSIX_THREADS_H

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

static long long time_by(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

static long long now(void) { return time_by(CLOCK_MONOTONIC); }

typedef pthread_mutex_t Lock;
static void init_lock(Lock *mutex) { pthread_mutex_init(mutex, NULL); }
static int try_lock(Lock *mutex) { return pthread_mutex_trylock(mutex) == 0; }
static void lock(Lock *mutex) { pthread_mutex_lock(mutex); }
static void unlock(Lock *mutex) { pthread_mutex_unlock(mutex); }

typedef pthread_cond_t Condition;
static void init_condition(Condition *condition) { pthread_cond_init(condition, NULL); }
static void wake_one(Condition *condition) { pthread_cond_signal(condition); }
static void wake_all(Condition *condition) { pthread_cond_broadcast(condition); }
static void wait_for(Condition *condition, Lock *held) { pthread_cond_wait(condition, held); }

static void wait_at_most(Condition *condition, Lock *held, long long time) {
    const long long end = time_by(CLOCK_REALTIME) + time;
    const struct timespec until = {.tv_sec = end / SECOND, .tv_nsec = end % SECOND};
    pthread_cond_timedwait(condition, held, &until);
}

static void yield_core(void) { sched_yield(); }

static void *enter_thread(void *number) {
    work((int)(intptr_t)number);
    return NULL;
}

static int start_thread(int number) {
    pthread_attr_t attributes;
    pthread_t thread;
    sigset_t all, before;
    if (pthread_attr_init(&attributes)) return 0;
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    /* It inherits the mask, and so leaves signals to the threads that can handle them. */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int error = pthread_create(&thread, &attributes, enter_thread, (void *)(intptr_t)number);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return !error;
}

static int call_in_children(void (*function)(void)) { return pthread_atfork(NULL, NULL, function); }

#endif
