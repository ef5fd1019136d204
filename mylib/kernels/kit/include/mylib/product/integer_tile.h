// The arithmetic of a tiled product whose input and weights are both small integers.
//
// Both are widened to 16 bits, less their zero points, so every sum is exact. The 8-bit multiply of
// AVX2 would saturate, and needs a second multiply to widen its results.
#pragma once

#include <mylib/integers.h>
#include <mylib/product/tiled.h>

namespace mylib {

// As `multiply_tile`, on runs. Of the columns, all are read and the first `cols` are written.
template <int Vectors>
__attribute__((noinline)) void multiply_runs(const Tile& tile, int64_t pairs, bool has_offsets,
                                             int64_t cols, Prefetcher& prefetcher) {
  constexpr int64_t kHeight = Vectors * kLanes;
  const float *packed = tile.packed, *other = tile.other;
  alignas(kCacheLine) float totals[kTileCols][kHeight];
  MYLIB_UNROLL
  for (int i = 0; i < kTileCols * Vectors; ++i) store_vec(totals[0] + i * kLanes, Vec(0.f));

  for (const float* const last = packed + tile.depth * kHeight; packed != last;) {
    Ints sums[kTileCols][Vectors];
    MYLIB_UNROLL
    for (int i = 0; i < kTileCols * Vectors; ++i) sums[i / Vectors][i % Vectors] = Ints{};
    for (const float* const scales = packed + pairs * kHeight; packed != scales;) {
      prefetcher.step();
      const float* const end =
          prefetcher.done() ? scales : std::min(scales, packed + kStepsPerPrefetch * kHeight);
      do {
        MYLIB_UNROLL
        for (int i = 0; i < 8; ++i, packed += kHeight, ++other) {
          Ints rows[Vectors];
          MYLIB_UNROLL
          for (int v = 0; v < Vectors; ++v)
            rows[v] = bits_of(in_register(load_vec(packed + v * kLanes)));
          MYLIB_UNROLL
          for (int c = 0; c < kTileCols; ++c) {
            const Ints pair = bits_of(Vec(other[c * kStagingStride]));
            MYLIB_UNROLL
            for (int v = 0; v < Vectors; ++v)
              sums[c][v] = add_pair_products(sums[c][v], rows[v], pair);
          }
        }
      } while (packed != end);
    }
    const auto add_to_totals = [&](auto with_offsets) __attribute__((always_inline)) {
      MYLIB_UNROLL
      for (int c = 0; c < kTileCols; ++c) {
        const Vec scale(other[c * kStagingStride]), offset(other[c * kStagingStride + 1]);
        MYLIB_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          Vec total = load_vec(totals[c] + v * kLanes);
          if (with_offsets) total = fmadd(load_vec(packed + kHeight + v * kLanes), offset, total);
          const Vec sum = to_floats(sums[c][v]) * load_vec(packed + v * kLanes);
          store_vec(totals[c] + v * kLanes, fmadd(sum, scale, total));
        }
      }
    };
    has_offsets ? add_to_totals(std::true_type()) : add_to_totals(std::false_type());
    packed += 2 * kHeight, other += 2;
  }

  for (int64_t c = 0; c < cols; ++c) {
    MYLIB_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* const to = tile.out + c * tile.out_stride + v * kLanes;
      const Vec total = load_vec(totals[c] + v * kLanes);
      store_vec(to, tile.accumulate ? total + load_vec(to) : total);
    }
  }
}

struct IntegerArithmetic {
  Runs runs;
  bool has_offsets;

  int64_t unit() const { return runs.words(); }

  Matrix stage(const Weight& weight, const Matrix& stored, int64_t row, int64_t k,
               int64_t depth) const {
    float* const words = staging();
    weight.widen(row, stored.rows, k / unit(), depth / unit(), runs, words, kStagingStride);
    return {words, at::kFloat, stored.rows, depth, kStagingStride, 1};
  }

  template <class Hook>
  void multiply(Tile tile, int64_t vectors, int64_t cols, Prefetcher& prefetcher,
                const Hook& before_tile) const {
    for (; cols > 0; cols -= kTileCols) {
      before_tile();
      with_constant<kTileVectors>(vectors, [&](auto v) {
        multiply_runs<v.value>(tile, runs.size / 2, has_offsets, std::min<int64_t>(cols, kTileCols),
                               prefetcher);
      });
      tile.other += kTileCols * tile.col_stride;
      tile.out += kTileCols * tile.out_stride;
    }
  }
};

}  // namespace mylib
