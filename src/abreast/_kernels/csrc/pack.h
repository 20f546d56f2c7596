// Copies between a box of a tensor, with any strides, and a thread's packed buffers.
#pragma once
#include "vectors.h"

namespace abreast::ABREAST_ISA {

// Uninitialised memory that starts at a cache line.
template <class T>
struct Buffer {
  std::unique_ptr<T[]> memory;
  T* data = nullptr;

  Buffer() = default;
  explicit Buffer(Index size) : memory(new T[size + 64 / sizeof(T)]) {
    data = memory.get() + -reinterpret_cast<std::uintptr_t>(memory.get()) % 64 / sizeof(T);
  }
};

// Rows a large power of two apart would all compete for a few sets of the cache.
template <class T>
Index spread(Index pitch) {
  return pitch * sizeof(T) % 256 == 0 ? pitch + 64 / sizeof(T) : pitch;
}

// Nested loops over a box, with its strides on both sides. Loop 0 is the innermost.
struct Loops {
  struct Loop { Index size, tensor, packed; };
  static constexpr int kDepth = kAxes + 1;
  Loop loop[kDepth];

  // Orders the loops to follow the tensor through memory, and merges those that continue each other.
  Loops(Loop channel, const Point& size, const Point& tensor, const Point& packed) {
    int depth = 0;
    for (int axis = kAxes - 1; axis >= -1; --axis) {
      const Loop next = axis < 0 ? channel : Loop{size[axis], tensor[axis], packed[axis]};
      if (next.size == 1) continue;
      int at = depth++;
      for (; at > 0 && loop[at - 1].tensor > next.tensor; --at) loop[at] = loop[at - 1];
      loop[at] = next;
    }
    int kept = 0;
    for (int i = 0; i < depth; ++i) {
      Loop& last = loop[kept ? kept - 1 : 0];
      const bool continues = loop[i].tensor == last.size * last.tensor && loop[i].packed == last.size * last.packed;
      if (kept && continues) last.size *= loop[i].size;
      else loop[kept++] = loop[i];
    }
    while (kept < kDepth) loop[kept++] = {1, 0, 0};
  }

  // Calls `run(tensor offset, packed offset)` at the start of each innermost loop.
  template <class Run>
  ABREAST_INLINE void each(const Run& run) const {
    const Loop a = loop[4], b = loop[3], c = loop[2], d = loop[1];
    for (Index i = 0; i < a.size; ++i)
      for (Index j = 0; j < b.size; ++j)
        for (Index k = 0; k < c.size; ++k) {
          Index tensor = i * a.tensor + j * b.tensor + k * c.tensor;
          Index packed = i * a.packed + j * b.packed + k * c.packed;
          for (Index left = d.size; left > 0; --left, tensor += d.tensor, packed += d.packed) run(tensor, packed);
        }
  }
};

// Runs are short, so a call to memcpy would cost more than the copy. The last block overlaps the one before.
template <class T, int kBlock>
struct CopyRun {
  const T* tensor;
  T* packed;
  Index size;
  ABREAST_INLINE void operator()(Index from, Index to) const {
    for (Index i = 0; i < size - kBlock; i += kBlock) copy(from + i, to + i);
    copy(from + size - kBlock, to + size - kBlock);
  }
  ABREAST_INLINE void copy(Index from, Index to) const {
    typedef T Block __attribute__((vector_size(kBlock * sizeof(T))));
    Block block;
    std::memcpy(&block, tensor + from, sizeof block);
    asm("" ::: "memory");  // Or the compiler turns the loop back into a call.
    std::memcpy(packed + to, &block, sizeof block);
  }
};

template <class T>
struct StridedRun {
  const T* tensor;
  T* packed;
  Loops::Loop loop;
  ABREAST_INLINE void operator()(Index from, Index to) const {
    for (Index i = 0; i < loop.size; ++i) packed[to + i * loop.packed] = tensor[from + i * loop.tensor];
  }
};

// Packs a box whose elements stay scalars.
template <class T>
void pack_scalars(const Loops& loops, const T* tensor, T* packed) {
  using V = Vectors<T>;
  const Loops::Loop inner = loops.loop[0];
  const Index run = inner.tensor == 1 && inner.packed == 1 ? inner.size : 0;
  if (run >= V::kLanes) loops.each(CopyRun<T, V::kLanes>{tensor, packed, run});
  else if (run >= V::kPiece) loops.each(CopyRun<T, V::kPiece>{tensor, packed, run});
  else loops.each(StridedRun<T>{tensor, packed, inner});
}

// Where each lane of a vector lives in a tensor. Spare lanes repeat the last: they then compute, and store, the same
// values as it does, so that nothing needs a mask.
template <class T>
struct Lanes {
  T* start[Vectors<T>::kLanes];
};

enum class Way { kAdjacent, kTransposed, kOneByOne };

template <class T, bool kToTensor, Way kWay>
struct VectorRun {
  using V = Vectors<T>;
  Lanes<T> lanes;
  T* packed;
  Loops::Loop loop;

  ABREAST_INLINE void operator()(Index at, Index to) const {
    T* vector = packed + to;
    if constexpr (kWay == Way::kTransposed) {
      const Index last = loop.size - V::kPiece;
      for (Index i = 0; i < last; i += V::kPiece)
        V::template transpose<kToTensor>(lanes.start, at + i, vector + i * loop.packed, loop.packed);
      V::template transpose<kToTensor>(lanes.start, at + last, vector + last * loop.packed, loop.packed);
    } else {
      for (Index left = loop.size; left > 0; --left, at += loop.tensor, vector += loop.packed) {
        if constexpr (kWay == Way::kAdjacent) {
          if (kToTensor) V::store(lanes.start[0] + at, V::load(vector));
          else V::store(vector, V::load(lanes.start[0] + at));
        } else {
          ABREAST_UNROLL
          for (int lane = 0; lane < V::kLanes; ++lane) {
            if (kToTensor) lanes.start[lane][at] = vector[lane];
            else vector[lane] = lanes.start[lane][at];
          }
        }
      }
    }
  }
};

// Packs or unpacks a box whose elements are vectors, each lane from its own place in the tensor.
template <bool kToTensor, class T>
void move_vectors(const Loops& loops, const Lanes<T>& lanes, T* packed) {
  using V = Vectors<T>;
  const Loops::Loop inner = loops.loop[0];
  bool adjacent = true;
  for (int lane = 1; lane < V::kLanes; ++lane) adjacent &= lanes.start[lane] == lanes.start[0] + lane;
  if (adjacent) loops.each(VectorRun<T, kToTensor, Way::kAdjacent>{lanes, packed, inner});
  else if (inner.tensor == 1 && inner.size >= V::kPiece)
    loops.each(VectorRun<T, kToTensor, Way::kTransposed>{lanes, packed, inner});
  else loops.each(VectorRun<T, kToTensor, Way::kOneByOne>{lanes, packed, inner});
}

}  // namespace abreast::ABREAST_ISA
