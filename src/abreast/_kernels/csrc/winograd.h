// Winograd's F(2x2, 3x3): a patch of 2x2 pixels takes 16 products for each pair of channels, in place of 36.
//
// Source, filter and pixels each have a form with 16 planes, in which a convolution is a matrix product plane by
// plane. Two of the three are transformed and multiplied, and the result is transformed back. The transforms only add,
// subtract and halve, so they lose about as little as a plain sum does. But they turn an infinity into NaN, so
// results that are not finite are reported, and the worker then computes them directly.
#pragma once
#include "multiply.h"
#include "pack.h"
#include "plan.h"

namespace abreast::ABREAST_ISA {

// The transforms along one axis. The last two are the transposes of the two before.
#define TRANSFORM(Name, from, to, ...)                                  \
  struct Name {                                                         \
    static constexpr int kFrom = from, kTo = to;                        \
    template <class V>                                                  \
    static ABREAST_INLINE void apply(const V (&a)[from], V (&b)[to]) {  \
      const V result[to] = {__VA_ARGS__};                               \
      ABREAST_UNROLL                                                    \
      for (int i = 0; i < to; ++i) b[i] = result[i];                    \
    }                                                                   \
  };
TRANSFORM(FromSource, 4, 4, a[0] - a[2], a[1] + a[2], a[2] - a[1], a[1] - a[3])
TRANSFORM(FromFilter, 3, 4, a[0], (a[0] + a[2] + a[1]) / 2, (a[0] + a[2] - a[1]) / 2, a[2])
TRANSFORM(ToPixels, 4, 2, a[0] + a[1] + a[2], a[1] - a[2] - a[3])
TRANSFORM(ToFilter, 4, 3, (a[1] + a[2]) / 2 + a[0], (a[1] - a[2]) / 2, (a[1] + a[2]) / 2 + a[3])
TRANSFORM(FromPixels, 2, 4, a[0], a[0] + a[1], a[0] - a[1], -a[1])
#undef TRANSFORM

// Transforms a square of vectors along both axes. Each side gives the distances between its rows and within one.
// Returns the sum of the results.
template <class Transform, class T>
ABREAST_INLINE auto transform(const T* from, Index from_row, Index from_step, T* to, Index to_row, Index to_step) {
  using V = Vectors<T>;
  constexpr int kFrom = Transform::kFrom, kTo = Transform::kTo;
  typename V::Vector half[kFrom][kTo], before[kFrom], after[kTo], sum{};
  ABREAST_UNROLL
  for (int i = 0; i < kFrom; ++i) {
    ABREAST_UNROLL
    for (int j = 0; j < kFrom; ++j) before[j] = V::load(from + i * from_row + j * from_step);
    Transform::apply(before, half[i]);
  }
  ABREAST_UNROLL
  for (int j = 0; j < kTo; ++j) {
    ABREAST_UNROLL
    for (int i = 0; i < kFrom; ++i) before[i] = half[i][j];
    Transform::apply(before, after);
    ABREAST_UNROLL
    for (int i = 0; i < kTo; ++i) {
      V::store(to + i * to_row + j * to_step, after[i]);
      sum = i + j == 0 ? after[i] : sum + after[i];
    }
  }
  return sum;
}

// Patches that are transformed at once. Tuned as `plan.h` is.
constexpr Index kMostPatches = 66;

// Works on a `Worker`'s packed buffers: a channels-last window, filters [column][channel][9] and tiles [column][pixel].
template <class T>
class Winograd {
 public:
  Winograd(const Plan& plan, Index role, const Point& window_stride, const Point& tile_stride, Prefetcher& ahead)
      : ahead(ahead), role(role), window_stride(window_stride), tile_stride(tile_stride),
        most(std::min(kMostPatches, volume(plan.tile) / 4)),
        patch_pitch(spread<T>(ceil_div(plan.task_channels, kLanes) * kLanes)),
        source_plane(spread<T>(most * patch_pitch)),
        filter_pitch(spread<T>(plan.task_channels * kLanes)), filter_plane(spread<T>(plan.task_columns * filter_pitch)),
        pixel_pitch(spread<T>(most * kLanes)), pixel_plane(spread<T>(2 * pixel_pitch)),
        memory(2 * kLanes + 16 * (source_plane + filter_plane + pixel_plane)), zeros(memory.data),
        sources(zeros + 2 * kLanes), filters(sources + 16 * source_plane), pixels(filters + 16 * filter_plane) {
    std::fill(zeros, sources, T(0));
  }

  void select(Index depth, const Point& size) {
    channels.resize(depth);
    for (Index i = 0; i < depth; ++i) channels[i] = {i, i * kLanes};
    if (std::exchange(tile_size, size) == size) return;
    const Point count{size[0], size[1], ceil_div(size[2], 2), ceil_div(size[3], 2)};
    Point patch{};
    patches.clear();
    do {
      const Point corner{patch[0], patch[1], 2 * patch[2], 2 * patch[3]};
      patches.push_back({dot(corner, window_stride), dot(corner, tile_stride)});
    } while (advance(patch, count));
  }

  // An input gradient meets the filter back to front.
  void read_filters(const T* packed, Index pitch, Index columns) {
    const Index step = role == kInput ? -kLanes : kLanes, plane = filter_plane;
    for (Index column = 0; column < columns; ++column) {
      const T* from = packed + column * pitch + (role == kInput ? 8 * kLanes : 0);
      T* to = filters + column * filter_pitch;
      for (Index left = channels.size(); left > 0; --left, from += 9 * kLanes, to += kLanes)
        transform<FromFilter>(from, 3 * step, step, to, 4 * plane, plane);
    }
  }

  // Returns whether all are finite.
  bool write_filters(T* packed, Index pitch, Index columns) const {
    const Index plane = filter_plane;
    Vector sum{};
    for (Index column = 0; column < columns; ++column) {
      const T* from = filters + column * filter_pitch;
      T* to = packed + column * pitch;
      for (Index left = channels.size(); left > 0; --left, from += kLanes, to += 9 * kLanes)
        sum += transform<ToFilter>(from, 4 * plane, plane, to, 3 * kLanes, kLanes);
    }
    return is_finite(sum);
  }

  // Returns whether all pixels are finite.
  bool fill_tile(const T* window, T* tile, Index pitch, Index columns, const T* bias) {
    Vector sum{};
    each_block(window, columns, [&](const Offsets* patch, Index column, Index width) {
      for (Index plane = 0; plane < 16; ++plane) {
        // Plane (1, 1) is added once to each of a patch's pixels, so it can carry the bias.
        const T* const start = plane == 5 ? bias + column * kLanes : zeros;
        const Product<T> product{sources + plane * source_plane, filters + plane * filter_plane + column * filter_pitch,
                                 pixels + plane * pixel_plane, filter_pitch, pixel_pitch, start, ahead};
        multiply<T, false>(product, block, channels, width);
      }
      sum += move_pixels<true>(tile + column * pitch, pitch, width, patch);
    });
    return is_finite(sum);
  }

  // Adds what a tile of the output's gradient contributes to the filters. `first` starts the sums.
  void add_tile(const T* window, T* tile, Index pitch, Index columns, bool first) {
    each_block(window, columns, [&](const Offsets* patch, Index column, Index width) {
      move_pixels<false>(tile + column * pitch, pitch, width, patch);
      const T* const start = first && patch == patches.data() ? zeros : nullptr;
      for (Index plane = 0; plane < 16; ++plane) {
        const Product<T> product{sources + plane * source_plane, pixels + plane * pixel_plane,
                                 filters + plane * filter_plane + column * filter_pitch, pixel_pitch, filter_pitch,
                                 start, ahead};
        multiply<T, false>(product, channels, block, width);
      }
    });
  }

 private:
  using Vector = typename Vectors<T>::Vector;
  static constexpr Index kLanes = Vectors<T>::kLanes;
  Prefetcher& ahead;
  const Index role;
  const Point window_stride, tile_stride;
  const Index most, patch_pitch, source_plane, filter_pitch, filter_plane, pixel_pitch, pixel_plane;
  Buffer<T> memory;
  T *const zeros, *const sources, *const filters, *const pixels;
  Point tile_size{};
  Table patches;          // In the window and in the tile.
  Table block, channels;  // In a plane of the sources, and in one of the pixels or of the filters.

  static bool is_finite(Vector values) {
    bool finite = true;
    for (int lane = 0; lane < kLanes; ++lane) finite &= values[lane] - values[lane] == 0;
    return finite;
  }

  // Transforms the window a block of patches at a time, and calls `work` for each block and pair of columns.
  template <class Work>
  ABREAST_INLINE void each_block(const T* window, Index columns, const Work& work) {
    const Index total = patches.size(), size = part_of(total, most, 1);
    for (Index done = 0; done < total; done += size) {
      read_sources(window, patches.data() + done, std::min(size, total - done));
      for (Index column = 0; column < columns; column += 2)
        work(patches.data() + done, column, std::min<Index>(2, columns - column));
    }
  }

  void read_sources(const T* window, const Offsets* patch, Index count) {
    const Index row = window_stride[2], step = window_stride[3], plane = source_plane, depth = channels.size();
    block.resize(count);
    for (Index i = 0; i < count; ++i) {
      block[i] = {i * patch_pitch, i * kLanes};
      const T* const from = window + patch[i].source;
      T* const to = sources + i * patch_pitch;
      for (Index channel = 0; channel < depth; channel += kLanes)
        transform<FromSource>(from + channel, row, step, to + channel, 4 * plane, plane);
    }
  }

  // Returns the sum of what it writes to the tile.
  template <bool kToTile>
  Vector move_pixels(T* tile, Index pitch, Index columns, const Offsets* patch) const {
    const Index row = tile_stride[2], plane = pixel_plane, count = block.size();
    Vector sum{};
    for (Index column = 0; column < columns; ++column, tile += pitch) {
      T* planes = pixels + column * pixel_pitch;
      for (Index i = 0; i < count; ++i, planes += kLanes) {
        if (kToTile) sum += transform<ToPixels>(planes, 4 * plane, plane, tile + patch[i].other, row, kLanes);
        else transform<FromPixels>(tile + patch[i].other, row, kLanes, planes, 4 * plane, plane);
      }
    }
    return sum;
  }
};

}  // namespace abreast::ABREAST_ISA
