// The register tile that every large product is made of.
//
// One operand is packed so that vectors run along its rows. The other is broadcast one element at
// a time, so it is read where it lies, with any strides. The result is transposed:
//
//   out[col][row] (+)= sum over k of packed[k][row] * other[col][k]
#pragma once

#include <mylib/memory.h>
#include <mylib/simd.h>

namespace mylib {

// 24 sums in 32 registers, or 12 in 16. Either leaves a register spare, without which GCC spills.
// So few columns stay within the ways of one L1 set, even at a stride of whole pages.
constexpr int kTileVectors = kManyRegisters ? 4 : 2;
constexpr int kTileCols = 6;
constexpr int64_t kTileRows = kTileVectors * kLanes;
constexpr int64_t kStepsPerPrefetch = 32;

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
  static MYLIB_INLINE Register add(Register sum, Vec a, Element b) {
    return add_product(sum, a, b);
  }
};

#ifdef __AVX512BF16__
// Each 32-bit word holds two bfloat16 neighbours along k.
struct PairProduct {
  static MYLIB_INLINE Register add(Register sum, Vec a, Vec b) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(Register(a)), "v"(Register(b)));
    return sum;
  }
};
#endif

// Which stride of `other` is 1, in a tile whose panel has no gaps. Known strides become offsets in
// the instructions, and a core that another thread shares is bound by the count of instructions.
enum class Unit { kUnknown, kDepth, kCols };

template <class Product, int Vectors, int Cols, Unit Known>
__attribute__((noinline)) void multiply_tile(const Tile& tile, Prefetcher& prefetcher) {
  Register sums[Cols][Vectors];
  MYLIB_UNROLL
  for (int i = 0; i < Cols * Vectors; ++i) sums[i / Vectors][i % Vectors] = Vec(0.f);

  const float *packed = tile.packed, *other = tile.other;
  const int64_t packed_stride = Known == Unit::kUnknown ? tile.packed_stride : Vectors * kLanes;
  const int64_t col_stride = Known == Unit::kCols ? 1 : tile.col_stride;
  const int64_t depth_stride = Known == Unit::kDepth ? 1 : tile.depth_stride;
  const auto step = [&]() MYLIB_ALWAYS {
    Register rows[Vectors];
    MYLIB_UNROLL
    for (int v = 0; v < Vectors; ++v) rows[v] = in_register(load_vec(packed + v * kLanes));
    MYLIB_UNROLL
    for (int c = 0; c < Cols; ++c) {
      const Element element(other[c * col_stride]);
      MYLIB_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[c][v] = Product::add(sums[c][v], rows[v], element);
    }
    // A panel lies in the second cache, and at a line for each vector the hardware falls behind.
    if constexpr (kLanes * sizeof(float) == kCacheLine && Known != Unit::kUnknown) {
      MYLIB_UNROLL
      for (int v = 0; v < Vectors; ++v) __builtin_prefetch(packed + 8 * packed_stride + v * kLanes);
    }
    packed += packed_stride, other += depth_stride;
  };
  constexpr int64_t kUnrolled = Known == Unit::kUnknown ? 1 : 8;
  const float* const last = packed + tile.depth / kUnrolled * kUnrolled * packed_stride;
  while (packed != last) {
    prefetcher.step();
    const float* const end =
        prefetcher.done() ? last : std::min(last, packed + kStepsPerPrefetch * packed_stride);
    do {
      MYLIB_UNROLL
      for (int i = 0; i < kUnrolled; ++i) step();
    } while (packed != end);
  }
#pragma GCC unroll 1
  for (int64_t left = tile.depth % kUnrolled; left > 0; --left) step();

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
      const bool usual = cols >= kTileCols && tile.packed_stride == v.value * kLanes;
      if (usual && tile.depth_stride == 1)
        return multiply_tile<Product, v.value, kTileCols, Unit::kDepth>(tile, prefetcher);
      if (usual && tile.col_stride == 1)
        return multiply_tile<Product, v.value, kTileCols, Unit::kCols>(tile, prefetcher);
      with_constant<kTileCols>(cols, [&](auto c) {
        multiply_tile<Product, v.value, c.value, Unit::kUnknown>(tile, prefetcher);
      });
    });
    tile.other += kTileCols * tile.col_stride;
    tile.out += kTileCols * tile.out_stride;
  }
}

}  // namespace mylib
