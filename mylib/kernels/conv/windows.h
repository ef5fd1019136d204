// One convolution, and its windows as the rows of a product.
#pragma once

#include "filter.h"

namespace mylib {

struct Convolution {
  const Image& x;
  Axis rows, cols;
  int64_t batch, groups;
  int64_t inputs, outputs;  // channels of one group

  bool is_pointwise() const { return rows.is_pointwise() && cols.is_pointwise(); }
  int64_t taps() const { return rows.taps * cols.taps; }
  int64_t pixels() const { return batch * rows.outputs * cols.outputs; }
  int64_t work() const { return pixels() * groups * taps() * inputs * round_up(outputs, kLanes); }
};

// Copies one slice of the windows of a few output pixels, and then of the next few.
class Windows {
 public:
  Windows(const Convolution& conv, int64_t group, const Slice& slice, int64_t pixel)
      : conv_(conv),
        first_(group * conv.inputs + slice.channel),
        channels_(slice.channels),
        ahead_(conv.x.offset(0, kTileCols * conv.cols.stride)),
        image_(pixel / conv.cols.outputs / conv.rows.outputs),
        row_(pixel / conv.cols.outputs % conv.rows.outputs),
        col_(pixel % conv.cols.outputs) {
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

  // It may write a vector past each row's end.
  void copy_next(int64_t count, Block to) {
    const Axis rows = conv_.rows, cols = conv_.cols;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t top = rows.start(row_), left = cols.start(col_);
      const float* const corner = conv_.x.at(image_, top, left) + first_;
      float* at = to[i];
      if (rows.holds_window(top) && cols.holds_window(left)) {
        for (const Run run : runs_) at = copy(corner + run.offset, run.length, at);
      } else {
        for (const Tap tap : taps_) {
          const bool inside = rows.holds(top + tap.down) && cols.holds(left + tap.across);
          at = inside ? copy(corner + tap.offset, channels_, at) : zero(channels_, at);
        }
      }
      if (++col_ == cols.outputs && (col_ = 0, ++row_ == rows.outputs)) row_ = 0, ++image_;
    }
  }

 private:
  struct Tap {
    int64_t down, across, offset;
  };
  struct Run {
    int64_t offset, length;
  };

  MYLIB_INLINE float* copy(const float* from, int64_t count, float* to) const {
    for (int64_t i = 0; i < count; i += kLanes) {
      __builtin_prefetch(from + i + ahead_);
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
  const int64_t ahead_;  // to the same place in the next tile's window
  int64_t image_, row_, col_;
  c10::SmallVector<Tap, 49> taps_;
  c10::SmallVector<Run, 49> runs_;
};

}  // namespace mylib
