// Steps on a block of logits, such as a soft cap or a temperature. Blocks have padded rows.
#pragma once

#include <mylib/steps.h>

namespace mylib {

class LogitSteps {
 public:
  // Make it outside any task.
  LogitSteps(std::string_view text, at::TensorList operands, bool differentiates)
      : steps_(Steps::parse(text)) {
    TORCH_CHECK(steps_.results() == 1 && steps_.operands() <= std::ssize(operands) &&
                    !steps_.reads(kY) && !steps_.reads(kG) && !steps_.reads(kRow) &&
                    !steps_.reads(kCol),
                "the steps must have one result, and read only the logit and the operands");
    for (const at::Tensor& operand : operands) {
      TORCH_CHECK(operand.numel() == 1, "each operand must be one number");
      operands_.push_back(operand.item<float>());
    }
    if (differentiates && any()) with_slopes_ = Steps::parse(text, {"x"});
  }

  bool any() const { return !steps_.is_identity(); }

  void apply(int64_t rows, int64_t cols, int64_t stride, const float* logits, float* to) const {
    const Target target = Target::floats(to, stride);
    run(steps_, rows, cols, Source::floats(logits, stride), 0, {&target, 1});
  }

  // Also gives each result's slope, times `factor`. Either may take the place of the logits.
  void differentiate(int64_t rows, int64_t cols, int64_t stride, const float* logits, float* to,
                     float* slopes, float factor = 1) const {
    const Target targets[] = {Target::floats(to, stride), Target::floats(slopes, stride)};
    run(with_slopes_.value(), rows, cols, Source::floats(logits, stride), factor, targets);
  }

 private:
  void run(const Steps& steps, int64_t rows, int64_t cols, Source logits, float g,
           std::span<const Target> targets) const {
    const auto inputs = [&](int slot) {
      if (slot == kX) return logits;
      return Source::number(slot == kG ? g : operands_[slot - kOperands]);
    };
    steps.run(rows, cols, inputs, targets);
  }

  Steps steps_;
  std::optional<Steps> with_slopes_;
  std::vector<float> operands_;
};

}  // namespace mylib
