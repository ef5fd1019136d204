// A parameter `softcap` as steps. Its numbers are operands, since they may change with each call.
#pragma once

#include <mylib/steps.h>

namespace mylib {

// cap * tanh(x * scale / cap)
struct SoftCap {
  static constexpr std::string_view kSteps = "scaled_tanh(x, a0, a1)";
  static constexpr std::string_view kSlope = "tanh_slope(x, a0, a2)";  // where x is their result

  double cap, scale = 1;

  Source operand(int slot) const { return Source::number(slot == kOperands ? cap : scale / cap); }
  Source slope_operand(float factor) const { return Source::number(factor * scale / cap / cap); }
};

}  // namespace mylib
