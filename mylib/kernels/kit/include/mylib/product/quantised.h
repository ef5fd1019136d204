// A product's input after its quantiser.
#pragma once

#include <mylib/product/problem.h>
#include <mylib/product/quantiser.h>
#include <mylib/tasks.h>

#include <numeric>

namespace mylib {

// A value that the integer tile cannot take, and that is a zero among the bytes.
struct Outlier {
  int32_t row, k, run;  // within its chunk and its slice
  float value;
};

class QuantisedInput {
 public:
  static constexpr int64_t kChunk = 4 * kTileCols;  // rows

  // A thread can have one at a time.
  QuantisedInput(const Matrix& x, Quantiser quantiser)
      : x_(x), quantiser_(quantiser), group_(quantiser.group()), scales_(group_ ? 0 : x.rows) {
    TORCH_CHECK(!group_ || x.cols % group_ == 0, "the features must be a multiple of ", group_);
  }

  // A factor for each row that is left for after the sums, which then stay exact. Or null.
  const float* row_scales() const { return scales_.empty() ? nullptr : scales_.data(); }

  // With groups, also as runs.
  FewRows as_few_rows(std::span<const Problem> problems) {
    const int64_t stride = round_up(x_.cols, kLanes);
    thread_local Scratch scratch;
    float* const floats = scratch.get(x_.rows * stride);
    copy_to_floats(x_, floats, stride);
    if (!group_) {
      for (int64_t r = 0; r < x_.rows; ++r) scales_[r] = quantiser_(floats + r * stride, stride);
      return {floats, x_.rows, stride};
    }
    allocate(run_size(problems));
    for (int64_t r = 0; r < x_.rows; ++r) {
      float* at = floats + r * stride;
      for (int64_t run = 0; run < runs_.count;) {
        const float scale = quantiser_(at, group_);
        for (int64_t k = 0; k < group_; k += runs_.size) store(r, run++, at + k, scale);
        for (const float* const end = at + group_; at < end; at += kLanes)
          store_vec(at, load_vec(at) * Vec(scale));
      }
    }
    return {floats, x_.rows, stride, &runs_};
  }

  // A row of zeros makes their number even.
  const InputRuns& as_runs(std::span<const Problem> problems) {
    allocate(run_size(problems));
    slices_ = ceil_div(runs_.count, WeightRuns::kDeepest / runs_.size);
    slice_ = ceil_div(runs_.count, slices_);
    const int64_t chunks = ceil_div(x_.rows, kChunk);
    outliers_.resize(chunks * slices_);
    // The rows of a chunk share a list of outliers, of which groups have none.
    const int64_t rows = round_up(x_.rows, 2), at_once = group_ ? kTileCols : kChunk;
    run_tasks(ceil_div(rows, at_once), threads_for(16 * x_.rows * x_.cols), [&](int64_t task) {
      for (int64_t row = task * at_once; row < std::min(rows, (task + 1) * at_once); ++row)
        quantise(row);
    });
    return runs_;
  }

  int64_t slice() const { return slice_; }  // in runs

  std::span<const Outlier> outliers(int64_t row, int64_t run) const {
    return outliers_[row / kChunk * slices_ + run / slice_];
  }

 private:
  // The longest that lies within a group of each weight and of the input.
  int64_t run_size(std::span<const Problem> problems) const {
    constexpr int64_t kLongest = 512;  // floats hold its sum exactly
    int64_t group = group_;
    for (const Problem& problem : problems) {
      for (int i = 0; i < problem.count(); ++i)
        group = std::gcd(group, problem.weights[i]->group());
    }
    if (!group) return round_up(ceil_div(x_.cols, ceil_div(x_.cols, kLongest)), kRunUnit);
    TORCH_CHECK(group % kRunUnit == 0, "groups must be a multiple of ", kRunUnit);
    int64_t size = std::min(group, kLongest);
    while (group % size) size -= kRunUnit;
    return size;
  }

  void allocate(int64_t size) {
    const int64_t rows = round_up(x_.rows, kTileCols);
    const int64_t count = ceil_div(x_.cols, size), run_bytes = rows * count * sizeof(InputRun);
    thread_local Scratch scratch;
    auto* const memory =
        reinterpret_cast<int8_t*>(scratch.get((run_bytes + rows * count * size) / 4));
    runs_ = {memory + run_bytes, reinterpret_cast<InputRun*>(memory), size, count};
  }

  void store(int64_t row, int64_t run, const float* whole, float scale) {
    runs_.at(row, run) = write_run(whole, runs_.size, scale, runs_.bytes_at(row, run));
  }

  void quantise(int64_t row) {
    const int64_t depth = round_up(runs_.count * runs_.size, 2 * kLanes);
    thread_local Scratch scratch;
    float* const values = scratch.get(depth);
    std::fill(values + (row < x_.rows ? x_.cols : 0), values + depth, 0.f);
    if (row < x_.rows) copy_to_floats(x_.block(row, 1, 0, x_.cols), values, 0);
    if (row < x_.rows && !group_) {
      scales_[row] = quantiser_(values, round_up(x_.cols, kLanes));
      take_outliers(row, values, depth);
    }
    float scale = 1;
    for (int64_t i = 0; i < runs_.count; ++i) {
      float* const run = values + i * runs_.size;
      if (group_ && (i * runs_.size & (group_ - 1)) == 0) scale = quantiser_(run, group_);
      store(row, i, run, scale);
    }
  }

  // Those beyond a byte's range, and one of each pair that could saturate.
  void take_outliers(int64_t row, float* values, int64_t depth) {
    const auto take = [&](int64_t k) {
      const int32_t slice = k / (slice_ * runs_.size), within = k % (slice_ * runs_.size);
      outliers_[row / kChunk * slices_ + slice].push_back({int32_t(row % kChunk), within,
                                                           within / int32_t(runs_.size),
                                                           std::exchange(values[k], 0)});
    };
    for (int64_t first = 0; first < depth; first += 2 * kLanes) {
      const auto [even, odd] =
          at::vec::deinterleave2(load_vec(values + first), load_vec(values + first + kLanes));
      Vec peak = clamp_min(even.abs(), odd.abs());
      if (kAddsPairs) peak = clamp_min(peak, (even + odd).abs());
      if (all_lanes(peak < Vec(128.f))) continue;
      for (int64_t k = first; k < first + 2 * kLanes; k += 2) {
        if (std::abs(values[k]) > 127) take(k);
        if (std::abs(values[k + 1]) > 127 ||
            (kAddsPairs && std::abs(values[k] + values[k + 1]) > 128))
          take(k + 1);
      }
    }
  }

  const Matrix x_;
  const Quantiser quantiser_;
  const int64_t group_;
  std::vector<float> scales_;
  InputRuns runs_;
  int64_t slices_, slice_;
  std::vector<std::vector<Outlier>> outliers_;
};

}  // namespace mylib
