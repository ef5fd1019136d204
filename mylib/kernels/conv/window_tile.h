// The register tile of a convolution. Each pixel has a pointer of its own, so windows are read
// where they lie.
#pragma once

#include <span>

#include "result.h"

namespace mylib {

// Floats that lie side by side in a window, from its corner.
struct Run {
  int64_t offset, length;
};

// A panel of few vectors takes more pixels, or the sums would wait for one another.
constexpr int kMostPixels = 2 * kTileCols, kNarrowVectors = kTileVectors / 2;

struct WindowTile {
  const float* packed;
  const float* const* corners;
  std::span<const Run> runs;
  Block earlier;  // sums to add, or no data
  Block out;
  const Tail* tail;  // or null
  int64_t pixel, channel;
};

template <int Vectors, int Pixels>
__attribute__((noinline)) void multiply_windows(const WindowTile& tile, Prefetcher& prefetcher) {
  Register sums[Pixels][Vectors];
  const auto each = [&](const auto& function) MYLIB_ALWAYS {
    MYLIB_UNROLL
    for (int i = 0; i < Pixels * Vectors; ++i)
      function(sums[i / Vectors][i % Vectors], i / Vectors, i % Vectors * kLanes);
  };
  each([](Register& sum, int, int) MYLIB_ALWAYS { sum = Vec(0.f); });
  const float* packed = tile.packed;
  for (const Run run : tile.runs) {
    for (int64_t k = run.offset, end = k + run.length; k < end;) {
      prefetcher.step();
      const int64_t stop = prefetcher.done() ? end : std::min(end, k + kStepsPerPrefetch);
      const float* corners[Pixels];
      MYLIB_UNROLL
      for (int p = 0; p < Pixels; ++p) corners[p] = tile.corners[p];
      const auto step = [&](int ahead) MYLIB_ALWAYS {
        Register weights[Vectors];
        MYLIB_UNROLL
        for (int v = 0; v < Vectors; ++v)
          weights[v] = in_register(load_vec(packed + (ahead * Vectors + v) * kLanes));
        MYLIB_UNROLL
        for (int p = 0; p < Pixels; ++p) {
          const Element element(corners[p][k + ahead]);
          MYLIB_UNROLL
          for (int v = 0; v < Vectors; ++v)
            sums[p][v] = add_product(sums[p][v], weights[v], element);
        }
        if constexpr (kLanes * sizeof(float) == kCacheLine && Vectors > 1) {  // as in tile.h
          MYLIB_UNROLL
          for (int v = 0; v < Vectors; ++v)
            __builtin_prefetch(packed + ((8 + ahead) * Vectors + v) * kLanes);
        }
      };
      constexpr int kUnrolled = 4;
      for (; k + kUnrolled <= stop; k += kUnrolled, packed += kUnrolled * Vectors * kLanes) {
        MYLIB_UNROLL
        for (int i = 0; i < kUnrolled; ++i) step(i);
        asm("" : "+r"(k));  // or GCC would advance a pointer for each pixel
      }
#pragma GCC unroll 1
      for (; k < stop; ++k, packed += Vectors * kLanes) step(0);
    }
  }
  if (const Block earlier = tile.earlier; earlier.data)
    each([&](Register& sum, int p, int c)
             MYLIB_ALWAYS { sum = Vec(sum) + load_vec(earlier[p] + c); });
  if (tile.tail) tile.tail->apply(sums, tile.pixel, tile.channel);
  const Block out = tile.out;
  each([&](Register& sum, int p, int c) MYLIB_ALWAYS { store_vec(out[p] + c, sum); });
}

// How many pixels the tile for `count` of them computes.
inline int64_t tile_pixels(int64_t count) {
  return count > kTileCols ? kMostPixels : round_up(count, 2);
}

inline void multiply_windows(const WindowTile& tile, int64_t vectors, int64_t pixels,
                             Prefetcher& prefetcher) {
  with_constant<kTileVectors>(vectors, [&](auto v) {
    if constexpr (v.value <= kNarrowVectors) {
      if (pixels == kMostPixels) return multiply_windows<v.value, kMostPixels>(tile, prefetcher);
    }
    with_constant<kTileCols / 2>(pixels / 2, [&](auto pairs) {
      multiply_windows<v.value, 2 * pairs.value>(tile, prefetcher);
    });
  });
}

}  // namespace mylib
