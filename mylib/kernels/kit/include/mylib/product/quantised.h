// A product's input after its quantiser: as floats for a few rows, and as runs for the tile.
#pragma once

#include <mylib/product/integer_tile.h>
#include <mylib/product/quantiser.h>

#include <numeric>

namespace mylib {

class QuantisedInput {
 public:
  QuantisedInput(const Matrix& x, Quantiser quantiser)
      : x_(x), quantiser_(quantiser), scales_(quantiser.group() ? 0 : x.rows) {
    TORCH_CHECK(!quantiser.group() || x.cols % quantiser.group() == 0,
                "the features must be a multiple of ", quantiser.group());
  }

  // A factor for each row that is left for after the sums, which then stay exact. Or null.
  const float* row_scales() const { return scales_.empty() ? nullptr : scales_.data(); }

  Matrix as_floats() {
    const int64_t stride = round_up(x_.cols, kLanes), group = quantiser_.group();
    float* const floats = allocate(stride);
    copy_to_floats(x_, floats, stride);
    for (int64_t r = 0; r < x_.rows; ++r) {
      float* const row = floats + r * stride;
      if (!group) scales_[r] = quantiser_(row, stride);
      for (float* at = row; group && at < row + stride; at += group) {
        const float scale = quantiser_(at, group);
        for (int64_t i = 0; i < group; ++i) at[i] *= scale;
      }
    }
    return {floats, at::kFloat, x_.rows, x_.cols, stride, 1};
  }

  // The longest that lie within a group of each weight and of the input.
  Runs runs_for(std::span<const Problem> problems) const {
    int64_t group = quantiser_.group();
    for (const Problem& problem : problems) {
      for (int i = 0; i < problem.count(); ++i)
        group = std::gcd(group, problem.weights[i]->group());
    }
    constexpr int64_t kLongest = (kDeepestSlice - 2) * 2 / Runs::kUnit * Runs::kUnit;
    if (!group) return {round_up(ceil_div(x_.cols, ceil_div(x_.cols, kLongest)), Runs::kUnit)};
    TORCH_CHECK(group % Runs::kUnit == 0, "groups must be a multiple of ", Runs::kUnit);
    int64_t size = std::min(group, kLongest);
    while (group % size) size -= Runs::kUnit;
    return {size};
  }

  Matrix as_runs(Runs runs) {
    const int64_t count = ceil_div(x_.cols, runs.size), stride = count * runs.words();
    float* const words = allocate(stride);
    run_ranges(x_.rows, 16 * x_.cols, [&](int64_t begin, int64_t end) {
      thread_local Scratch scratch;
      float* const row = scratch.get(count * runs.size);
      for (int64_t r = begin; r < end; ++r) {
        std::fill(row + x_.cols, row + count * runs.size, 0.f);
        copy_to_floats(x_.block(r, 1, 0, x_.cols), row, 0);
        const int64_t group = quantiser_.group();
        if (!group) scales_[r] = quantiser_(row, round_up(x_.cols, kLanes));
        float scale = 1;
        for (int64_t i = 0; i < count; ++i) {
          float* const values = row + i * runs.size;
          if (group && i * runs.size % group == 0) scale = quantiser_(values, group);
          write_run(values, runs.size, scale, words + r * stride + i * runs.words());
        }
      }
    });
    return {words, at::kFloat, x_.rows, stride, stride, 1};
  }

 private:
  float* allocate(int64_t stride) {
    memory_ = new_output({x_.rows * stride}, at::kFloat);
    return memory_.data_ptr<float>();
  }

  static void write_run(const float* values, int64_t size, float scale, float* to) {
    int16_t* const __restrict halves = reinterpret_cast<int16_t*>(to);
    int32_t total = 0;
    for (int64_t i = 0; i < size; i += Runs::kUnit) {
      for (int64_t j = i; j < i + Runs::kUnit; ++j) {
        const int32_t whole = values[j];
        halves[j] = whole, total += whole;
      }
    }
    to[size / 2] = scale, to[size / 2 + 1] = scale * total;
  }

  const Matrix x_;
  const Quantiser quantiser_;
  std::vector<float> scales_;
  at::Tensor memory_;
};

}  // namespace mylib
