// For the ops that take an activation by name.
#pragma once

#include <mylib/elementwise.h>

namespace mylib {

// As the text of steps. An activation is one primitive, or none.
inline std::string activated(std::string_view activation, std::string_view value) {
  TORCH_CHECK(std::ranges::all_of(activation, [](char c) { return c == '_' || std::islower(c); }),
              "unknown activation '", activation, "'");
  return std::string(activation == "none" ? "" : activation).append("(").append(value).append(")");
}

// The gradients of the gate and of `up` in activation(gate) * up.
inline std::pair<at::Tensor, at::Tensor> gate_gradients(const at::Tensor& grad,
                                                        const at::Tensor& gate,
                                                        const at::Tensor& up,
                                                        std::string_view activation, bool of_gate,
                                                        bool of_up) {
  const Steps steps = Steps::parse(activated(activation, "x") + " * y", {"x", "y"});
  const auto results = elementwise(steps, {gate, up, grad}, of_gate << 1 | of_up << 2);
  return {results[1], results[2]};
}

}  // namespace mylib
