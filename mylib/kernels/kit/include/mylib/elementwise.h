// Steps over whole tensors, with no product before them.
#pragma once

#include <mylib/gradients.h>
#include <mylib/steps.h>
#include <mylib/tasks.h>

#include <deque>

namespace mylib {

// `inputs` are x and perhaps y and g. A result that is not `wanted` is undefined.
inline c10::SmallVector<at::Tensor, 3> elementwise(const Steps& steps, at::TensorList inputs,
                                                   Needs wanted = Needs().set()) {
  const at::Tensor& x = inputs[0];
  std::deque<Rows> matrices;
  for (const at::Tensor& input : inputs) {
    TORCH_CHECK(input.sizes() == x.sizes() && input.dtype() == x.dtype(),
                "the operands must have one shape and dtype");
    if (x.numel() > 0) matrices.emplace_back(check_input(input));
  }
  for (int slot = inputs.size(); slot < kOperands + steps.operands(); ++slot)
    TORCH_CHECK(!steps.reads(slot), "the steps read a value that the call does not give");
  c10::SmallVector<at::Tensor, 3> results(steps.results());
  for (int i = 0; i < steps.results(); ++i) {
    if (wanted[i]) results[i] = new_output(x.sizes(), x.scalar_type());
  }
  if (x.numel() == 0) return results;

  // Rows without gaps are one long row, and long rows go in stretches.
  constexpr int64_t kStretch = 4096;
  const bool flat = std::ranges::all_of(inputs, [](auto& input) { return input.is_contiguous(); });
  const int64_t rows = flat ? 1 : matrices[0].rows, cols = flat ? x.numel() : matrices[0].cols;
  const int64_t across = ceil_div(cols, kStretch), height = std::max<int64_t>(kStretch / cols, 1);
  run_ranges(ceil_div(rows, height) * across, 8 * kStretch, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t row = task / across * height, col = task % across * kStretch;
      c10::SmallVector<Target, 3> targets;
      for (const at::Tensor& result : results) {
        char* const data = result.defined() ? static_cast<char*>(result.data_ptr()) : nullptr;
        targets.push_back(
            {data ? data + (row * cols + col) * x.element_size() : nullptr, x.scalar_type(), cols});
      }
      const auto input = [&](int slot) { return Source::of(matrices[slot].block(row, 0, col, 0)); };
      steps.run(std::min(height, rows - row), std::min(kStretch, cols - col), input, targets);
    }
  });
  return results;
}

}  // namespace mylib
