// Products of up to kFewRows rows, at the speed at which the weight can be read.
#pragma once

#include <mylib/product/problem.h>
#include <mylib/tasks.h>

#include <numeric>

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
  constexpr int64_t kWidest = 384, kWidestStrip = 4 * kWidest, kNarrow = 48;
  const int64_t total = weight_rows(problems), threads = threads_for(total * x.stride);
  const bool in_strips = problems[0].stored[0].col_stride != 1;
  const int64_t cols = all_cols(problems), widest = in_strips ? kWidestStrip : kWidest;
  int64_t unit = cols >= 16 * 16 * threads ? 16 : 1;  // whole vectors, if there are plenty
  for (const Problem& problem : problems) {
    for (int i = 0; i < problem.count(); ++i) unit = std::lcm(unit, problem.weights[i]->row_unit());
  }
  const int64_t rounds = in_strips ? 1 : std::clamp<int64_t>(total / (kNarrow * threads), 1, 4);
  const int64_t count = threads * std::max(rounds, ceil_div(cols, widest * threads));
  const ColumnBlocks blocks(problems, {cols, unit, count}, round_up(widest, unit));

  run_tasks(blocks.count(), threads, [&](int64_t task) {
    const auto [problem, col, width] = blocks[task];
    thread_local Scratch output;
    const int64_t pitch = round_up(width, kLanes) + kLanes, size = x.rows * pitch;
    float* sums = output.get(2 * size);
    std::fill_n(sums, problem->count() * size, 0.f);
    for (int i = 0; i < problem->count(); ++i)
      problem->weights[i]->dot(x, col, width, sums + i * size, pitch);
    problem->finish(0, x.rows, col, width, sums, sums + size, pitch, input_scales);
  });
}

}  // namespace mylib
