// Products of a quantised input and weights that hold integers.
//
// A task is one block of rows by one block of columns. The weight passes through a buffer, a panel
// and a slice at a time, and the input is read where its quantiser left it.
#pragma once

#include <mylib/integer_tile.h>
#include <mylib/product/quantised.h>

namespace mylib {

class IntegerProduct {
 public:
  IntegerProduct(const Matrix& x, std::span<const Problem> problems, int64_t first_row,
                 Quantiser quantiser)
      : input_(x, quantiser),
        runs_(input_.as_runs(problems)),
        first_row_(first_row),
        threads_(threads_for(x.rows * x.cols * weight_rows(problems) / 8)) {
    const Partition cols = Partition::in_blocks_of(kBlockCols, all_cols(problems));
    const int64_t to_share = ceil_div(fewest_tasks(threads_), cols.count);
    const int64_t blocks = std::max(ceil_div(x.rows, kBlockRows), to_share);
    const int64_t height = round_up(ceil_div(x.rows, blocks), QuantisedInput::kChunk);
    const Grid grid = Grid{Partition::in_blocks_of(height, x.rows), cols}.for_threads(
        threads_, {QuantisedInput::kChunk, 24}, {kTileRows, 2});
    rows_ = grid.rows, columns_ = ColumnBlocks(problems, grid.cols, kBlockCols);
  }

  void run() const {
    const int64_t tasks = rows_.count * columns_.count();
    run_tasks(tasks, threads_, [&](int64_t task) { multiply_block(task); });
  }

 private:
  static constexpr int64_t kBlockRows = 264, kBlockCols = 64, kStride = kSumsStride;

  void multiply_block(int64_t task) const {
    const auto [problem, col, width] = columns_[task % columns_.count()];
    const int64_t block = task / columns_.count(), top = rows_.begin(block),
                  height = rows_.length(block);
    const int64_t size = round_up(height, 2) * kStride, slice = input_.slice();
    thread_local Scratch output, staging;
    float* const sums = output.get(2 * size);
    auto& weight = *reinterpret_cast<WeightRuns*>(staging.get(sizeof(WeightRuns) / sizeof(float)));
    std::fill_n(sums, problem->count() * size, 0.f);

    const int64_t tiles =
        ceil_div(width, kTileRows) * ceil_div(runs_.count, slice) * ceil_div(height, kTileCols);
    for (int which = 0; which < problem->count(); ++which) {
      Prefetcher prefetcher = upcoming(task, which).prefetcher(tiles);
      for (int64_t c = 0; c < width; c += kTileRows) {
        const int64_t cols = std::min(kTileRows, width - c);
        float* const out = sums + which * size + c;
        for (int64_t run = 0; run < runs_.count; run += slice) {
          const int64_t count = std::min(slice, runs_.count - run);
          if (cols < kTileRows) std::memset(&weight, 0, sizeof(weight));
          problem->weights[which]->write_runs(col + c, cols, run * runs_.size, count, runs_.size,
                                              weight);
          for (int64_t r = 0; r < height; r += QuantisedInput::kChunk)
            add_outliers(input_.outliers(top + r, run), weight, out + r * kStride);
          weight.arrange(count * runs_.size);
          const bool is_last =
              which + 1 == problem->count() && c + cols == width && run + count == runs_.count;
          for (int64_t r = 0; r < height; r += kTileCols) {
            const int64_t rows = std::min<int64_t>(kTileCols, height - r);
            prefetcher.step();
            if (is_last) problem->epilogue.prefetch(first_row_ + top + r, rows, col, width);
            multiply(top + r, rows, run, count, weight, out + r * kStride);
          }
        }
      }
    }
    problem->finish(first_row_ + top, height, col, width, sums, sums + size, kStride,
                    input_.row_scales() ? input_.row_scales() + top : nullptr);
  }

  Matrix upcoming(int64_t task, int which) const {
    const bool stays = which + 1 < columns_[task % columns_.count()].problem->count();
    const auto [problem, col, width] = columns_[(task + !stays) % columns_.count()];
    const Matrix& stored = problem->stored[stays];
    return stored.block(col, width, 0, stored.cols);
  }

  void multiply(int64_t row, int64_t rows, int64_t run, int64_t count, const WeightRuns& weight,
                float* out) const {
    with_constant<kTileCols / 2>(ceil_div(rows, 2), [&](auto pairs) {
      constexpr int kRows = 2 * pairs.value;
      (weight.are_nibbles ? multiply_runs<kRows, kAddsPairs>
                          : multiply_runs<kRows, false>)(runs_, row, run, count, weight, out);
    });
  }

  static void add_outliers(std::span<const Outlier> outliers, const WeightRuns& weight,
                           float* out) {
    const int middle = weight.middle();
    weight.with_decoder([&](const auto& decode) MYLIB_ALWAYS {
      for (const auto [row, k, run, value] : outliers) {
        const auto* const codes = reinterpret_cast<const uint8_t*>(weight.words[k >> 2]) + (k & 3);
        MYLIB_UNROLL
        for (int64_t c = 0; c < kTileRows; c += kLanes) {
          const Vec code = to_floats(signed_byte(load_ints(codes + 4 * c) - middle, 0));
          float* const to = out + row * kStride + c;
          store_vec(to,
                    fmadd(decode(code, Vec(1.f), weight.runs[run], c), Vec(value), load_vec(to)));
        }
      }
    });
  }

  QuantisedInput input_;
  const InputRuns& runs_;
  const int64_t first_row_, threads_;
  Partition rows_;
  ColumnBlocks columns_;
};

}  // namespace mylib
