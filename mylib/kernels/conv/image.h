// A convolution's input, with its channels side by side, and how a window moves over it.
#pragma once

#include <mylib/matrix.h>
#include <mylib/tasks.h>

namespace mylib {

// One spatial axis. What lies outside the input counts as zero.
struct Axis {
  int64_t size = 1, taps = 1, stride = 1, dilation = 1, before = 0, outputs = 1;

  // Where the first tap of an output lies.
  int64_t start(int64_t output) const { return output * stride - before; }
  // How far the windows of `count` outputs in a row reach.
  int64_t span(int64_t count = 1) const { return (count - 1) * stride + (taps - 1) * dilation + 1; }
  bool holds(int64_t place) const { return place >= 0 && place < size; }
  bool holds_window(int64_t start) const { return start >= 0 && start + span() <= size; }
  bool is_pointwise() const { return taps == 1 && stride == 1 && before == 0 && outputs == size; }
};

// Of [batch, channels, length] or [batch, channels, height, width], always as the latter.
struct Strides {
  int64_t outer, channel, row, col;

  Strides(int64_t outer, int64_t row, int64_t col) : outer(outer), channel(1), row(row), col(col) {}
  explicit Strides(const at::Tensor& x)
      : outer(x.stride(0)),
        channel(x.size(1) == 1 ? 1 : x.stride(1)),
        row(x.dim() == 4 ? x.stride(2) : 0),
        col(x.stride(-1)) {}
};

inline int64_t height_of(const at::Tensor& x) { return x.dim() == 4 ? x.size(2) : 1; }

using Sizes = c10::SmallVector<int64_t, 4>;

// Without the height if `x` has none.
inline Sizes sizes_like(const at::Tensor& x, int64_t outer, int64_t channels, int64_t height,
                        int64_t width) {
  return x.dim() == 4 ? Sizes{outer, channels, height, width} : Sizes{outer, channels, width};
}

// Floats whose channels lie side by side are read in place. Anything else is copied to be so.
class Image {
 public:
  explicit Image(const at::Tensor& x)
      : strides_(x), batch_(x.size(0)), height_(height_of(x)), width_(x.size(-1)) {
    if (x.scalar_type() == at::kFloat && strides_.channel == 1) {
      data_ = x.const_data_ptr<float>();
    } else {
      copy(x);
    }
  }

  int64_t offset(int64_t row, int64_t col) const { return row * strides_.row + col * strides_.col; }
  const float* at(int64_t image, int64_t row, int64_t col) const {
    return data_ + image * strides_.outer + offset(row, col);
  }

  Image only(int64_t image) const {
    Image one = *this;
    one.data_ += image * strides_.outer, one.batch_ = 1;
    return one;
  }

  // A row for each pixel, if all of them lie at one stride.
  std::optional<Matrix> as_matrix(int64_t channels) const {
    const int64_t step = width_ > 1 ? strides_.col : height_ > 1 ? strides_.row : strides_.outer;
    if ((height_ > 1 && strides_.row != width_ * step) ||
        (batch_ > 1 && strides_.outer != height_ * width_ * step))
      return {};
    return Matrix{data_, at::kFloat, batch_ * height_ * width_, channels, step, 1};
  }

 private:
  static constexpr int64_t kPixelsAtOnce = 64;

  void copy(const at::Tensor& x) {
    const Strides given = strides_;
    const int64_t channels = x.size(1), pieces = ceil_div(width_, kPixelsAtOnce);
    // Few channels stay dense, so that a row of a window is one run.
    const int64_t step = channels < kLanes ? channels : round_up(channels, kLanes);
    copy_ = new_output({batch_, height_, width_, step}, at::kFloat);
    float* const floats = copy_.data_ptr<float>();
    data_ = floats;
    strides_.col = step, strides_.row = width_ * step, strides_.outer = height_ * width_ * step;
    const Matrix whole{x.const_data_ptr(), x.scalar_type(), 0, 0, 0, 1};
    run_ranges(batch_ * height_ * pieces, 4 * kPixelsAtOnce * step, [&](int64_t task, int64_t end) {
      for (; task < end; ++task) {
        const int64_t line = task / pieces, col = task % pieces * kPixelsAtOnce;
        const int64_t first = line / height_ * given.outer + line % height_ * given.row;
        Matrix m = whole.block(0, std::min(kPixelsAtOnce, width_ - col), first + col * given.col,
                               channels);
        m.row_stride = given.col, m.col_stride = given.channel;
        float* const to = floats + (line * width_ + col) * step;
        channels < kLanes ? interleave(m, to) : copy_to_floats(m, to, step);
      }
    });
  }

  static void interleave(const Matrix m, float* to) {
    m.visit([=](auto* from) {
      for (int64_t c = 0; c < m.cols; ++c) {
        for (int64_t r = 0; r < m.rows; ++r)
          to[r * m.cols + c] = from[r * m.row_stride + c * m.col_stride];
      }
    });
  }

  Strides strides_;
  int64_t batch_, height_, width_;
  const float* data_;
  at::Tensor copy_;
};

}  // namespace mylib
