// A thread's work on a call: pack a tile of the source and some columns of the factor, multiply, unpack the target.
#pragma once
#include "multiply.h"
#include "pack.h"
#include "plan.h"
#include "pointwise.h"
#include "winograd.h"

namespace abreast::ABREAST_ISA {

template <class T, bool kAcrossGroups>
class Worker {
 public:
  Worker(const Call& call, const Plan& plan) : call(call), plan(plan) {
    // A channels-last source is packed channels-last, so that its runs stay runs. Winograd transforms whole vectors.
    const bool in_vectors = call.method == kWinograd;
    const bool last = in_vectors || (!kAcrossGroups && call.source.channel_stride == 1 && plan.task_channels > 1);
    const Index depth = in_vectors ? ceil_div(plan.task_channels, kLanes) * kLanes : plan.task_channels;
    window_stride = dense(plan.window, last ? spread<T>(depth) : kAcrossGroups ? kLanes : 1);
    window_pitch = last ? 1 : spread<T>(plan.window[0] * window_stride[0]);
    source_size = last ? plan.window[0] * window_stride[0] : plan.task_channels * window_pitch;
    filter = plan.taps;
    filter[0] = plan.task_channels;
    filter_stride = dense(filter, kLanes), tile_stride = dense(plan.tile, kLanes);
    factor_pitch = spread<T>(volume(filter) * kLanes), target_pitch = spread<T>(volume(plan.tile) * kLanes);
    if (call.role == kWeight) std::swap(factor_pitch, target_pitch);

    const Index columns = plan.task_columns;
    memory = Buffer<T>(columns * (kLanes + factor_pitch + target_pitch) + source_size);
    start = memory.data;
    factor = start + columns * kLanes;
    target = factor + columns * factor_pitch;
    source = target + columns * target_pitch;
    std::fill(start, factor, T(0));
    tap_tables.resize(volume(plan.phases)), pixel_tables.resize(volume(plan.phases));
    if (call.method == kWinograd) winograd.emplace(plan, call.role, window_stride, tile_stride, ahead);
  }

  void run(Index task) {
    const Index problem = task / plan.tasks_of_problem, ranges = ceil_div(plan.columns, plan.task_columns);
    task %= plan.tasks_of_problem;
    if (task == 0 && !kAcrossGroups) ahead.aim_at<T>(call, problem + 1);
    // Consecutive tasks share the buffer that costs most to pack: the weight, or, for its gradient, the source.
    const Index tiles = volume(plan.tiles), range = call.role == kWeight ? task % ranges : task / tiles;
    const Range columns = nth(range, plan.task_columns, plan.columns);
    if (call.role != kWeight) return fill_tile(problem, columns, task % tiles);
    sum_weight(problem, columns, nth(task / ranges, plan.task_channels, plan.channels), winograd.has_value());
  }

 private:
  static constexpr Index kLanes = Vectors<T>::kLanes;
  struct Range { Index first, count; };
  struct Box { Point origin, size; };

  const Call& call;
  const Plan& plan;
  Buffer<T> memory;
  Prefetcher ahead;
  std::optional<Winograd<T>> winograd;
  T *start, *factor, *target, *source;
  Point filter, filter_stride, tile_stride, window_stride;
  Index window_pitch, factor_pitch, target_pitch, source_size;
  std::vector<Table> tap_tables, pixel_tables;  // One of each for each phase.

  // What the tables and buffers hold now.
  Index tap_channels = 0;
  Point pixel_size{};
  Box filled{};
  std::array<Index, 3> packed_source{-1};
  std::array<Index, 2> packed_weight{-1};

  static Range nth(Index index, Index size, Index total) {
    return {index * size, std::min(size, total - index * size)};
  }

  void fill_tile(Index problem, Range columns, Index index) {
    const Box tile = prepare(problem, {0, plan.channels}, index);
    if (const std::array<Index, 2> weight{problem, columns.first}; weight != packed_weight) {
      packed_weight = weight;
      move_columns<false>(call.factor, problem, columns, {{}, filter}, factor, factor_pitch, filter_stride);
      if (call.bias.data) move_columns<false>(call.bias, problem, columns, {{}, {1, 1, 1, 1}}, start, kLanes, {});
      if (winograd) winograd->read_filters(factor, factor_pitch, columns.count);
    }
    if (!winograd || !winograd->fill_tile(source, target, target_pitch, columns.count, start))
      multiply_tables(plan.channels, tile.size, columns, true);
    move_columns<true>(call.target, problem, columns, tile, target, target_pitch, tile_stride);
  }

  void sum_weight(Index problem, Range columns, Range channels, bool transformed) {
    for (Index index = 0; index < volume(plan.tiles); ++index) {
      const Box tile = prepare(problem, channels, index);
      // Pixels that a patch has beyond the edge must add nothing.
      if (transformed && (tile.size[2] % 2 || tile.size[3] % 2)) std::fill(factor, target, T(0));
      move_columns<false>(call.factor, problem, columns, tile, factor, factor_pitch, tile_stride);
      if (transformed) winograd->add_tile(source, factor, factor_pitch, columns.count, index == 0);
      else multiply_tables(channels.count, tile.size, columns, index == 0);
    }
    if (transformed && !winograd->write_filters(target, target_pitch, columns.count))
      return sum_weight(problem, columns, channels, false);
    const Box part{{channels.first}, {channels.count, filter[1], filter[2], filter[3]}};
    move_columns<true>(call.target, problem, columns, part, target, target_pitch, filter_stride);
  }

  void multiply_tables(Index channels, const Point& size, Range columns, bool first) {
    if (channels != tap_channels) list_taps(tap_channels = channels);
    if (size != pixel_size) list_pixels(pixel_size = size);
    const Product<T> product{source, factor, target, factor_pitch, target_pitch, first ? start : nullptr, ahead};
    for (std::size_t phase = 0; phase < tap_tables.size(); ++phase) {
      const Table &taps = tap_tables[phase], &pixels = pixel_tables[phase];
      if (call.role == kWeight) multiply<T, kAcrossGroups>(product, taps, pixels, columns.count);
      else multiply<T, kAcrossGroups>(product, pixels, taps, columns.count);
    }
  }

  // Brings the packed source up to date for a tile, and returns its pixels.
  Box prepare(Index problem, Range channels, Index index) {
    Box tile;
    for (Index axis = kAxes - 1, rest = index; axis >= 0; rest /= plan.tiles[axis--]) {
      const Range range = nth(rest % plan.tiles[axis], plan.tile[axis], plan.pixels[axis]);
      tile.origin[axis] = range.first, tile.size[axis] = range.count;
    }
    if (winograd) winograd->select(channels.count, tile.size);
    if (const std::array<Index, 3> window{problem, channels.first, index}; window != packed_source) {
      packed_source = window;
      pack_window(problem, channels, tile.origin);
    }
    return tile;
  }

  void list_taps(Index channels) {
    for (Table& table : tap_tables) table.clear();
    Point tap{};
    do {
      Index phase = 0, read = 0;
      for (int axis = 0; axis < kAxes; ++axis) {
        const Axis& a = plan.axes[axis];
        phase = phase * a.phases + a.phase_of(tap[axis]);
        read += (a.reads(a.phase_of(tap[axis]), tap[axis]) - a.low) * window_stride[axis];
      }
      tap_tables[phase].push_back({read, dot(tap, filter_stride)});
    } while (advance(tap, plan.taps));
    for (Table& table : tap_tables) {
      const Index taps = table.size();
      table.resize(taps * channels);
      for (Index i = taps; i < taps * channels; ++i)
        table[i] = {table[i - taps].source + window_pitch, table[i - taps].other + filter_stride[0]};
    }
  }

  void list_pixels(const Point& size) {
    Point phase{};
    for (Table& table : pixel_tables) {
      Point count, read, write, pixel{};
      for (int axis = 0; axis < kAxes; ++axis) {
        count[axis] = ceil_div(size[axis] - phase[axis], plan.phases[axis]);
        read[axis] = plan.axes[axis].stride * window_stride[axis];
        write[axis] = plan.phases[axis] * tile_stride[axis];
      }
      table.resize(volume(count));
      for (Offsets& offsets : table) {
        offsets = {dot(pixel, read), dot(pixel, write) + dot(phase, tile_stride)};
        advance(pixel, count);
      }
      advance(phase, plan.phases);
    }
  }

  void pack_window(Index problem, Range channels, const Point& tile_origin) {
    const Operand& from = call.source;
    Box inside;  // The part of the window that is not padding.
    Point origin;
    for (int axis = 0; axis < kAxes; ++axis) {
      const Axis& a = plan.axes[axis];
      const Index first = tile_origin[axis] / a.phases * a.stride + a.low;
      origin[axis] = std::max<Index>(first, 0);
      inside.origin[axis] = origin[axis] - first;
      inside.size[axis] = std::max<Index>(0, std::min(first + plan.window[axis], from.size[axis]) - origin[axis]);
    }
    // The zeros around one window serve the next, if they lie in the same places.
    const bool same = inside.origin == filled.origin && inside.size == filled.size;
    const bool empty = volume(inside.size) == 0;
    if (empty || (!same && inside.size != plan.window)) std::memset(source, 0, source_size * sizeof(T));
    filled = inside;
    if (empty) return;

    T* const to = source + dot(inside.origin, window_stride);
    if (winograd) {
      const Range vectors{channels.first / kLanes, ceil_div(channels.count, kLanes)};
      return move_columns<false>(from, problem, vectors, {origin, inside.size}, to, kLanes, window_stride);
    }
    const Loops loops({channels.count, from.channel_stride, window_pitch}, inside.size, from.stride, window_stride);
    const Index offset = channels.first * from.channel_stride + dot(origin, from.stride);
    if (kAcrossGroups) move_vectors<false>(loops, lanes_of_groups(from, problem, offset), to);
    else pack_scalars(loops, group_of(from, problem) + offset, to);
  }

  template <bool kToTensor>
  void move_columns(const Operand& tensor, Index problem, Range columns, const Box& box, T* packed, Index pitch,
                    const Point& stride) {
    const Index offset = dot(box.origin, tensor.stride), step = tensor.channel_stride;
    const Loops loops({kAcrossGroups ? columns.count : 1, step, pitch}, box.size, tensor.stride, stride);
    if (kAcrossGroups)
      return move_vectors<kToTensor>(loops, lanes_of_groups(tensor, problem, offset + columns.first * step), packed);
    T* const group = group_of(tensor, problem) + offset;
    for (Index column = 0; column < columns.count; ++column) {
      Lanes<T> lanes;
      for (Index lane = 0; lane < kLanes; ++lane)
        lanes.start[lane] = group + std::min((columns.first + column) * kLanes + lane, tensor.channels - 1) * step;
      move_vectors<kToTensor>(loops, lanes, packed + column * pitch);
    }
  }

  T* group_of(const Operand& tensor, Index index) const { return call.group_of<T>(tensor, index); }

  Lanes<T> lanes_of_groups(const Operand& tensor, Index problem, Index offset) const {
    Lanes<T> lanes;
    for (Index lane = 0; lane < kLanes; ++lane)
      lanes.start[lane] = group_of(tensor, std::min(problem * kLanes + lane, call.weights * call.groups - 1)) + offset;
    return lanes;
  }
};

// Each thread starts on the share that torch's own operators would give it, which its cache may still hold. Then it
// helps with the others', so that all finish together even if one core is slower.
template <class T, class Worker, class Plan>
struct Job {
  struct alignas(64) Share { std::atomic<Index> taken{0}; };

  const Call& call;
  const Plan plan{call, Vectors<T>::kLanes};
  const Index tasks = plan.problems * plan.tasks_of_problem, threads = std::min(tasks, call.threads);
  std::vector<Share> shares = std::vector<Share>(threads);
  std::atomic<bool> failed{false};

  explicit Job(const Call& call) : call(call) {}

  void work(Index thread) {
    Worker worker(call, plan);
    for (Index turn = 0; turn < threads; ++turn) {
      const Index share = (thread + turn) % threads;
      const Index first = share * tasks / threads, last = (share + 1) * tasks / threads;
      for (Index task; (task = first + shares[share].taken++) < last;) worker.run(task);
    }
  }

  static void start(Index thread, Index, void* context) {
    Job& job = *static_cast<Job*>(context);
    try {
      job.work(thread);
    } catch (const std::exception&) {
      job.failed = true;
    }
  }

  bool run() { return call.parallel_for(0, threads, 1, start, this) == 0 && !failed; }
};

template <class T>
bool run_job(const Call& call) {
  if (PointwisePlan::takes(call, Vectors<T>::kLanes)) return Job<T, Pointwise<T>, PointwisePlan>(call).run();
  if (call.method == kDepthwise) return Job<T, Worker<T, true>, Plan>(call).run();
  return Job<T, Worker<T, false>, Plan>(call).run();
}

bool convolve(const Call& call) {
  return call.item_size == sizeof(float) ? run_job<float>(call) : run_job<double>(call);
}

}  // namespace abreast::ABREAST_ISA
