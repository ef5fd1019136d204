// How a scan reads its input: as [outer, length, inner], in strips of columns where inner > 1.
#pragma once

#include <mylib/matrix.h>
#include <mylib/tasks.h>

#include <vector>

#include "doubles.h"

namespace mylib {

struct Extents {
  int64_t outer, length, inner;

  static Extents of(const at::Tensor& x, int64_t dim) {
    if (x.dim() == 0) return {1, 1, 1};
    return {c10::multiply_integers(x.sizes().slice(0, dim)), x.size(dim),
            c10::multiply_integers(x.sizes().slice(dim + 1))};
  }

  // Calls body(item, first column, width).
  template <class Body>
  void for_each_strip(const Body& body) const {
    constexpr int64_t kWidest = 2048;  // its totals stay in the first-level cache
    const int64_t threads = threads_for(outer * length * inner);
    const int64_t width =
        std::min(round_up(ceil_div(inner, ceil_div(threads, outer)), 32), kWidest);
    const int64_t strips = ceil_div(inner, width);
    run_ranges(outer * strips, length * std::min(width, inner), [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t col = task % strips * width;
        body(task / strips, col, std::min(width, inner - col));
      }
    });
  }
};

constexpr int kStripRows = 4;

// One strip, in which each lane owns a column and rows stream past, a few at a time.
//
// `advance(total, value, row, col, count)` takes a vector of `count` elements into its total.
template <class T, class Advance>
void scan_strip(const T* x, T* out, int64_t length, int64_t stride, int64_t width, bool reverse,
                const double* initial, const Advance advance) {
  std::vector<Wide> totals(ceil_div(width, kLanes));
  if (initial) std::memcpy(totals.data(), initial, width * sizeof(double));
  const int64_t direction = reverse ? -1 : 1, ahead = kStripRows * direction * stride;
  const auto walk = [&](int64_t first, int rows) MYLIB_ALWAYS {
    const auto column = [&](int64_t col, int64_t count) MYLIB_ALWAYS {
      Wide total = totals[col / kLanes];
      MYLIB_UNROLL
      for (int r = 0; r < rows; ++r) {
        const int64_t row = first + r * direction, at = row * stride + col;
        __builtin_prefetch(x + at + ahead, 0, 2);
        __builtin_prefetch(out + at + ahead, 1, 2);
        advance(total, load_vec(x + at, count), row, col, count);
        store_vec(out + at, total.rounded(), count);
      }
      totals[col / kLanes] = total;
    };
    int64_t col = 0;
    for (; col + kLanes <= width; col += kLanes) column(col, kLanes);
    if (col < width) column(col, width - col);
  };
  int64_t done = 0;
  for (; done + kStripRows <= length; done += kStripRows)
    walk(reverse ? length - 1 - done : done, kStripRows);
  for (; done < length; ++done) walk(reverse ? length - 1 - done : done, 1);
}

}  // namespace mylib
