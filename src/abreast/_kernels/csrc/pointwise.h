// A 1x1 filter over channels whose pixels lie in one run. A vector holds pixels, so it is full however few the channels
// are, and no tensor is transposed. A row is one channel of the factor and the target.
#pragma once
#include "multiply.h"
#include "pack.h"
#include "plan.h"

namespace abreast::ABREAST_ISA {

// Tuned as `plan.h` is. With few rows, memory sets the pace: the source is read where it lies, and only as many
// channels at once as the processor can prefetch. With more, a copy of it is reused from the cache.
constexpr Index kMostRowsUnpacked = 16, kUnpackedChannels = 8, kPackedChannels = 128, kMostRunBytes = 8 << 10;

inline Index pixels_of(const Operand& tensor) { return tensor.size[1] * tensor.size[2] * tensor.size[3]; }

inline bool has_one_run(const Operand& tensor) {
  const Point stride = dense(tensor.size, 1);
  for (int axis = 1; axis < kAxes; ++axis)
    if (tensor.size[axis] > 1 && tensor.stride[axis] != stride[axis]) return false;
  return true;
}

struct PointwisePlan {
  Index problems, tasks_of_problem;
  Index pixels, rows, channels;
  Index tiles, task_rows, run_channels;
  bool packs;

  static bool takes(const Call& call, Index lanes) {
    return call.method == kPointwise && pixels_of(call.source) >= lanes && has_one_run(call.source) &&
           has_one_run(call.role == kWeight ? call.factor : call.target);
  }

  PointwisePlan(const Call& call, Index lanes) {
    problems = call.weights * call.groups;
    pixels = pixels_of(call.source), rows = call.target.channels, channels = call.source.channels;
    const bool weight = call.role == kWeight;
    packs = !weight && rows > kMostRowsUnpacked;
    run_channels = weight ? channels : part_of(channels, packs ? kPackedChannels : kUnpackedChannels, 1);
    const Index run_bytes = std::clamp<Index>(kSourceBytes / run_channels, 16 * kBytes, kMostRunBytes);
    const Index vectors = pixels / lanes, wanted = ceil_div(call.threads, problems), samples = call.source.size[0];
    // A weight's gradient is shared out by rows, so that the order of its sums does not depend on the threads.
    tiles = std::max(ceil_div(vectors * kBytes, run_bytes), weight ? 1 : std::min(vectors, ceil_div(wanted, samples)));
    task_rows = weight ? ceil_div(rows, wanted) : rows;
    tasks_of_problem = weight ? ceil_div(rows, task_rows) : samples * tiles;
  }
};

template <class T>
class Pointwise {
 public:
  Pointwise(const Call& call, const PointwisePlan& plan)
      : call(call), plan(plan), pitch(spread<T>(plan.run_channels * kLanes)),
        packed(plan.packs ? (plan.pixels / kLanes / plan.tiles + 2) * pitch : 0) {}

  void run(Index task) {
    const Index problem = task / plan.tasks_of_problem;
    task %= plan.tasks_of_problem;
    if (task == 0 && plan.packs) ahead.aim_at<T>(call, problem + 1);
    if (call.role != kWeight) return fill_tile(problem, task / plan.tiles, nth_tile(task % plan.tiles));
    const Index first = task * plan.task_rows;
    for (Index sample = 0; sample < call.source.size[0]; ++sample)
      for (Index tile = 0; tile < plan.tiles; ++tile)
        sum_tile(problem, sample, nth_tile(tile), first, std::min(plan.rows, first + plan.task_rows));
  }

 private:
  using V = Vectors<T>;
  using Vector = typename V::Vector;
  static constexpr Index kLanes = V::kLanes;
  // The sums of a weight's gradient take a register for each pair of row and channel.
  static constexpr int kSumRows = ABREAST_REGISTERS == 16 ? 3 : 4, kSumChannels = 4;

  // At least a vector long. The last vector ends where the tile does, so it may overlap the one before.
  struct Tile {
    Index first, count;
    Index vectors() const { return ceil_div(count, kLanes); }
    Index start(Index vector) const { return std::min(vector * kLanes, count - kLanes); }
  };

  // Where a block of rows starts in each tensor. `adds` says that the target already holds a part of the sum.
  struct Block {
    const T *source, *factor, *bias;
    T* target;
    Index channels;
    Tile tile;
    bool adds;
  };

  const Call& call;
  const PointwisePlan& plan;
  const Index pitch;
  Buffer<T> packed;  // [vector][channel]
  Prefetcher ahead;

  Tile nth_tile(Index index) const {
    const Index vectors = plan.pixels / kLanes, first = index * vectors / plan.tiles * kLanes;
    return {first, (index + 1 == plan.tiles ? plan.pixels : (index + 1) * vectors / plan.tiles * kLanes) - first};
  }

  T* at(const Operand& tensor, Index problem, Index channel, Index sample) const {
    return call.group_of<T>(tensor, problem) + channel * tensor.channel_stride + sample * tensor.stride[0];
  }

  // The size of the next block, such that the blocks that cover `left` differ by one at most.
  static Index next_block(Index left, Index most) { return ceil_div(left, ceil_div(left, most)); }

  void fill_tile(Index problem, Index sample, Tile tile) {
    for (Index channel = 0; channel < plan.channels; channel += plan.run_channels) {
      const Index channels = std::min(plan.run_channels, plan.channels - channel);
      const T* const source = at(call.source, problem, channel, sample) + tile.first;
      if (plan.packs) pack(source, channels, tile);
      for (Index row = 0, size; row < plan.rows; row += size) {
        size = next_block(plan.rows - row, kMostRows<2>);
        const T* const bias = call.bias.data ? at(call.bias, problem, row, 0) : nullptr;
        T* const target = at(call.target, problem, row, sample) + tile.first;
        fill_rows(size, {source, at(call.factor, problem, row, channel), bias, target, channels, tile, channel > 0});
      }
    }
  }

  void pack(const T* source, Index channels, Tile tile) const {
    const Index vectors = tile.vectors(), step = call.source.channel_stride, to_step = pitch;
    T* to = packed.data;
    for (; channels > 0; --channels, source += step, to += kLanes)
      for (Index i = 0; i < vectors; ++i) V::store(to + i * to_step, V::load(source + tile.start(i)));
  }

  template <int kRows = kMostRows<2>>
  __attribute__((noinline)) void fill_rows(Index size, const Block& block) {
    if constexpr (kRows > 1)
      if (size < kRows) return fill_rows<kRows - 1>(size, block);
    // A lone vector goes first, so that the two that overlap are one pair.
    const Index vectors = block.tile.vectors();
    if (vectors % 2) fill_vectors<kRows, 1>(block, 0);
    for (Index vector = vectors % 2; vector < vectors; vector += 2) {
      ahead.fetch(block.channels / 8 + 1);
      fill_vectors<kRows, 2>(block, vector);
    }
  }

  template <int kRows, int kVectors>
  ABREAST_INLINE void fill_vectors(const Block& block, Index vector) const {
    const Index step = plan.packs ? kLanes : call.source.channel_stride;
    const Index factor_row = call.factor.channel_stride, factor_step = call.factor.stride[0];
    const Index target_row = call.target.channel_stride;
    const T *sources[kVectors], *factor = block.factor;
    T* targets[kVectors];
    Vector sums[kRows][kVectors] = {};
    ABREAST_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Index start = block.tile.start(vector + v);
      sources[v] = plan.packs ? packed.data + (vector + v) * pitch : block.source + start;
      targets[v] = block.target + start;
    }
    for (Index left = block.channels, read = 0; left > 0; --left, read += step, factor += factor_step) {
      Vector values[kVectors];
      ABREAST_UNROLL
      for (int v = 0; v < kVectors; ++v) values[v] = V::load(sources[v] + read);
      ABREAST_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vector weight = V::broadcast(factor[r * factor_row]);
        ABREAST_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] += weight * values[v];
      }
    }
    const bool adds = block.adds;
    const T* const bias = block.bias;
    ABREAST_UNROLL
    for (int r = 0; r < kRows; ++r) {
      // Both vectors are read before either is written, so pixels that they share get the same value twice.
      ABREAST_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (adds) sums[r][v] += V::load(targets[v] + r * target_row);
        else if (bias) sums[r][v] += V::broadcast(bias[r * call.bias.channel_stride]);
      }
      ABREAST_UNROLL
      for (int v = 0; v < kVectors; ++v) V::store(targets[v] + r * target_row, sums[r][v]);
    }
  }

  void sum_tile(Index problem, Index sample, Tile tile, Index row, Index end) const {
    const T* const source = at(call.source, problem, 0, sample) + tile.first;
    for (Index rows; row < end; row += rows) {
      rows = next_block(end - row, kSumRows);
      Block block{source, at(call.factor, problem, row, sample) + tile.first, nullptr, at(call.target, problem, row, 0),
                  0, tile, sample > 0 || tile.first > 0};
      for (Index left = plan.channels; left > 0; left -= block.channels) {
        block.channels = std::min<Index>(left, kSumChannels);
        sum_block(rows, block);
        block.source += block.channels * call.source.channel_stride;
        block.target += block.channels * call.target.stride[0];
      }
    }
  }

  template <int kRows = kSumRows, int kChannels = kSumChannels>
  __attribute__((noinline)) void sum_block(Index rows, const Block& block) const {
    if constexpr (kRows > 1)
      if (rows < kRows) return sum_block<kRows - 1, kChannels>(rows, block);
    if constexpr (kChannels > 1)
      if (block.channels < kChannels) return sum_block<kRows, kChannels - 1>(rows, block);
    Vector sums[kRows][kChannels] = {};
    const Index count = block.tile.count, rest = count % kLanes;
    if (rest) add_products<true>(sums, block, count - kLanes, kLanes - rest);
    for (Index pixel = 0; pixel < count - rest; pixel += kLanes) add_products<false>(sums, block, pixel, 0);
    T* const target = block.target;
    const Index target_row = call.target.channel_stride, target_step = call.target.stride[0];
    const bool adds = block.adds;
    ABREAST_UNROLL
    for (int r = 0; r < kRows; ++r) {
      ABREAST_UNROLL
      for (int c = 0; c < kChannels; ++c) {
        T& total = target[r * target_row + c * target_step];
        total = (adds ? total : 0) + V::sum(sums[r][c]);
      }
    }
  }

  // With kOverlaps, the first `shared` lanes belong to another vector. They are zeroed on both sides of the product,
  // because zero times an infinity is NaN.
  template <bool kOverlaps, int kRows, int kChannels>
  ABREAST_INLINE void add_products(Vector (&sums)[kRows][kChannels], const Block& block, Index pixel,
                                   Index shared) const {
    Vector factors[kRows];
    ABREAST_UNROLL
    for (int r = 0; r < kRows; ++r) {
      factors[r] = V::load(block.factor + r * call.factor.channel_stride + pixel);
      if (kOverlaps) factors[r] = V::zero_first(factors[r], shared);
    }
    ABREAST_UNROLL
    for (int c = 0; c < kChannels; ++c) {
      Vector value = V::load(block.source + c * call.source.channel_stride + pixel);
      if (kOverlaps) value = V::zero_first(value, shared);
      ABREAST_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r][c] += factors[r] * value;
    }
  }
};

}  // namespace abreast::ABREAST_ISA
