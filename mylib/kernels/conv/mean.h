// The mean of each channel over an image's pixels.
#pragma once

#include <mylib/blocks.h>

#include "image.h"

namespace mylib {

// Floats of the shape [batch, channels, 1].
inline at::Tensor mean_over_pixels(const at::Tensor& x) {
  constexpr int kVectors = 4;
  constexpr int64_t kWidth = kVectors * kLanes, kAtOnce = 64;
  const int64_t channels = x.size(1), threads = threads_for(x.numel());
  const Partition cols =
      Partition::in_blocks_of(kWidth, channels).for_threads(threads, {kLanes, 4}, x.size(0));
  const int64_t across = cols.count;
  const int64_t height = height_of(x), width = x.size(-1);
  const at::Tensor means = new_output({x.size(0), channels, 1}, at::kFloat);
  const Block to{means.data_ptr<float>(), channels};
  const Image image(x);
  run_tasks(x.size(0) * across, threads, [&](int64_t task) {
    const int64_t first = cols.begin(task % across), count = cols.length(task % across);
    const auto lanes = [&](int v) { return std::max<int64_t>(count - v * kLanes, 0); };
    // In three levels, which keeps the error of a large image small.
    Vec total[kVectors], line[kVectors];
    std::fill_n(total, kVectors, Vec(0.f));
    for (int64_t row = 0; row < height; ++row) {
      std::fill_n(line, kVectors, Vec(0.f));
      for (int64_t left = 0; left < width; left += kAtOnce) {
        Vec part[kVectors];
        std::fill_n(part, kVectors, Vec(0.f));
        for (int64_t col = left; col < std::min(left + kAtOnce, width); ++col) {
          const float* const from = image.at(task / across, row, col) + first;
          MYLIB_UNROLL
          for (int v = 0; v < kVectors; ++v)
            part[v] = part[v] + load_vec(from + v * kLanes, lanes(v));
        }
        for (int v = 0; v < kVectors; ++v) line[v] = line[v] + part[v];
      }
      for (int v = 0; v < kVectors; ++v) total[v] = total[v] + line[v];
    }
    for (int v = 0; v < kVectors && lanes(v) > 0; ++v)
      store_vec(to[task / across] + first + v * kLanes, total[v] / Vec(height * width), lanes(v));
  });
  return means;
}

}  // namespace mylib
