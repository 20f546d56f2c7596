// How a call is cut into tasks whose buffers fit a core's cache.
#pragma once
#include "vectors.h"

namespace abreast::ABREAST_ISA {

// Tuned on AMD Zen 3, which has 512 KB of second-level cache a core, with `python -m benchmarks per_sample`.
constexpr Index kSourceBytes = 160 << 10, kFactorBytes = 160 << 10, kTargetBytes = 128 << 10;
constexpr Index kPrefetchBytes = 512 << 10;
constexpr Index kMostPixels = 2600, kFewestPixels = 200, kMostWeightRows = 1200;

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
inline Index volume(const Point& size) { return size[0] * size[1] * size[2] * size[3]; }
inline Index dot(const Point& a, const Point& b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]; }
inline Point dense(const Point& size, Index unit) {
  return {size[1] * size[2] * size[3] * unit, size[2] * size[3] * unit, size[3] * unit, unit};
}

// Steps to the next point of a box, the last axis fastest. Returns false after the last.
inline bool advance(Point& point, const Point& size) {
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    if (++point[axis] < size[axis]) return true;
    point[axis] = 0;
  }
  return false;
}

// The size of the fewest equal parts, of about `most` at most, that cover `total` in multiples of `unit`.
inline Index part_of(Index total, Index most, Index unit) {
  const Index parts = ceil_div(total, std::max(unit, most / unit * unit));
  return std::min(total, ceil_div(ceil_div(total, parts), unit) * unit);
}

// Along one axis, tap k of pixel j reads the source at (j * stride + k * dilation + shift) / phases, if that is whole.
// Only an input gradient has several phases: pixels of one phase, j % phases, use the same taps.
struct Axis {
  Index taps, stride, dilation, shift, phases;
  Index low, high;  // Bounds of what the first pixel of any phase reads.

  Axis() = default;
  Axis(const Call& call, int axis) {
    taps = axis == 0 ? 1 : (call.role == kWeight ? call.target : call.factor).size[axis];
    const bool back = call.role == kInput;
    stride = back ? 1 : call.stride[axis];
    phases = back ? call.stride[axis] : 1;
    dilation = back ? -call.dilation[axis] : call.dilation[axis];
    shift = back ? call.padding[axis] : -call.padding[axis];
    low = INT64_MAX, high = INT64_MIN;
    for (Index tap = 0; tap < taps; ++tap) {
      const Index read = reads(phase_of(tap), tap);
      low = std::min(low, read), high = std::max(high, read);
    }
  }

  Index phase_of(Index tap) const { return (-(tap * dilation + shift) % phases + phases) % phases; }
  Index reads(Index phase, Index tap) const { return (phase + tap * dilation + shift) / phases; }
  Index span(Index pixels) const { return (pixels - 1) / phases * stride + high - low + 1; }
};

// A problem is one group of one weight, or, with lanes across groups, a vector of them. A column is a vector too.
struct Plan {
  Axis axes[kAxes];
  Point taps, phases, unit;  // A tile is whole units: it starts at phase 0, and Winograd's patches are 2x2.
  Point pixels, tile, tiles, window;  // The window is the part of the padded source that a tile reads.
  Index problems, columns, channels;
  Index task_columns, task_channels, tasks_of_problem;

  Plan(const Call& call, Index lanes) {
    const bool weight = call.role == kWeight;
    const bool across_groups = call.method == kDepthwise, winograd = call.method == kWinograd;
    for (int axis = 0; axis < kAxes; ++axis) {
      axes[axis] = Axis(call, axis);
      taps[axis] = axes[axis].taps, phases[axis] = axes[axis].phases;
      unit[axis] = winograd && axis >= 2 ? 2 : phases[axis];
    }
    problems = ceil_div(call.weights * call.groups, across_groups ? lanes : 1);
    columns = ceil_div(call.target.channels, across_groups ? 1 : lanes);
    channels = call.source.channels;
    const Index planes = winograd ? 16 : volume(taps), channel_unit = winograd ? lanes : 1;
    task_channels = weight ? part_of(channels, kMostWeightRows / planes, channel_unit) : channels;

    pixels = (weight ? call.factor : call.target).size;
    Point whole = pixels;
    if (winograd) whole[2] += whole[2] % 2, whole[3] += whole[3] % 2;
    set_tile(whole);
    const Index pixel_bytes = task_channels * (across_groups ? kBytes : call.item_size);
    // Room for several columns at once, because a channels-last tensor moves slowly in fewer.
    const Index most_pixels = std::min(kMostPixels, kTargetBytes / kBytes / std::min<Index>(columns, 8));
    while (volume(tile) > kFewestPixels * volume(phases)) {
      const bool fits = volume(tile) <= most_pixels && volume(window) * pixel_bytes <= kSourceBytes;
      const bool enough = weight || problems * volume(tiles) >= call.threads;
      if ((fits && enough) || !halve_tile()) break;
    }

    const Index weight_bytes = task_channels * planes * kBytes, tile_bytes = volume(tile) * kBytes;
    const Index factor_bytes = weight ? tile_bytes : weight_bytes, target_bytes = weight ? weight_bytes : tile_bytes;
    task_columns = part_of(columns, std::min(kFactorBytes / factor_bytes, kTargetBytes / target_bytes), 2);
    while (problems * count_tasks(weight) < call.threads) {
      if (task_columns > 2) task_columns = part_of(columns, task_columns / 2, 2);
      else if (weight && task_channels > channel_unit)
        task_channels = part_of(channels, task_channels / 2, channel_unit);
      else break;
    }
    tasks_of_problem = count_tasks(weight);
  }

 private:
  // A task of a weight gradient sums over all tiles itself, so that the result does not depend on the threads' timing.
  Index count_tasks(bool weight) const {
    return ceil_div(columns, task_columns) * (weight ? ceil_div(channels, task_channels) : volume(tiles));
  }

  void set_tile(const Point& size) {
    tile = size;
    for (int axis = 0; axis < kAxes; ++axis) {
      tiles[axis] = ceil_div(pixels[axis], tile[axis]);
      window[axis] = axes[axis].span(tile[axis]);
    }
  }

  // Cuts the outermost axis, which keeps runs in memory long, unless the windows would then mostly overlap.
  bool halve_tile() {
    for (const Index overlaps : {3, 0})
      for (int axis = 0; axis < kAxes; ++axis) {
        const Axis& a = axes[axis];
        if (tile[axis] <= unit[axis] || window[axis] <= overlaps * (a.high - a.low)) continue;
        Point size = tile;
        size[axis] = ceil_div(ceil_div(tile[axis], 2), unit[axis]) * unit[axis];
        set_tile(size);
        return true;
      }
    return false;
  }
};

}  // namespace abreast::ABREAST_ISA
