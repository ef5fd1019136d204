// The soft cap on a block of logits, as steps. Blocks have padded rows.
#pragma once

#include <mylib/soft_cap.h>

namespace mylib {

class Capping {
 public:
  // Make it outside any task.
  explicit Capping(double cap) : cap_{cap} {}

  void apply(int64_t rows, int64_t cols, int64_t stride, float* logits) const {
    run(steps_, rows, cols, stride, logits, logits, 1);
  }

  // Times `factor`. From the capped logits, since the others are not kept.
  void slopes(int64_t rows, int64_t cols, int64_t stride, const float* capped, float* to,
              float factor = 1) const {
    run(slope_, rows, cols, stride, capped, to, factor);
  }

 private:
  void run(const Steps& steps, int64_t rows, int64_t cols, int64_t stride, const float* from,
           float* to, float factor) const {
    const auto inputs = [&](int slot) {
      if (slot == kX) return Source::floats(from, stride);
      return slot < kOperands + 2 ? cap_.operand(slot) : cap_.slope_operand(factor);
    };
    const Target target = Target::floats(to, stride);
    steps.run(rows, cols, inputs, {&target, 1});
  }

  SoftCap cap_;
  Steps steps_ = Steps::parse(SoftCap::kSteps), slope_ = Steps::parse(SoftCap::kSlope);
};

}  // namespace mylib
