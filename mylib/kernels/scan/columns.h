// How a scan reads its input: as [outer, length, inner], in strips of columns where inner > 1.
#pragma once

#include "../common/matrix.h"
#include "../common/tasks.h"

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

}  // namespace mylib
