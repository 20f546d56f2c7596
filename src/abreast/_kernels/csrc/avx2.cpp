// The kernels for AVX2.
#include "call.h"

#if defined(__x86_64__)
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define ABREAST_ISA avx2
#define ABREAST_AVX
#define ABREAST_VECTOR_BYTES 32
#define ABREAST_REGISTERS 16
#include "adam.h"
#include "convolve.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
