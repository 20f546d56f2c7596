// The one inner loop. Over packed buffers, all three roles are the same product:
//
//   target[column][row.other] = sum over steps of source[row.source + step.source] * factor[column][step.other]
//
// For an output or an input gradient, rows are pixels and steps are (channel, tap) pairs; for a weight gradient it is
// the other way round. Tables of offsets stand in for the unfolded input, so strides and dilations cost nothing.
// Elements of factor and target are vectors. Those of the source are vectors too if lanes hold different groups, and
// else scalars, which are broadcast. Lanes never mix, so neither do one weight's NaNs with another's numbers.
#pragma once
#include "plan.h"
#include "vectors.h"

namespace abreast::ABREAST_ISA {

struct Offsets { Index source, other; };
using Table = std::vector<Offsets>;

// Fetches the next problem's tensors a little at a time, so that waiting for memory overlaps with arithmetic.
struct Prefetcher {
  struct Span { const char *next, *end; };
  Span spans[3];
  int count = 0;

  // Only tensors that are dense and small are worth fetching early.
  template <class T>
  void aim_at(const Call& call, Index group) {
    count = 0;
    if (group == call.weights * call.groups) return;
    for (const Operand* tensor : {&call.target, &call.factor, &call.source}) {
      Index size = (tensor->channels - 1) * tensor->channel_stride + 1;
      for (int axis = 0; axis < kAxes; ++axis) size += (tensor->size[axis] - 1) * tensor->stride[axis];
      const char* const first = reinterpret_cast<const char*>(call.group_of<T>(*tensor, group));
      if (size <= tensor->channels * volume(tensor->size) && size * Index(sizeof(T)) <= kPrefetchBytes)
        spans[count++] = {first, first + size * sizeof(T)};
    }
  }

  ABREAST_INLINE void fetch(Index lines) {
    if (count == 0) return;
    Span& span = spans[count - 1];
    const char* next = span.next;
    for (; lines > 0 && next < span.end; --lines, next += 64) __builtin_prefetch(next, 0, 2);
    span.next = next;
    count -= next >= span.end;
  }
};

template <class T>
struct Product {
  const T *source, *factor;
  T* target;
  Index factor_pitch, target_pitch;  // From one column to the next.
  const T* start;  // A vector for each column to start the sums from, or null to add to the target.
  Prefetcher& ahead;
  const Offsets *steps = nullptr, *steps_end = nullptr;  // Set by `multiply`.
};

// Does `blocks` times kRows rows of kColumns columns, with the sums in registers.
template <class T, bool kAcrossGroups, int kColumns, int kRows>
__attribute__((noinline)) void multiply_blocks(const Product<T>& p, const Offsets* rows, Index blocks) {
  using V = Vectors<T>;
  for (; blocks > 0; --blocks, rows += kRows) {
    p.ahead.fetch((p.steps_end - p.steps) / 6 + 1);  // About the rate at which one core gets lines from memory.
    typename V::Vector sums[kRows][kColumns];
    const T* sources[kRows];
    ABREAST_UNROLL
    for (int r = 0; r < kRows; ++r) {
      sources[r] = p.source + rows[r].source;
      asm("" : "+r"(sources[r]));  // Or the compiler keeps the offset, and adds the base again at every step.
      ABREAST_UNROLL
      for (int c = 0; c < kColumns; ++c) sums[r][c] = typename V::Vector{};
    }
    const T* const factor = p.factor;
    const Index pitch = p.factor_pitch;
    for (const Offsets *step = p.steps, *end = p.steps_end; step != end; ++step) {
      typename V::Vector factors[kColumns];
      ABREAST_UNROLL
      for (int c = 0; c < kColumns; ++c) factors[c] = V::load(factor + c * pitch + step->other);
      const Index at = step->source;
      ABREAST_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const auto value = kAcrossGroups ? V::load(sources[r] + at) : V::broadcast(sources[r][at]);
        ABREAST_UNROLL
        for (int c = 0; c < kColumns; ++c) sums[r][c] += value * factors[c];
      }
    }
    ABREAST_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      T* const target = p.target + c * p.target_pitch;
      if (p.start) {
        const auto start = V::load(p.start + c * V::kLanes);
        ABREAST_UNROLL
        for (int r = 0; r < kRows; ++r) V::store(target + rows[r].other, sums[r][c] + start);
      } else {
        ABREAST_UNROLL
        for (int r = 0; r < kRows; ++r) V::store(target + rows[r].other, sums[r][c] + V::load(target + rows[r].other));
      }
    }
  }
}

// Vector registers bound the rows of two columns; on x86, the registers for their addresses bound those of one.
template <int kColumns>
constexpr int kMostRows = kColumns == 1 ? 9 : ABREAST_REGISTERS == 16 ? 6 : 8;

template <class T, bool kAcrossGroups, int kColumns, int kRows = kMostRows<kColumns>>
void multiply_blocks_of(Index size, const Product<T>& p, const Offsets* rows, Index blocks) {
  if (size == kRows) multiply_blocks<T, kAcrossGroups, kColumns, kRows>(p, rows, blocks);
  else if constexpr (kRows > 1) multiply_blocks_of<T, kAcrossGroups, kColumns, kRows - 1>(size, p, rows, blocks);
}

// Blocks differ by one row at most, because a short last block would wait on its own sums for as long as a full one.
template <class T, bool kAcrossGroups, int kColumns>
void multiply_rows(const Product<T>& p, const Table& rows) {
  const Index count = rows.size(), blocks = (count + kMostRows<kColumns> - 1) / kMostRows<kColumns>;
  const Index size = count / blocks, longer = count % blocks;
  multiply_blocks_of<T, kAcrossGroups, kColumns>(size + 1, p, rows.data(), longer);
  multiply_blocks_of<T, kAcrossGroups, kColumns>(size, p, rows.data() + longer * (size + 1), blocks - longer);
}

// Steps go in runs whose part of the factor stays in the first-level cache. Runs also keep long sums accurate.
constexpr Index kMostSteps = 10240 / kBytes;

template <class T, bool kAcrossGroups>
void multiply(const Product<T>& whole, const Table& rows, const Table& steps, Index columns) {
  if (rows.empty()) return;
  const Index count = steps.size(), runs = std::max<Index>(1, (count + kMostSteps - 1) / kMostSteps);
  for (Index column = 0; column < columns; column += 2) {
    Product<T> p = whole;
    p.factor += column * p.factor_pitch;
    p.target += column * p.target_pitch;
    for (Index run = 0; run < runs; ++run) {
      p.steps = run == 0 ? steps.data() : p.steps_end;
      p.steps_end = run + 1 == runs ? steps.data() + count : p.steps + count / runs;
      p.start = run == 0 && whole.start ? whole.start + column * Vectors<T>::kLanes : nullptr;
      if (column + 1 < columns) multiply_rows<T, kAcrossGroups, 2>(p, rows);
      else multiply_rows<T, kAcrossGroups, 1>(p, rows);
    }
  }
}

}  // namespace abreast::ABREAST_ISA
