// The kernels for AVX-512.
#if !defined(__clang__)
// GCC 12 finds fault with its own AVX-512 header.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include "call.h"

#if defined(__x86_64__)
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx2,fma")
#endif

#define ABREAST_ISA avx512
#define ABREAST_AVX
#define ABREAST_VECTOR_BYTES 64
#define ABREAST_REGISTERS 32
#include "adam.h"
#include "convolve.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
