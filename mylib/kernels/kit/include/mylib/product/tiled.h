// Products of many rows, with vectors along the rows of the input.
//
// The input is packed once. A task is one block of rows by one block of columns: it walks down the
// depth in slices, and prefetches the weight's next block meanwhile.
#pragma once

#include <mylib/product/problem.h>
#include <mylib/tasks.h>
#include <mylib/tile.h>

namespace mylib {

template <class Product>
class TiledProduct {
 public:
  TiledProduct(const Matrix& x, std::span<const Problem> problems, int64_t first_row)
      : x_(x),
        first_row_(first_row),
        threads_(threads_for(x.rows * x.cols * weight_rows(problems) / 8)),
        vectors_(ceil_div(x.rows, kLanes)),
        cols_(all_cols(problems)),
        panels_(ceil_div(vectors_, kTileVectors)) {
    const Partition cols = Partition::in_blocks_of(kBlockCols, cols_);
    // More row blocks read the weight more often, so there are only as many as the threads need.
    const int64_t to_share = ceil_div(fewest_tasks(threads_), cols.count);
    // Under a narrow weight, packing the input on every thread costs more than that.
    const int64_t most_rows = weight_rows(problems) < kWideWeight ? kBlockRows / 2 : kBlockRows;
    row_blocks_ = std::min(panels_, std::max(ceil_div(panels_ * kTileRows, most_rows), to_share));
    // A format decodes from a multiple of 16 rows.
    const bool are_plain = std::ranges::all_of(problems, &Problem::is_plain);
    const Grid grid = Grid{{x.rows, kLanes, row_blocks_}, cols}.for_threads(
        threads_, {kLanes, 12}, {are_plain ? kTileCols : 16, 3});
    columns_ = ColumnBlocks(problems, grid.cols, kBlockCols);
    if (grid.rows.count != row_blocks_) {
      row_blocks_ = grid.rows.count;
      panels_ = std::min(vectors_, round_up(panels_, row_blocks_));
    }
    slice_ = round_up(ceil_div(x.cols, ceil_div(x.cols, kDeepestSlice)), 32);
  }

  void run() {
    const int64_t tasks = row_blocks_ * columns_.count();
    if (row_blocks_ * round_up(cols_, kBlockCols) >= kColsToPackAlone * threads_ &&
        x_.cols <= kDepthToPackAlone) {
      // Each thread packs for itself. That costs less than passing the copy between cores.
      const int64_t call = new_call_number();
      return run_tasks(tasks, threads_, [&](int64_t task) {
        thread_local std::pair<int64_t, int64_t> held;
        const int64_t block = task / columns_.count();
        const int64_t first = first_panel(block), last = first_panel(block + 1);
        float* own = input().get(ceil_div(panels_, row_blocks_) * kTileRows * x_.cols);
        if (held != std::pair(call, block)) {
          held = {call, block};
          for (int64_t panel = first; panel < last; ++panel) {
            pack(panel, 0, x_.cols, own + (row_of(panel) - row_of(first)) * x_.cols);
          }
        }
        multiply_block(task, own);
      });
    }
    float* shared = input().get(vectors_ * kLanes * x_.cols);
    const Partition pieces =
        Partition::in_blocks_of(slice_, x_.cols).for_threads(threads_, {16, 4}, panels_);
    run_tasks(panels_ * pieces.count, threads_, [&](int64_t task) {
      const int64_t panel = task / pieces.count, piece = task % pieces.count;
      pack(panel, pieces.begin(piece), pieces.length(piece), shared + row_of(panel) * x_.cols);
    });
    run_tasks(tasks, threads_, [&](int64_t task) {
      multiply_block(task, shared + row_of(first_panel(task / columns_.count())) * x_.cols);
    });
  }

 private:
  static constexpr int64_t kBlockRows = round_up(256, kTileRows), kBlockCols = 48;
  static constexpr int64_t kDeepestSlice = 384;
  static constexpr int64_t kWideWeight = 2048;
  static constexpr int64_t kDepthToPackAlone = 4096;  // bounds each thread's copy at 4 MB
  static constexpr int64_t kColsToPackAlone = 256;    // packing costs about as much as five columns

  static Scratch& input() {
    thread_local Scratch scratch;
    return scratch;
  }

  // Panels share the rows evenly, so that none is too thin to keep the units busy.
  int64_t row_of(int64_t panel) const { return vectors_ * panel / panels_ * kLanes; }
  int64_t height_of(int64_t panel) const { return row_of(panel + 1) - row_of(panel); }
  int64_t first_panel(int64_t block) const { return panels_ * block / row_blocks_; }
  int64_t depth_at(int64_t k) const { return std::min(slice_, x_.cols - k); }

  void pack(int64_t panel, int64_t k, int64_t depth, float* to) const {
    const int64_t height = height_of(panel), rows = std::min(height, x_.rows - row_of(panel));
    copy_to_floats(x_.block(row_of(panel), rows, k, depth).transposed(), to + k * height, height);
  }

  // Float rows are read in place. Anything else goes through a buffer.
  static Matrix stage(const Weight& weight, const Matrix& stored, int64_t row, int64_t k,
                      int64_t depth) {
    if (weight.is_plain() && stored.dtype == at::kFloat && stored.col_stride == 1) return stored;
    constexpr int64_t kStride = kDeepestSlice + kLanes;
    thread_local Scratch scratch;
    float* const floats = scratch.get((kBlockCols + kLanes) * kStride);
    if (stored.row_stride == 1 && weight.only_converts()) {
      const int64_t stride = round_up(stored.rows, kLanes);
      copy_to_floats(stored.transposed(), floats, stride);
      return {floats, at::kFloat, stored.rows, depth, 1, stride};
    }
    weight.decode(row, stored.rows, k, depth, floats, kStride);
    return {floats, at::kFloat, stored.rows, depth, kStride, 1};
  }

  // The bytes that hold these columns of a weight, which a format may have packed.
  Matrix stored_slice(int64_t task, int which, int64_t k) const {
    const auto [problem, col, width] = columns_[task % columns_.count()];
    const Matrix& w = problem->stored[which];
    return w.block(col, width, k * w.cols / x_.cols, depth_at(k) * w.cols / x_.cols);
  }

  // What to fetch while this slice is multiplied. Whole rows of the next block arrive faster than
  // pieces of rows, so each slice fetches a share of those.
  Matrix upcoming(int64_t task, int which, int64_t k) const {
    const Problem& problem = *columns_[task % columns_.count()].problem;
    const auto [next, col, width] = columns_[(task + 1) % columns_.count()];
    if (which < next->count() && next->stored[which].col_stride == 1) {
      const int64_t from = width * k / x_.cols, to = width * (k + depth_at(k)) / x_.cols;
      return next->stored[which].block(col + from, to - from, 0, next->stored[which].cols);
    }
    if (which + 1 < problem.count()) return stored_slice(task, which + 1, k);
    return k + slice_ < x_.cols ? stored_slice(task, 0, k + slice_) : stored_slice(task + 1, 0, 0);
  }

  void multiply_block(int64_t task, const float* packed) const {
    // Under OpenMP, clang's lambdas cannot capture a structured binding.
    const ColumnBlocks::Block own = columns_[task % columns_.count()];
    const Problem* const problem = own.problem;
    const int64_t col = own.col, width = own.width;
    const int64_t block = task / columns_.count();
    const int64_t first = first_panel(block), last = first_panel(block + 1);
    const int64_t top = row_of(first), height = row_of(last) - top;
    thread_local Scratch output;
    float* const all_sums = output.get(2 * kBlockCols * height);

    for (int64_t k = 0; k < x_.cols; k += slice_) {
      for (int which = 0; which < problem->count(); ++which) {
        const int64_t tiles = ceil_div(width, kTileCols) * (last - first);
        Prefetcher prefetcher =
            upcoming(task, which, k).prefetcher(tiles * ceil_div(depth_at(k), kStepsPerPrefetch));
        const Matrix weight =
            stage(*problem->weights[which], stored_slice(task, which, k), col, k, depth_at(k));
        for (int64_t panel = first; panel < last; ++panel) {
          float* const sums = all_sums + (row_of(panel) - top) * problem->count() * width;
          const Tile tile{packed + (row_of(panel) - top) * x_.cols + k * height_of(panel),
                          height_of(panel),
                          static_cast<const float*>(weight.data),
                          weight.row_stride,
                          weight.col_stride,
                          weight.cols,
                          sums + which * width * height_of(panel),
                          height_of(panel),
                          k > 0};
          // The last slice also fetches the lines of the output, a few rows before each tile.
          int64_t row = row_of(panel);
          const bool complete = k + slice_ >= x_.cols && which + 1 == problem->count();
          const int64_t end = complete ? std::min(row_of(panel + 1), x_.rows) : row;
          const int64_t rows = ceil_div(end - row, ceil_div(width, kTileCols));
          multiply_panel<Product>(tile, height_of(panel) / kLanes, width, prefetcher, [&] {
            problem->epilogue.prefetch(first_row_ + row, std::min(rows, end - row), col, width);
            row += rows;
          });
          if (complete) finish(*problem, panel, col, width, sums);
        }
      }
    }
  }

  void finish(const Problem& problem, int64_t panel, int64_t col, int64_t width,
              const float* sums) const {
    alignas(kCacheLine) float by_rows[2][kTileRows * kBlockCols];
    const int64_t top = row_of(panel), height = height_of(panel);
    for (int which = 0; which < problem.count(); ++which) {
      const Matrix part{sums + which * width * height, at::kFloat, height, width, 1, height};
      copy_to_floats(part, by_rows[which], kBlockCols);
    }
    problem.finish(first_row_ + top, std::min(height, x_.rows - top), col, width, by_rows[0],
                   by_rows[1], kBlockCols);
  }

  const Matrix x_;
  const int64_t first_row_, threads_, vectors_, cols_;
  ColumnBlocks columns_;
  int64_t panels_, row_blocks_, slice_;
};

}  // namespace mylib
