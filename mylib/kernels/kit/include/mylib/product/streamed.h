// Products of up to kFewRows rows, at the speed at which the weight can be read.
#pragma once

#include <mylib/product/problem.h>
#include <mylib/tasks.h>

namespace mylib {

inline bool can_stream(const Matrix& x, std::span<const Problem> problems) {
  return x.rows <= kFewRows && std::ranges::all_of(problems, [](const Problem& problem) {
           return problem.weights[0]->has_dot() &&
                  (problem.count() < 2 || problem.weights[1]->has_dot());
         });
}

inline FewRows as_few_rows(const Matrix& x) {
  thread_local Scratch input;
  const int64_t stride = round_up(x.cols, kLanes);
  float* floats = input.get(x.rows * stride);
  copy_to_floats(x, floats, stride);
  return {floats, x.rows, stride};
}

inline void multiply_streamed(const FewRows x, std::span<const Problem> problems,
                              const float* input_scales = nullptr) {
  // A weight stored by input feature is read in strips, and only wide strips stream well.
  constexpr int64_t kWidest = 384, kWidestStrip = 4 * kWidest;
  const int64_t total = weight_rows(problems), threads = threads_for(total * x.stride);
  const bool in_strips = problems[0].stored[0].col_stride != 1;
  const int64_t wanted = ceil_div(total, threads * (in_strips ? 1 : 4));
  const int64_t width = round_up(std::min(wanted, in_strips ? kWidestStrip : kWidest),
                                 problems[0].weights[0]->row_unit());
  const ColumnBlocks blocks(problems, width);

  run_tasks(blocks.count(), threads, [&](int64_t task) {
    const auto [problem, col, cols] = blocks[task];
    thread_local Scratch output;
    const int64_t pitch = width + kLanes, size = x.rows * pitch;
    float* sums = output.get(2 * size);
    std::fill_n(sums, problem->count() * size, 0.f);
    for (int i = 0; i < problem->count(); ++i)
      problem->weights[i]->dot(x, col, cols, sums + i * size, pitch);
    problem->finish(0, x.rows, col, cols, sums, sums + size, pitch, input_scales);
  });
}

}  // namespace mylib
