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

// Outputs that share one input are cut into one list of column blocks.
class ColumnBlocks {
 public:
  struct Block {
    const Problem* problem;
    int64_t col, width;
  };

  ColumnBlocks(std::span<const Problem> problems, int64_t width)
      : problems_(problems), width_(width) {
    for (const Problem& problem : problems) count_ += ceil_div(problem.cols(), width);
  }

  int64_t count() const { return count_; }
  int64_t width() const { return width_; }

  Block operator[](int64_t index) const {
    const Problem* problem = problems_.data();
    for (; index * width_ >= problem->cols(); ++problem) index -= ceil_div(problem->cols(), width_);
    return {problem, index * width_, std::min(width_, problem->cols() - index * width_)};
  }

 private:
  std::span<const Problem> problems_;
  int64_t width_, count_ = 0;
};

inline int64_t weight_rows(std::span<const Problem> problems) {
  int64_t total = 0;
  for (const Problem& problem : problems) total += problem.count() * problem.cols();
  return total;
}

}  // namespace mylib
