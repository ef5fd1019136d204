// The register tile that every large product is made of.
//
// One operand is packed so that vectors run along its rows. The other is broadcast one element at
// a time, so it is read where it lies, with any strides. The result is transposed:
//
//   out[col][row] (+)= sum over k of packed[k][row] * other[col][k]
#pragma once

#include "memory.h"
#include "simd.h"

namespace mylib {

// 24 sums in 32 registers, or 12 in 16. Of the shapes with 12, three vectors by four columns needs
// the fewest loads, which counts where a core is shared. So few columns stay within the ways of one
// L1 set, even when their stride is a multiple of the page size.
constexpr int kTileVectors = kManyRegisters ? 4 : 3;
constexpr int kTileCols = kManyRegisters ? 6 : 4;
constexpr int64_t kTileRows = kTileVectors * kLanes;
constexpr int64_t kStepsPerPrefetch = 16;

struct Tile {
  const float* packed;
  int64_t packed_stride;
  const float* other;
  int64_t col_stride, depth_stride;
  int64_t depth;  // at least 1
  float* out;
  int64_t out_stride;
  bool accumulate;
};

struct FloatProduct {
  static MYLIB_INLINE Vec add(Vec a, Vec b, Vec sum) { return fmadd(a, b, sum); }
};

#ifdef __AVX512BF16__
// Each 32-bit word holds two bfloat16 neighbours along k.
struct PairProduct {
  static MYLIB_INLINE Vec add(Vec a, Vec b, Vec sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)(__m512)a, (__m512bh)(__m512)b);
  }
};
#endif

template <class Product, int Vectors, int Cols>
__attribute__((noinline)) void multiply_tile(const Tile& tile, Prefetcher& prefetcher) {
  Register sums[Cols][Vectors];
  MYLIB_UNROLL
  for (int i = 0; i < Cols * Vectors; ++i) sums[i / Vectors][i % Vectors] = Vec(0.f);

  const float *packed = tile.packed, *other = tile.other;
  const int64_t packed_stride = tile.packed_stride;
  const int64_t col_stride = tile.col_stride, depth_stride = tile.depth_stride;
  const float* const last = packed + tile.depth * packed_stride;
  do {
    prefetcher.step();
    const float* const end =
        prefetcher.done() ? last : std::min(last, packed + kStepsPerPrefetch * packed_stride);
    do {
      Register rows[Vectors];
      MYLIB_UNROLL
      for (int v = 0; v < Vectors; ++v) rows[v] = in_register(load_vec(packed + v * kLanes));
      MYLIB_UNROLL
      for (int c = 0; c < Cols; ++c) {
        const Vec element(other[c * col_stride]);
        MYLIB_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[c][v] = Product::add(rows[v], element, sums[c][v]);
      }
      packed += packed_stride, other += depth_stride;
    } while (packed != end);
  } while (packed != last);

  // Adding at the end sums in two levels, which keeps the error of a long product small.
  float* const out = tile.out;
  const int64_t out_stride = tile.out_stride;
  const bool accumulate = tile.accumulate;
  MYLIB_UNROLL
  for (int c = 0; c < Cols; ++c) {
    MYLIB_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* to = out + c * out_stride + v * kLanes;
      store_vec(to, accumulate ? Vec(sums[c][v]) + load_vec(to) : Vec(sums[c][v]));
    }
  }
}

// One panel of at most kTileVectors vectors, against any number of columns.
template <class Product = FloatProduct, class Hook = void (*)()>
void multiply_panel(
    Tile tile, int64_t vectors, int64_t cols, Prefetcher& prefetcher,
    const Hook& before_tile = [] {}) {
  for (; cols > 0; cols -= kTileCols) {
    before_tile();
    with_constant<kTileVectors>(vectors, [&](auto v) {
      with_constant<kTileCols>(
          cols, [&](auto c) { multiply_tile<Product, v.value, c.value>(tile, prefetcher); });
    });
    tile.other += kTileCols * tile.col_stride;
    tile.out += kTileCols * tile.out_stride;
  }
}

}  // namespace mylib
