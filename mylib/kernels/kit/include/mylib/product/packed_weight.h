// Products of many rows, with vectors along the output's columns.
//
// Here it is the weight that passes through a buffer, one slice at a time, while the input is read
// where it lies and the result needs no transposing. That suits a weight that is stored by input
// feature, as in a backward pass, and one that is small or thin.
#pragma once

#include <mylib/blocks.h>
#include <mylib/product/problem.h>
#include <mylib/tasks.h>

namespace mylib {

class PackedWeightProduct {
 public:
  // Whether this copies fewer elements than TiledProduct would.
  static bool suits(const Matrix& x, std::span<const Problem> problems) {
    if (!std::ranges::all_of(problems, [](const Problem& p) {
          return p.count() == 1 && p.weights[0]->only_converts();
        }))
      return false;
    const Matrix& w = problems[0].stored[0];
    const int64_t cols = weight_rows(problems);
    if (x.col_stride != 1 && cols < kBlockCols) return false;
    return w.row_stride == 1 || cols * x.cols < std::min(x.rows, kBlockRows) * (x.cols + cols);
  }

  PackedWeightProduct(const Matrix& x, std::span<const Problem> problems, int64_t first_row)
      : x_(x),
        first_row_(first_row),
        threads_(threads_for(x.rows * std::max(x.cols, 4 * kLanes) * weight_rows(problems) / 8)),
        slice_(ceil_div(x.cols, ceil_div(x.cols, kDeepest))) {
    const int64_t all = all_cols(problems), fewest = fewest_tasks(threads_);
    const bool is_wide = all >= (threads_ > 1 ? 12 : 6) * kBlockCols;
    const Partition cols = Partition::in_blocks_of(is_wide ? kBlockCols : kBlockCols / 2, all);
    const int64_t blocks = std::max(ceil_div(x.rows, kBlockRows), ceil_div(fewest, cols.count));
    const int64_t height = round_up(ceil_div(x.rows, blocks), kTileCols);
    const Grid grid = Grid{Partition::in_blocks_of(height, x.rows), cols}.for_threads(
        threads_, {kTileCols, 12}, {kLanes, kLanes / 2});
    rows_ = grid.rows, columns_ = ColumnBlocks(problems, grid.cols, kBlockCols);
  }

  void run() {
    if (x_.dtype != at::kFloat || x_.col_stride != 1) {
      thread_local Scratch input;
      const int64_t stride = Block::stride_for(x_.cols);
      const Block floats{input.get(x_.rows * stride), stride};
      run_ranges(ceil_div(x_.rows, 16), 16 * x_.cols, [&](int64_t begin, int64_t end) {
        for (int64_t top = 16 * begin; top < 16 * end; top += 16)
          floats.from(top).load(x_.block(top, std::min<int64_t>(16, x_.rows - top), 0, x_.cols));
      });
      x_ = floats.matrix(x_.rows, x_.cols);
    }
    run_tasks(rows_.count * columns_.count(), threads_,
              [&](int64_t task) { multiply_block(task); });
  }

 private:
  static constexpr int64_t kBlockRows = 256, kBlockCols = kManyRegisters ? 128 : 96;
  static constexpr int64_t kDeepest = kManyRegisters ? 192 : 384;

  Matrix weight_slice(int64_t task, int64_t k) const {
    const auto [problem, col, width] = columns_[task % columns_.count()];
    return problem->stored[0].block(col, width, k, std::min(slice_, x_.cols - k)).transposed();
  }

  void multiply_block(int64_t task) const {
    const auto [problem, col, width] = columns_[task % columns_.count()];
    const Epilogue& epilogue = problem->epilogue;
    const int64_t block = task / columns_.count(), top = rows_.begin(block),
                  rows = rows_.length(block);
    constexpr int64_t kStride = Block::stride_for(kBlockCols);
    thread_local Scratch scratch;
    float* const panels = scratch.get(kDeepest * kBlockCols + (kBlockRows + kTileCols) * kStride);
    const bool direct =
        epilogue.only_stores_floats() && !problem->weights[0]->row_scales() && width % kLanes == 0;
    const Block out{static_cast<float*>(epilogue.outputs[0].data), epilogue.outputs[0].stride};
    const Block sums =
        direct ? out.from(first_row_ + top, col) : Block{panels + kDeepest * kBlockCols, kStride};

    for (int64_t k = 0; k < x_.cols; k += slice_) {
      const Matrix weight = weight_slice(task, k), left = x_.block(top, rows, k, weight.rows);
      const bool last = k + slice_ >= x_.cols;
      const Matrix next = last ? weight_slice(task + 1, 0) : weight_slice(task, k + slice_);
      Prefetcher prefetcher = next.prefetcher(prefetch_steps(left, width));
      const Panels right{panels, weight.rows, width};
      right.load(weight);
      for (int64_t r = 0; r < rows; r += kTileCols) {
        const Matrix band = left.block(r, std::min<int64_t>(kTileCols, rows - r), 0, left.cols);
        // The lines of the output that the next band, or the epilogue, will write.
        if (direct ? k == 0 : last)
          epilogue.prefetch(first_row_ + top + r + direct * kTileCols, kTileCols, col, width);
        multiply(band, right, sums.from(r), k > 0, prefetcher);
        if (last && !direct)
          problem->finish(first_row_ + top + r, band.rows, col, width, sums[r], nullptr,
                          sums.stride);
      }
    }
  }

  Matrix x_;
  const int64_t first_row_, threads_;
  const int64_t slice_;
  Partition rows_;
  ColumnBlocks columns_;
};

}  // namespace mylib
