// The gradient of the keys or the values, summed from its tasks' shares in a fixed order.
#pragma once

#include <mylib/blocks.h>
#include <mylib/gradients.h>
#include <mylib/tasks.h>

#include "operands.h"

namespace mylib {

class Parts {
 public:
  Parts(const at::Tensor& operand, int64_t tasks, bool needed)
      : operand_(operand), keys_(operand.size(-2)), stride_(round_up(operand.size(-1), kLanes)) {
    if (needed) sums_ = new_output({tasks * keys_ * stride_}, at::kFloat);
  }

  Block operator[](int64_t task) const {
    return {sums_.defined() ? sums_.data_ptr<float>() + task * keys_ * stride_ : nullptr, stride_};
  }

  // Consecutive tasks share a key head, `run` at a time. So do batch items, if it is broadcast.
  at::Tensor total(int64_t run) const {
    if (!sums_.defined()) return absent();
    const Stacked out(heads_like(operand_, operand_.sizes()));
    const int64_t stacks = out.sizes[0] * out.sizes[1], size = keys_ * stride_;
    const int64_t tasks = sums_.numel() / size;
    if (tasks == 0) return out.tensor.zero_();
    const int64_t threads = threads_for(tasks * size);
    const Partition keys = Partition{keys_, 1, 1}.for_threads(threads, {1, 8}, stacks);
    run_tasks(stacks * keys.count, threads, [&](int64_t index) {
      const int64_t stack = index / keys.count;
      const int64_t top = keys.begin(index % keys.count), height = keys.length(index % keys.count);
      float* const sum = (*this)[stack * run][top];
      for (int64_t start = stack * run; start < tasks; start += stacks * run) {
        for (int64_t task = std::max(start, stack * run + 1); task < start + run; ++task) {
          const float* const part = (*this)[task][top];
          for (int64_t i = 0; i < height * stride_; i += kLanes)
            store_vec(sum + i, load_vec(sum + i) + load_vec(part + i));
        }
      }
      const Matrix whole = out.at(stack / out.sizes[1], stack % out.sizes[1]);
      store_floats(sum, stride_, whole.block(top, height, 0, whole.cols));
    });
    return out.tensor;
  }

 private:
  const at::Tensor& operand_;
  const int64_t keys_, stride_;
  at::Tensor sums_;
};

}  // namespace mylib
