// Vectors of the width that the including file chose, and transposes between them and rows in memory.
#pragma once

#define ABREAST_INLINE inline __attribute__((always_inline))
#define ABREAST_UNROLL _Pragma("GCC unroll 16")

namespace abreast::ABREAST_ISA {

constexpr int kBytes = ABREAST_VECTOR_BYTES;

// A vector is made of 16-byte pieces. Shuffles within a piece are cheap everywhere, so transposes use no others.
template <class T>
struct Vectors {
  typedef T Vector __attribute__((vector_size(kBytes)));
  static constexpr int kLanes = kBytes / sizeof(T), kPiece = 16 / sizeof(T);

  static ABREAST_INLINE Vector load(const T* from) {
    Vector value;
    std::memcpy(&value, from, kBytes);
    return value;
  }

  static ABREAST_INLINE void store(T* to, Vector value) { std::memcpy(to, &value, kBytes); }

  static ABREAST_INLINE Vector broadcast(T value) { return value - Vector{}; }

  static ABREAST_INLINE Vector zero_first(Vector value, Index lanes) {
    Vector index;
    ABREAST_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) index[lane] = lane;
    return index < broadcast(lanes) ? Vector{} : value;
  }

  static ABREAST_INLINE T sum(Vector value) {
    typedef T Piece __attribute__((vector_size(16)));
    Piece pieces[kBytes / 16];
    std::memcpy(pieces, &value, kBytes);
    ABREAST_UNROLL
    for (int i = 1; i < kBytes / 16; ++i) pieces[0] += pieces[i];
    const Piece all = pieces[0];
    if constexpr (kPiece == 2) return all[0] + all[1];
    else return (all[0] + all[2]) + (all[1] + all[3]);
  }

  // Piece i comes from row i * kPiece.
  static ABREAST_INLINE Vector load_pieces(T* const* rows, Index at) {
#if defined(ABREAST_AVX)
#define PIECE(i) _mm_loadu_ps(reinterpret_cast<const float*>(rows[i * kPiece] + at))
#if ABREAST_VECTOR_BYTES == 32
    return (Vector)_mm256_insertf128_ps(_mm256_castps128_ps256(PIECE(0)), PIECE(1), 1);
#else
    const __m512 half = _mm512_insertf32x4(_mm512_castps128_ps512(PIECE(0)), PIECE(1), 1);
    return (Vector)_mm512_insertf32x4(_mm512_insertf32x4(half, PIECE(2), 2), PIECE(3), 3);
#endif
#undef PIECE
#else
    T values[kLanes];
    for (int lane = 0; lane < kLanes; lane += kPiece) std::memcpy(values + lane, rows[lane] + at, 16);
    return load(values);
#endif
  }

  static ABREAST_INLINE void store_pieces(T* const* rows, Index at, Vector value) {
#if defined(ABREAST_AVX)
#define PIECE(i, piece) _mm_storeu_ps(reinterpret_cast<float*>(rows[i * kPiece] + at), piece)
#if ABREAST_VECTOR_BYTES == 32
    PIECE(0, _mm256_castps256_ps128((__m256)value));
    PIECE(1, _mm256_extractf128_ps((__m256)value, 1));
#else
    PIECE(0, _mm512_castps512_ps128((__m512)value));
    PIECE(1, _mm512_extractf32x4_ps((__m512)value, 1));
    PIECE(2, _mm512_extractf32x4_ps((__m512)value, 2));
    PIECE(3, _mm512_extractf32x4_ps((__m512)value, 3));
#endif
#undef PIECE
#else
    T values[kLanes];
    store(values, value);
    for (int lane = 0; lane < kLanes; lane += kPiece) std::memcpy(rows[lane] + at, values + lane, 16);
#endif
  }

  // Interleaves the lower or the upper halves of each piece of a and b.
  template <int kUpper, int... kLane>
  static ABREAST_INLINE Vector zip(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
#define SOURCE kLane / kPiece * kPiece + kLane % kPiece / 2 + kUpper * kPiece / 2 + kLane % 2 * kLanes
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (SOURCE)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){(SOURCE)...});
#endif
#undef SOURCE
  }

  // Transposes the square that each piece forms over the vectors.
  static ABREAST_INLINE void transpose_pieces(Vector (&square)[kPiece]) {
    constexpr std::make_integer_sequence<int, kLanes> lanes;
    ABREAST_UNROLL
    for (int round = 1; round < kPiece; round *= 2) {
      Vector next[kPiece];
      ABREAST_UNROLL
      for (int i = 0; i < kPiece / 2; ++i) {
        next[2 * i] = zip<0>(square[i], square[i + kPiece / 2], lanes);
        next[2 * i + 1] = zip<1>(square[i], square[i + kPiece / 2], lanes);
      }
      ABREAST_UNROLL
      for (int i = 0; i < kPiece; ++i) square[i] = next[i];
    }
  }

  // Moves kPiece elements of each row to or from kPiece vectors, `step` apart, that have one row in each lane.
  template <bool kToRows>
  static ABREAST_INLINE void transpose(T* const* rows, Index at, T* vectors, Index step) {
    Vector square[kPiece];
    ABREAST_UNROLL
    for (int i = 0; i < kPiece; ++i) square[i] = kToRows ? load(vectors + i * step) : load_pieces(rows + i, at);
    transpose_pieces(square);
    ABREAST_UNROLL
    for (int i = 0; i < kPiece; ++i) {
      if (kToRows) store_pieces(rows + i, at, square[i]);
      else store(vectors + i * step, square[i]);
    }
  }
};

}  // namespace abreast::ABREAST_ISA
