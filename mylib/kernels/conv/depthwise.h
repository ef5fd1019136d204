// Convolutions in which each channel has a filter of its own. Vectors run along the channels.
//
// A table points to each tap of a few pixels, or to zeros for the padding. So the image is read in
// place, at any stride and dilation.
#pragma once

#include "convolution.h"
#include "result.h"

namespace mylib {

class DepthwiseConvolution {
 public:
  static bool suits(const Convolution& conv) {
    return conv.inputs == 1 && conv.outputs == 1 && conv.taps() <= 1 << 12;
  }

  DepthwiseConvolution(const Convolution& conv, const Filter& filter, const Result& result)
      : conv_(conv),
        filter_(filter),
        result_(result),
        threads_(threads_for(conv.work() / 4)),
        across_(ceil_div(conv.groups, conv.taps() > 9 ? kChannels / 2 : kChannels)),
        width_(round_up(ceil_div(conv.groups, across_), kVectors * kLanes)) {
    across_ = ceil_div(conv.groups, width_);
    const int64_t down = threads_ > 1 ? ceil_div(4 * threads_, across_) : 1;
    height_ = round_up(ceil_div(conv.pixels(), down), kPixels);
    down_ = ceil_div(conv.pixels(), height_);
  }

  void run() const {
    run_tasks(down_ * across_, threads_, [&](int64_t task) { run_block(task); });
  }

 private:
  static constexpr int kPixels = 8, kVectors = kManyRegisters ? 2 : 1;
  static constexpr int64_t kChannels = 256;

  using Taps = const float* [kPixels];

  void run_block(int64_t task) const {
    const int64_t first = task % across_ * width_, width = std::min(width_, conv_.groups - first);
    const int64_t top = task / across_ * height_, rows = std::min(height_, conv_.pixels() - top);
    const int64_t stride = round_up(width, kLanes), taps = conv_.taps();
    const int64_t at_once = std::max<int64_t>(Result::kBatch / stride / kPixels, 1) * kPixels;
    thread_local Scratch scratch;
    const int64_t table_floats = taps * sizeof(Taps) / sizeof(float);
    const Block weights{scratch.get((taps + at_once) * stride + table_floats), stride};
    const Block sums = weights.from(taps);
    Taps* const table = reinterpret_cast<Taps*>(sums[at_once]);
    for (int64_t c = 0; c < width; c += kLanes)
      filter_.pack(first + c, std::min(kLanes, width - c), {0, taps, 0, 1}, weights.from(0, c));

    Cursor cursor(conv_, top);
    for (int64_t done = 0; done < rows; done += at_once) {
      const int64_t batch = std::min(at_once, rows - done);
      int64_t written = 0;  // pixels, straight to the output
      for (int64_t r = 0; r < batch; r += kPixels) {
        const int64_t pixel = top + done + r, count = std::min<int64_t>(kPixels, batch - r);
        find_taps(cursor, count, first, table);
        const bool writes = count == kPixels && result_.is_all_in_tail(width);
        written += writes ? count : 0;
        for (int64_t c = 0; c < width;) {
          const Block out = writes ? result_.output(pixel, first + c) : sums.from(r, c);
          const auto finish = [&](auto& own) MYLIB_ALWAYS {
            result_.tail(writes).apply(own, pixel, first + c);
          };
          if (width - c >= kVectors * kLanes) {
            sum_taps<kVectors, true>(table, c, kLanes, weights, finish, out), c += kVectors * kLanes;
          } else {
            sum_taps<1, false>(table, c, width - c, weights, finish, out), c += kLanes;
          }
        }
      }
      if (written < batch)
        result_.run_steps(top + done + written, batch - written, first, width, sums.from(written));
    }
  }

  void find_taps(Cursor& cursor, int64_t count, int64_t first, Taps* table) const {
    alignas(kCacheLine) static constexpr float kZeros[kChannels] = {};
    const Axis rows = conv_.rows, cols = conv_.cols;
    const int64_t step = conv_.x.offset(0, cols.stride), gap = conv_.x.offset(0, cols.dilation);
    const int64_t line = conv_.x.offset(rows.dilation, 0);
    if (count == kPixels && cursor.is_inside(count)) {
      const float* const corner = cursor.corner() + first;
      for (int64_t r = 0; r < rows.taps; ++r) {
        for (int64_t c = 0; c < cols.taps; ++c, ++table) {
          for (int p = 0; p < kPixels; ++p) (*table)[p] = corner + r * line + c * gap + p * step;
        }
      }
      return cursor.advance(count);
    }
    // The pixels may lie in several lines. Those past the end see only padding.
    int64_t tops[kPixels], lefts[kPixels] = {};
    const float* corners[kPixels] = {};
    std::fill_n(tops, kPixels, rows.size);
    for (int64_t p = 0; p < count; ++p, cursor.advance())
      tops[p] = cursor.top(), lefts[p] = cursor.left(), corners[p] = cursor.corner() + first;
    for (int64_t r = 0; r < rows.taps; ++r) {
      for (int64_t c = 0; c < cols.taps; ++c, ++table) {
#pragma omp simd
        for (int p = 0; p < kPixels; ++p) {
          const bool inside = (uint64_t(tops[p] + r * rows.dilation) < uint64_t(rows.size)) &
                              (uint64_t(lefts[p] + c * cols.dilation) < uint64_t(cols.size));
          const uintptr_t tap = uintptr_t(corners[p]) + (r * line + c * gap) * sizeof(float);
          (*table)[p] = reinterpret_cast<const float*>(inside ? tap : uintptr_t(kZeros));
        }
      }
    }
  }

  template <int Vectors, bool IsWhole>
  MYLIB_INLINE void sum_taps(const Taps* table, int64_t channel, int64_t lanes, Block weights,
                             const auto& finish, Block out) const {
    Register sums[kPixels][Vectors];
    MYLIB_UNROLL
    for (int i = 0; i < kPixels * Vectors; ++i) sums[i / Vectors][i % Vectors] = Vec(0.f);
    const auto add_all = [&](const auto& load) MYLIB_ALWAYS {
      for (int64_t tap = 0, taps = conv_.taps(); tap < taps; ++tap) {
        Register own[Vectors];
        MYLIB_UNROLL
        for (int v = 0; v < Vectors; ++v) own[v] = load_vec(weights[tap] + channel + v * kLanes);
        MYLIB_UNROLL
        for (int i = 0; i < kPixels * Vectors; ++i) {
          const int p = i / Vectors, v = i % Vectors;
          sums[p][v] = add_product(sums[p][v], own[v], load(table[tap][p] + channel + v * kLanes));
        }
      }
    };
    if (IsWhole || lanes >= kLanes) {
      add_all([](const float* from) MYLIB_ALWAYS { return load_vec(from); });
    } else {
      add_all([=](const float* from) MYLIB_ALWAYS { return load_vec(from, lanes); });
    }
    finish(sums);
    MYLIB_UNROLL
    for (int i = 0; i < kPixels * Vectors; ++i)
      store_vec(out[i / Vectors] + i % Vectors * kLanes, sums[i / Vectors][i % Vectors]);
  }

  const Convolution& conv_;
  const Filter& filter_;
  const Result& result_;
  const int64_t threads_;
  int64_t across_;
  const int64_t width_;
  int64_t height_, down_;
};

}  // namespace mylib
