// One convolution's input and sizes, and a walk over its outputs.
#pragma once

#include "filter.h"

namespace mylib {

struct Convolution {
  const Image& x;
  Axis rows, cols;
  int64_t batch, groups;
  int64_t inputs, outputs;  // channels of one group
  Block gate{};             // for each image a factor for each channel of `x`, or no data

  bool is_pointwise() const { return rows.is_pointwise() && cols.is_pointwise(); }
  int64_t taps() const { return rows.taps * cols.taps; }
  int64_t pixels() const { return batch * rows.outputs * cols.outputs; }
  int64_t work() const { return pixels() * groups * taps() * inputs * round_up(outputs, kLanes); }
};

// An output pixel, and where its window begins in the input.
class Cursor {
 public:
  Cursor(const Convolution& conv, int64_t pixel)
      : conv_(conv),
        image_(pixel / conv.cols.outputs / conv.rows.outputs),
        row_(pixel / conv.cols.outputs % conv.rows.outputs),
        col_(pixel % conv.cols.outputs) {}

  int64_t image() const { return image_; }
  int64_t top() const { return conv_.rows.start(row_); }
  int64_t left() const { return conv_.cols.start(col_); }
  const float* corner() const { return conv_.x.at(image_, top(), left()); }
  int64_t left_in_line() const { return conv_.cols.outputs - col_; }

  // Whether the windows of `count` pixels lie in this line, and need no padding.
  bool is_inside(int64_t count = 1) const {
    return count <= left_in_line() && conv_.rows.holds_window(top()) && left() >= 0 &&
           left() + conv_.cols.span(count) <= conv_.cols.size;
  }

  // At most to the start of the next line.
  void advance(int64_t count = 1) {
    if ((col_ += count) == conv_.cols.outputs && (col_ = 0, ++row_ == conv_.rows.outputs))
      row_ = 0, ++image_;
  }

 private:
  const Convolution& conv_;
  int64_t image_, row_, col_;
};

}  // namespace mylib
