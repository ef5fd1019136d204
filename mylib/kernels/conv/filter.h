// A convolution's weight, which is rearranged a slice at a time so that vectors run along its
// output channels.
#pragma once

#include <mylib/blocks.h>

#include "frozen.h"
#include "image.h"

namespace mylib {

// A part of the sum: these input channels of these taps. Its terms are in the order of the taps.
struct Slice {
  int64_t tap, taps, channel, channels;

  int64_t depth() const { return taps * channels; }
};

// The sum of one output, cut by shape alone, so that its rounding does not vary with the threads.
class Slices {
 public:
  static constexpr int64_t kDeepest = 288;

  Slices(int64_t taps, int64_t channels) : taps_(taps), channels_(channels) {
    const int64_t fitting = kDeepest / taps;
    const int64_t most = channels <= fitting ? channels : std::max<int64_t>(fitting / 16, 1) * 16;
    across_ = ceil_div(channels, most);
    each_channels_ = std::min(channels, round_up(ceil_div(channels, across_), 16));
    each_taps_ = ceil_div(taps, ceil_div(taps, kDeepest / each_channels_));
  }

  int64_t count() const { return across_ * ceil_div(taps_, each_taps_); }
  int64_t deepest() const { return each_taps_ * each_channels_; }

  Slice operator[](int64_t index) const {
    const int64_t down = ceil_div(taps_, each_taps_);
    const int64_t tap = index % down * each_taps_, channel = index / down * each_channels_;
    return {tap, std::min(each_taps_, taps_ - tap), channel,
            std::min(each_channels_, channels_ - channel)};
  }

 private:
  int64_t taps_, channels_, across_, each_taps_, each_channels_;
};

class Filter {
 public:
  explicit Filter(const at::Tensor& weight) : Filter(readable(weight), 0) {}

  // Of floats whose input channels lie side by side. The strides of the taps may be negative.
  Filter(const float* data, const Strides& strides, int64_t channels, int64_t height, int64_t width)
      : strides_(strides),
        channels_(channels),
        width_(width),
        taps_(height * width),
        whole_{data, at::kFloat, 0, 0, strides.outer, 1} {}

  Frozen* frozen() const { return frozen_; }

  // Writes `slice.depth()` vectors, for at most kLanes output channels.
  void pack(int64_t first, int64_t count, const Slice& slice, Block to) const {
    const auto transposed = [&](int64_t offset, int64_t length, Block place) {
      place.load(whole_.block(first, count, offset, length).transposed());
    };
    const int64_t start = offset_of(slice.tap, slice.channel);
    if (!has_taps_inside_) {
      for (int64_t t = 0; t < slice.taps; ++t)
        transposed(offset_of(slice.tap + t, slice.channel), slice.channels,
                   to.from(t * slice.channels));
    } else if (slice.channels > 1 && slice.taps == strides_.channel) {
      const Matrix m = whole_.block(first, count, start, slice.depth());
      with_float_type(m.dtype, [&](auto type) { sort_by_tap<decltype(type)>(m, slice, to); });
    } else {
      for (int64_t c = 0; c < slice.channels; ++c)
        transposed(start + c * strides_.channel, slice.taps, {to[c], slice.channels * to.stride});
    }
  }

  void pack(int64_t first, const Slice& slice, const Panels& to) const {
    for (int64_t col = 0; col < to.cols; col += kLanes) {
      pack(first + col, std::min(kLanes, to.cols - col), slice,
           to.at(col - col % kTileRows).from(0, col % kTileRows));
    }
  }

  // The memory to fetch ahead for a slice. Where that is not one run, it is this share of the rows.
  Matrix memory_of(int64_t first, int64_t count, const Slice& slice) const {
    if (has_taps_inside_ || taps_ == 1)
      return whole_.block(first, count, offset_of(slice.tap, slice.channel), slice.depth());
    if (strides_.col != channels_) return {};
    const int64_t top = count * slice.channel / channels_;
    const int64_t rows = count * (slice.channel + slice.channels) / channels_ - top;
    return whole_.block(first + top, rows, offset_of(slice.tap, 0), slice.taps * channels_);
  }

 private:
  Filter(at::Tensor weight, int)
      : strides_(weight),
        channels_(weight.size(1)),
        width_(weight.size(-1)),
        taps_(height_of(weight) * width_),
        has_taps_inside_(has_taps_inside(weight)),
        whole_{weight.const_data_ptr(), weight.scalar_type(), 0, 0, strides_.outer, 1},
        frozen_(Frozen::of(weight)),
        tensor_(std::move(weight)) {}

  // Whether the taps of each pair of channels are one run.
  static bool has_taps_inside(const at::Tensor& w) {
    const int64_t height = height_of(w), width = w.size(-1);
    return height * width > 1 && (width == 1 || w.stride(-1) == 1) &&
           (height == 1 || w.stride(2) == width);
  }

  // Both of PyTorch's layouts are.
  static at::Tensor readable(const at::Tensor& w) {
    return Strides(w).channel == 1 || has_taps_inside(w) ? w : w.contiguous();
  }

  int64_t offset_of(int64_t tap, int64_t channel) const {
    return tap / width_ * strides_.row + tap % width_ * strides_.col + channel * strides_.channel;
  }

  // Each row of `m` holds one channel's taps after another's.
  template <class T>
  static void sort_by_tap(const Matrix m, const Slice slice, const Block to) {
    float* places[Slices::kDeepest];
    for (int64_t c = 0, k = 0; c < slice.channels; ++c) {
      for (int64_t t = 0; t < slice.taps; ++t) places[k++] = to[t * slice.channels + c];
    }
    const auto square = [&](int64_t k, int64_t height, int64_t width) MYLIB_ALWAYS {
      const T* const from = static_cast<const T*>(m.data) + k;
      Register rows[kLanes];
      MYLIB_UNROLL
      for (int i = 0; i < kLanes; ++i)
        rows[i] = i < height ? load_vec(from + i * m.row_stride, width) : Vec(0.f);
      transpose(rows);
      MYLIB_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (i < width) store_vec(places[k + i], rows[i]);
      }
    };
    int64_t k = 0;
    for (; m.rows == kLanes && k + kLanes <= m.cols; k += kLanes) square(k, kLanes, kLanes);
    for (; k < m.cols; k += kLanes) square(k, m.rows, m.cols - k);
  }

  const Strides strides_;
  const int64_t channels_, width_, taps_;
  const bool has_taps_inside_ = false;
  const Matrix whole_;
  Frozen* const frozen_ = nullptr;
  const at::Tensor tensor_;
};

}  // namespace mylib
