// The kernels for the 16-byte vectors that every 64-bit processor has: NEON on ARM, SSE2 on x86.
#include "call.h"

#define ABREAST_ISA baseline
#ifndef ABREAST_VECTOR_BYTES
#define ABREAST_VECTOR_BYTES 16
#endif
#if defined(__x86_64__) && ABREAST_VECTOR_BYTES < 64
#define ABREAST_REGISTERS 16
#else
#define ABREAST_REGISTERS 32
#endif
#include "adam.h"
#include "convolve.h"
