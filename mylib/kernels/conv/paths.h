// Which way a convolution is computed. That never rests on the number of threads.
#pragma once

#include <mylib/few_rows.h>

#include "depthwise.h"
#include "direct.h"
#include "winograd.h"

namespace mylib {

// For a few pixels, as after a pooling, the weight is read once where it lies. False if it cannot
// be.
inline bool convolve_few(const Convolution& conv, const Filter& filter, const Result& result) {
  if (conv.pixels() > kRowsAtOnce || conv.groups > 1 || !conv.is_pointwise()) return false;
  const std::optional<Matrix> x = conv.x.as_matrix(conv.inputs);
  const Matrix weight = filter.memory_of(0, conv.outputs, {0, 1, 0, conv.inputs});
  if (!x || weight.dtype != at::kFloat) return false;
  constexpr int64_t kWidth = 96;
  const int64_t threads = threads_for(conv.work());
  const Partition cols = Partition::in_blocks_of(kWidth, conv.outputs).for_threads(threads, {4, 4});
  run_tasks(cols.count, threads, [&](int64_t task) {
    const int64_t first = cols.begin(task), width = cols.length(task);
    thread_local Scratch scratch;
    const Block rows{scratch.get(x->rows * Block::stride_for(x->cols)), Block::stride_for(x->cols)};
    rows.load(*x);
    for (int64_t r = 0; conv.gate.data && r < x->rows; ++r) {
      const float* const factors = conv.gate[r / (x->rows / conv.batch)];
      for (int64_t c = 0; c < x->cols; c += kLanes)
        store_vec(rows[r] + c, load_vec(rows[r] + c) * load_vec(factors + c));
    }
    alignas(kCacheLine) float sums[kRowsAtOnce * kWidth] = {};
    dot_rows<float>({rows.data, x->rows, rows.stride}, weight.block(first, width, 0, x->cols), sums,
                    kWidth);
    result.finish(0, x->rows, first, width, {sums, kWidth});
  });
  return true;
}

// The bits of a pixel do not depend on which others are computed with it.
inline void convolve_directly(const Convolution& conv, const Filter& filter, const Result& result) {
  if (DepthwiseConvolution::suits(conv) && !conv.gate.data)
    return DepthwiseConvolution(conv, filter, result).run();
  DirectConvolution(conv, filter, result).run();
}

inline void convolve(const Convolution& conv, const Filter& filter, const Result& result) {
  if (convolve_few(conv, filter, result)) return;
  if (WinogradConvolution::suits(conv) && WinogradConvolution(conv, filter, result).run()) return;
  convolve_directly(conv, filter, result);
}

}  // namespace mylib
