// Products of blocks that are already floats, for kernels that chain several in the cache.
#pragma once

#include "matrix.h"
#include "tile.h"

namespace mylib {

// Floats in rows that are padded to whole vectors.
struct Block {
  float* data;
  int64_t stride;

  // An odd number of cache lines, so that the rows spread over all of a cache's sets.
  static constexpr int64_t stride_for(int64_t width) { return (ceil_div(width, 16) | 1) * 16; }

  float* operator[](int64_t row) const { return data + row * stride; }
  Block from(int64_t row, int64_t col = 0) const { return {(*this)[row] + col, stride}; }
  Matrix matrix(int64_t rows, int64_t cols) const {
    return {data, at::kFloat, rows, cols, stride, 1};
  }
  void load(const Matrix& m) const { copy_to_floats(m, data, stride); }
};

// out (+)= left @ right, where `right` has `width` columns and `left` holds floats.
inline void multiply(const Matrix& left, Block right, int64_t width, Block out, bool accumulate,
                     Prefetcher& prefetcher) {
  for (int64_t col = 0; col < width; col += kTileRows) {
    const Tile tile{right.data + col, right.stride,    static_cast<const float*>(left.data),
                    left.row_stride,  left.col_stride, left.cols,
                    out.data + col,   out.stride,      accumulate};
    multiply_panel(tile, ceil_div(std::min(kTileRows, width - col), kLanes), left.rows, prefetcher);
  }
}

inline void multiply(const Matrix& left, Block right, int64_t width, Block out, bool accumulate) {
  Prefetcher nothing;
  multiply(left, right, width, out, accumulate, nothing);
}

// How often `multiply` advances its prefetcher.
inline int64_t prefetch_steps(const Matrix& left, int64_t width) {
  return ceil_div(left.rows, kTileCols) * ceil_div(width, kTileRows) *
         ceil_div(left.cols, kStepsPerPrefetch);
}

}  // namespace mylib
