"""What the processor and the OpenMP run-time offer. Compiled for the baseline alone."""

cdef extern from *:
    """
    #if defined(__x86_64__)
    #include <cpuid.h>
    /* The compiler's own test covers the operating system's support, but not these extras. */
    static int has_level_3(void) {
        unsigned a, b, c, d, extended = 0;
        if (!__get_cpuid(0x80000001, &a, &b, &extended, &d) || !__get_cpuid(1, &a, &b, &c, &d))
            return 0;
        return (c & bit_F16C) && (c & bit_MOVBE) && (extended & bit_LZCNT)
            && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")
            && __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
    }
    static int has_level_4(void) {
        return has_level_3() && __builtin_cpu_supports("avx512f")
            && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512cd")
            && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    }
    #else
    #define has_level_3() 0
    #define has_level_4() 0
    #endif

    #ifdef _OPENMP
    #include <omp.h>
    #define WITH_OPENMP 1
    #else
    #define WITH_OPENMP 0
    #define omp_get_max_threads() 1
    #define omp_get_num_procs() 1
    #define omp_set_num_threads(count) ((void)(count))
    #endif
    """
    bint has_level_3()
    bint has_level_4()
    bint WITH_OPENMP
    int omp_get_max_threads()
    int omp_get_num_procs()
    void omp_set_num_threads(int count)

HAS_OPENMP = WITH_OPENMP


def supported_builds():
    """List the builds that this processor can run, the fastest last."""
    return ["baseline"] + ["avx2"] * has_level_3() + ["avx512"] * has_level_4()


def processor_count():
    """Count the processors in this process's affinity mask, as OpenMP sees them."""
    return omp_get_num_procs()


def thread_limit():
    """Return OpenMP's thread count for the calling thread."""
    return omp_get_max_threads()


def set_thread_limit(int count):
    """Set OpenMP's thread count for the calling thread."""
    omp_set_num_threads(count)
