// One output of a product: its weight, a second one if it is gated, and its epilogue.
#pragma once

#include <mylib/product/epilogue.h>
#include <mylib/weight.h>

#include <span>

namespace mylib {

struct Problem {
  std::shared_ptr<const Weight> weights[2];
  Matrix stored[2];  // the weights' own, unless a path reads their bits as another type
  Epilogue epilogue;

  int count() const { return weights[1] ? 2 : 1; }
  int64_t cols() const { return stored[0].rows; }
  bool is_plain() const {
    return weights[0]->is_plain() && (!weights[1] || weights[1]->is_plain());
  }

  // As `Epilogue::finish`, after the scales that were left for now: the weights', and a quantiser's
  // for each row of the block.
  void finish(int64_t row, int64_t height, int64_t col, int64_t width, float* first, float* second,
              int64_t stride, const float* input_scales = nullptr) const {
    for (int i = 0; i < count(); ++i) {
      const float* const scales = weights[i]->row_scales();
      float* const sums = i ? second : first;
      for (int64_t r = 0; input_scales && r < height; ++r) {
        const Vec scale(input_scales[r]);
        for (float* at = sums + r * stride; at < sums + r * stride + width; at += kLanes)
          store_vec(at, load_vec(at) * scale);
      }
      for (int64_t c = 0; scales && c < width; c += kLanes) {
        const Vec scale = load_vec(scales + col + c, width - c);
        for (float* at = sums + c; at < sums + height * stride; at += stride)
          store_vec(at, load_vec(at) * scale);
      }
    }
    epilogue.finish(row, height, col, width, first, second, stride);
  }
};

inline int64_t all_cols(std::span<const Problem> problems) {
  int64_t total = 0;
  for (const Problem& problem : problems) total += problem.cols();
  return total;
}

// Outputs that share one input are cut into one list of column blocks.
class ColumnBlocks {
 public:
  struct Block {
    const Problem* problem;
    int64_t col, width;
  };

  ColumnBlocks() = default;

  // Each output gets its share of the blocks of `all_cols`, and none is wider than `widest`.
  ColumnBlocks(std::span<const Problem> problems, const Partition& all, int64_t widest)
      : problems_(problems) {
    int64_t cols = 0;
    for (const Problem& problem : problems) {
      const int64_t units = ceil_div(problem.cols(), all.unit);
      const int64_t share =
          ((cols += problem.cols()) * all.count + all.size / 2) / all.size - count_;
      const int64_t count = std::clamp(share, ceil_div(units, widest / all.unit), units);
      partitions_.push_back({problem.cols(), all.unit, count});
      count_ += count;
    }
  }

  int64_t count() const { return count_; }

  Block operator[](int64_t index) const {
    const Partition* own = partitions_.data();
    for (; index >= own->count; ++own) index -= own->count;
    const int64_t col = own->begin(index);
    return {&problems_[own - partitions_.data()], col, own->begin(index + 1) - col};
  }

 private:
  std::span<const Problem> problems_;
  c10::SmallVector<Partition, 3> partitions_;
  int64_t count_ = 0;
};

inline int64_t weight_rows(std::span<const Problem> problems) {
  int64_t total = 0;
  for (const Problem& problem : problems) total += problem.count() * problem.cols();
  return total;
}

}  // namespace mylib
