// One output of a product: its weight, a second one if it is gated, and its epilogue.
#pragma once

#include <mylib/few_rows.h>
#include <mylib/product/epilogue.h>

#include <span>

namespace mylib {

struct Problem {
  Matrix weights[2];  // one row for each output column
  Scales scales;
  Epilogue epilogue;

  int count() const { return weights[1].data ? 2 : 1; }
  int64_t cols() const { return weights[0].rows; }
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
