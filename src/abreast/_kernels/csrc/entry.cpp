// The library's exported functions.
#include "call.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

// Lets Python notice a library that was built from other sources.
EXPORT const char* abreast_sources() { return ABREAST_SOURCES; }

// The widest vector of this processor, in bytes.
EXPORT int abreast_vector_bytes() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) return 64;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 32;
#endif
  return 16;
}

EXPORT bool abreast_convolve(const abreast::Call* call, [[maybe_unused]] int vector_bytes) {
#if defined(__x86_64__)
  if (vector_bytes == 64) return abreast::avx512::convolve(*call);
  if (vector_bytes == 32) return abreast::avx2::convolve(*call);
#endif
  return abreast::baseline::convolve(*call);
}

EXPORT bool abreast_adam(const abreast::Adam* call, [[maybe_unused]] int vector_bytes) {
#if defined(__x86_64__)
  if (vector_bytes == 64) return abreast::avx512::adam(*call);
  if (vector_bytes == 32) return abreast::avx2::adam(*call);
#endif
  return abreast::baseline::adam(*call);
}

// Covers only the huge pages that lie wholly inside the tensor.
EXPORT void abreast_advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] abreast::Index bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t page = 2 << 20;
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t first = (start + page - 1) / page * page, last = (start + bytes) / page * page;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}
