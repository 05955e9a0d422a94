/* Comes before each file of kernels. It is precompiled, since these two headers take longer to read
 * than most of those files take to compile. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#ifdef __AVX2__
#include <immintrin.h>
#elif defined(OPDECK_NEON)
#include <arm_neon.h>
#endif

/* Cython makes a Python module of every file. Nothing imports these, and once their entrance is
 * static, the compiler drops all but the kernels. So a kernel can use no Python object, and no
 * variable that the module would set. */
#undef PyMODINIT_FUNC
#define PyMODINIT_FUNC static __attribute__((unused)) PyObject *

/* Inner loops are specialised by constant arguments, which needs them inlined. A sanitized build
 * has no use for that, and would take twice as long. */
#ifndef __SANITIZE_ADDRESS__
#define CYTHON_INLINE inline __attribute__((always_inline))
#endif
