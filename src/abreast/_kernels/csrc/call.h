// What Python passes to the CPU kernels. `native.py` mirrors these structures.
//
// The library includes neither Python's headers nor torch's, so one build serves every version of both.
#pragma once

// The other headers are compiled once for each instruction set. Standard headers must come before the switch, or
// the linker could keep an AVX-512 copy of an inline function for everyone.
#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <utility>
#include <vector>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace abreast {

using Index = std::int64_t;

// Samples, depth, height and width. Samples are an axis like any other, along which the filter has one tap. For a
// weight, the first axis is the channel that meets the source.
constexpr int kAxes = 4;
using Point = std::array<Index, kAxes>;

// A tensor [weights, groups, channels, *size]. Strides count elements.
struct Operand {
  void* data;
  Index weight_stride, group_stride, channel_stride, channels;
  Point size, stride;
};

// Which tensor is the target. `operands.py` says what source and factor then are.
enum Role : Index { kOutput, kInput, kWeight };

// A vector's lanes hold different columns of one group. Under kDepthwise they hold groups, and under kPointwise pixels.
// kWinograd needs 3x3 taps in height and width, with stride and dilation 1. kPointwise needs one tap, stride 1 and no
// padding, and runs as kDirect unless a channel's pixels lie in one run of a vector or more.
enum Method : Index { kDirect, kDepthwise, kWinograd, kPointwise };

// `torch_parallel_for` of torch's stable C interface, so that the kernels run on torch's own threads.
using ParallelFor = std::int32_t (*)(Index begin, Index end, Index grain, void (*)(Index, Index, void*), void* context);

struct Call {
  Operand source, factor, target, bias;  // The bias's data may be null.
  Point stride, padding, dilation;
  Index role, weights, groups, item_size;
  Index method, threads;
  ParallelFor parallel_for;

  // `index` counts the groups of all weights.
  template <class T>
  T* group_of(const Operand& tensor, Index index) const {
    return static_cast<T*>(tensor.data) + index / groups * tensor.weight_stride + index % groups * tensor.group_stride;
  }
};

// `adam.py` mirrors this one.
struct Adam {
  enum Column { kSize, kSteps, kParameter, kGrad, kMean, kSquare, kPeak };

  double beta1, beta2, eps;
  const double* rates;
  ParallelFor parallel_for;
  Index members, item_size, count, threads, amsgrad;
  Index table[];  // A column after another, each with `count` sizes or addresses. Only AMSGrad has the last.

  Index size(Index tensor) const { return table[tensor]; }
  template <class T>
  T* data(Column column, Index tensor) const { return reinterpret_cast<T*>(table[column * count + tensor]); }
};

// Each returns false if it failed, as when memory ran out.
namespace baseline { bool convolve(const Call&); bool adam(const Adam&); }
namespace avx2 { bool convolve(const Call&); bool adam(const Adam&); }
namespace avx512 { bool convolve(const Call&); bool adam(const Adam&); }

}  // namespace abreast
