// The calling convention of `saves` and `backward` ops.
#pragma once

#include <mylib/memory.h>

#include <bitset>
#include <optional>
#include <tuple>

namespace mylib {

using Optional = std::optional<at::Tensor>;

template <size_t Count>
using Tensors = decltype(std::tuple_cat(std::array<at::Tensor, Count>()));

// Bit i says whether the op's parameter i needs a gradient.
using Needs = std::bitset<64>;

// Stands for None among the outputs.
inline at::Tensor absent() { return new_output({0}, at::kChar); }
inline at::Tensor or_absent(const at::Tensor& tensor) {
  return tensor.defined() ? tensor : absent();
}

}  // namespace mylib
