// A convolution's windows as the rows of a product.
#pragma once

#include "convolution.h"
#include "window_tile.h"

namespace mylib {

// One slice of the windows of a few output pixels, and then of the next few.
class Windows {
 public:
  Windows(const Convolution& conv, int64_t group, const Slice& slice, int64_t pixel)
      : conv_(conv),
        first_(group * conv.inputs + slice.channel),
        channels_(slice.channels),
        step_(conv.x.offset(0, conv.cols.stride)),
        cursor_(conv, pixel) {
    for (int64_t tap = slice.tap; tap < slice.tap + slice.taps; ++tap) {
      const int64_t down = tap / conv.cols.taps * conv.rows.dilation;
      const int64_t across = tap % conv.cols.taps * conv.cols.dilation;
      const int64_t offset = conv.x.offset(down, across);
      taps_.push_back({down, across, offset});
      if (runs_.empty() || runs_.back().offset + runs_.back().length != offset)
        runs_.push_back({offset, 0});
      runs_.back().length += channels_;
    }
  }

  std::span<const Run> runs() const { return runs_; }

  // Where the next windows begin in the image. If one reaches into the padding, it gives false and
  // stays where it is.
  MYLIB_INLINE bool find_next(int64_t count, const float** corners) {
    if (conv_.gate.data) return false;
    if (cursor_.is_inside(count)) {
      const float* const corner = cursor_.corner() + first_;
      for (int64_t i = 0; i < count; ++i) corners[i] = corner + i * step_;
      return cursor_.advance(count), true;
    }
    Cursor ahead = cursor_;
    for (int64_t i = 0; i < count; ++i, ahead.advance()) {
      if (!ahead.is_inside()) return false;
      corners[i] = ahead.corner() + first_;
    }
    for (int64_t i = 0; i < count; ++i) cursor_.advance();
    return true;
  }

  // It may write a vector past each row's end.
  void copy_next(int64_t count, Block to) {
    for (int64_t i = 0; i < count; ++i, cursor_.advance()) {
      const int64_t top = cursor_.top(), left = cursor_.left();
      const float* const corner = cursor_.corner() + first_;
      float* at = to[i];
      if (conv_.gate.data) {  // only with a window of one pixel
        const float* const factors = conv_.gate[cursor_.image()] + first_;
        for (int64_t c = 0; c < channels_; c += kLanes)
          store_vec(at + c, load_vec(corner + c, channels_ - c) * load_vec(factors + c));
      } else if (cursor_.is_inside()) {
        for (const Run run : runs_) at = copy(corner + run.offset, run.length, at);
      } else {
        for (const Tap tap : taps_) {
          const bool inside =
              conv_.rows.holds(top + tap.down) && conv_.cols.holds(left + tap.across);
          at = inside ? copy(corner + tap.offset, channels_, at) : zero(channels_, at);
        }
      }
    }
  }

 private:
  struct Tap {
    int64_t down, across, offset;
  };

  MYLIB_INLINE float* copy(const float* from, int64_t count, float* to) const {
    for (int64_t i = 0; i < count; i += kLanes) {
      __builtin_prefetch(from + i + kTileCols * step_);
      store_vec(to + i, load_vec(from + i, count - i));
    }
    return to + count;
  }

  static MYLIB_INLINE float* zero(int64_t count, float* to) {
    for (int64_t i = 0; i < count; i += kLanes) store_vec(to + i, in_register(Vec(0.f)));
    return to + count;
  }

  const Convolution& conv_;
  const int64_t first_, channels_;
  const int64_t step_;  // from one window to the next
  Cursor cursor_;
  c10::SmallVector<Tap, 49> taps_;
  c10::SmallVector<Run, 49> runs_;
};

// A slice's runs, cut into parts that are summed apart. That keeps the error near that of a dot
// product with vectors along the sum.
class Parts {
 public:
  Parts(std::span<const Run> runs, int64_t depth)
      : each_(round_up(ceil_div(depth, ceil_div(depth, kLongest)), 8)) {
    int64_t done = 0;
    for (Run run : runs) {
      for (int64_t length; run.length > 0; run.offset += length, run.length -= length) {
        if (done % each_ == 0) starts_.push_back(runs_.size());
        length = std::min(run.length, each_ - done % each_);
        runs_.push_back({run.offset, length}), done += length;
      }
    }
    starts_.push_back(runs_.size());
  }

  int64_t count() const { return starts_.size() - 1; }
  int64_t depth_before(int64_t part) const { return part * each_; }
  std::span<const Run> operator[](int64_t part) const {
    return {runs_.data() + starts_[part], runs_.data() + starts_[part + 1]};
  }

 private:
  static constexpr int64_t kLongest = 160;

  const int64_t each_;
  c10::SmallVector<Run, 52> runs_;
  c10::SmallVector<size_t, 4> starts_;
};

}  // namespace mylib
