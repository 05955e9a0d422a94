/* Threads and the clock: all that the run-time knows of the operating system. Its header defines:
 *
 *   now                 a steady clock, in nanoseconds
 *   Lock                with init_lock, try_lock, lock and unlock
 *   Condition           with init_condition, wake_one, wake_all, wait_for and wait_at_most
 *   yield_core
 *   start_thread        runs `work(number)`, which the includer defines; says whether it started
 *   call_in_children    registers a function for each forked child; gives 0 or an error number
 */
#ifndef OPDECK_THREADS_H
#define OPDECK_THREADS_H

#include <stdint.h>

#define MICROSECOND 1000ll
#define MILLISECOND 1000000ll
#define SECOND 1000000000ll

enum { STACK_BYTES = 1 << 20 }; /* Ten times what any task needs. */

static void work(int number);

#ifdef _WIN32
#include "windows_threads.h"
#else
#include "posix_threads.h"
#endif

#endif
