// What a kernel's library and the emulator's run-time know of each other.
#pragma once

struct uint3 {
    unsigned x, y, z;
};

extern "C" {
extern uint3 threadIdx, blockIdx, blockDim, gridDim;

// Waits for the whole block, which must all be at the same line.
void emulator_barrier(int line);
// Waits for the whole warp, and returns what each of its 32 lanes offered.
const unsigned long long* emulator_exchange(unsigned mask, unsigned long long offer, int line);
// Notes an atomic access.
void emulator_atomic(void* address, unsigned long size);

struct Kernel {
    void (*call)(void** arguments);
    const char *constants, *shared, *shared_end;  // its library's read-only and writable memory
};
}
