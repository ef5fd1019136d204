// Products of blocks that are already floats, for kernels that chain several in the cache.
#pragma once

#include <mylib/matrix.h>
#include <mylib/tile.h>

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

// A matrix cut into panels of kTileRows columns, each of which lies without gaps.
struct Panels {
  float* data;
  int64_t rows, cols;

  // The panel that starts at `col`.
  Block at(int64_t col) const {
    return {data + col * rows, std::min(kTileRows, round_up(cols - col, kLanes))};
  }

  Panels part(int64_t col, int64_t width) const { return {data + col * rows, rows, width}; }

  // Goes along the rows where it can: coming back to a far row would miss the caches again.
  void load(const Matrix& m) const {
    const int64_t whole = m.col_stride == 1 ? cols / kTileRows * kTileRows : 0;
    m.visit([&, self = *this, m](auto* from) {
      for (int64_t r = 0; whole && r < m.rows; ++r, from += m.row_stride) {
        float* to = self.data + r * kTileRows;
        for (int64_t col = 0; col < whole; col += kTileRows, to += self.rows * kTileRows) {
          MYLIB_UNROLL
          for (int c = 0; c < kTileRows; c += kLanes) store_vec(to + c, load_vec(from + col + c));
        }
      }
    });
    for (int64_t col = whole; col < cols; col += kTileRows)
      at(col).load(m.block(0, m.rows, col, std::min(kTileRows, cols - col)));
  }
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

inline void multiply(const Matrix& left, const Panels& right, Block out, bool accumulate,
                     Prefetcher& prefetcher) {
  for (int64_t col = 0; col < right.cols; col += kTileRows) {
    const int64_t width = std::min(kTileRows, right.cols - col);
    multiply(left, right.at(col), width, out.from(0, col), accumulate, prefetcher);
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
