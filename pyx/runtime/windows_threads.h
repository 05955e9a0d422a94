/* Windows, with nothing but the system's own libraries. threads.h lists what this defines. */
#ifndef OPDECK_WINDOWS_THREADS_H
#define OPDECK_WINDOWS_THREADS_H

#define WIN32_LEAN_AND_MEAN
#include <process.h>
#include <windows.h>

static long long now(void) {
    LARGE_INTEGER count, frequency;
    QueryPerformanceCounter(&count);
    QueryPerformanceFrequency(&frequency);
    const long long ticks = count.QuadPart, per_second = frequency.QuadPart;
    return ticks / per_second * SECOND + ticks % per_second * SECOND / per_second;
}

typedef SRWLOCK Lock;
static void init_lock(Lock *mutex) { InitializeSRWLock(mutex); }
static int try_lock(Lock *mutex) { return TryAcquireSRWLockExclusive(mutex); }
static void lock(Lock *mutex) { AcquireSRWLockExclusive(mutex); }
static void unlock(Lock *mutex) { ReleaseSRWLockExclusive(mutex); }

typedef CONDITION_VARIABLE Condition;
static void init_condition(Condition *condition) { InitializeConditionVariable(condition); }
static void wake_one(Condition *condition) { WakeConditionVariable(condition); }
static void wake_all(Condition *condition) { WakeAllConditionVariable(condition); }

static void wait_for(Condition *condition, Lock *held) {
    SleepConditionVariableSRW(condition, held, INFINITE, 0);
}

static void wait_at_most(Condition *condition, Lock *held, long long time) {
    SleepConditionVariableSRW(condition, held, (DWORD)(time / MILLISECOND), 0);
}

static void yield_core(void) { SwitchToThread(); }

static unsigned __stdcall enter_thread(void *number) {
    work((int)(intptr_t)number);
    return 0;
}

static int start_thread(int number) {
    const uintptr_t thread = _beginthreadex(NULL, STACK_BYTES, enter_thread,
                                            (void *)(intptr_t)number,
                                            STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    if (thread) CloseHandle((HANDLE)thread);
    return thread != 0;
}

static int call_in_children(void (*function)(void)) { return 0; } /* Nothing forks. */

#endif
