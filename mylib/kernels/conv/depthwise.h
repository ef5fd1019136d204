// Convolutions in which each channel has a filter of its own. Vectors run along the channels.
#pragma once

#include "result.h"
#include "windows.h"

namespace mylib {

class DepthwiseConvolution {
 public:
  // Its copy of a piece holds all that the windows span, so they must not be mostly gaps.
  static bool suits(const Convolution& conv) {
    return conv.inputs == 1 && conv.outputs == 1 && conv.rows.stride * conv.cols.stride <= 16 &&
           conv.rows.span() * conv.cols.span() <= 1 << 13;
  }

  DepthwiseConvolution(const Convolution& conv, const Filter& filter, const Result& result)
      : conv_(conv),
        filter_(filter),
        result_(result),
        threads_(threads_for(conv.work() / kLanes)),
        across_(ceil_div(conv.cols.outputs, kLongestRow)),
        width_(ceil_div(conv.cols.outputs, across_)),
        deep_(ceil_div(conv.groups, kChannels)) {
    const int64_t to_share = ceil_div(2 * threads_, conv.batch * across_ * deep_);
    const int64_t down = std::max(ceil_div(conv.rows.outputs, kPixels / width_), to_share);
    height_ = ceil_div(conv.rows.outputs, down);
    down_ = ceil_div(conv.rows.outputs, height_);
  }

  void run() const {
    run_tasks(conv_.batch * down_ * across_ * deep_, threads_,
              [&](int64_t task) { run_piece(task); });
  }

 private:
  static constexpr int64_t kPixels = 448, kLongestRow = 128, kChannels = 64;
  static constexpr int kSums = 8;

  // Of the outputs.
  struct Piece {
    int64_t image, top, height, left, width;
  };

  void run_piece(int64_t task) const {
    const Axis rows = conv_.rows, cols = conv_.cols;
    const int64_t first = task % deep_ * kChannels,
                  count = std::min(kChannels, conv_.groups - first);
    const int64_t top = task / deep_ / across_ % down_ * height_;
    const int64_t left = task / deep_ % across_ * width_;
    const Piece piece{task / deep_ / across_ / down_, top, std::min(height_, rows.outputs - top),
                      left, std::min(width_, cols.outputs - left)};
    const int64_t line = cols.span(piece.width) * kLanes, stride = round_up(count, kLanes);
    const int64_t plane_floats = rows.span(piece.height) * line;
    thread_local Scratch scratch;
    float* const weights = scratch.get(conv_.taps() * kLanes + plane_floats + kPixels * stride);
    const Block plane{weights + conv_.taps() * kLanes, line};
    const Block sums{plane.data + plane_floats, stride};

    for (int64_t c = 0; c < count; c += kLanes) {
      const int64_t lanes = std::min(kLanes, count - c);
      filter_.pack(first + c, lanes, {0, conv_.taps(), 0, 1}, {weights, kLanes});
      copy_plane(piece, first + c, lanes, plane, c == 0);
      for (int64_t r = 0; r < piece.height; ++r) {
        for (int64_t done = 0, parts = ceil_div(piece.width, kSums); parts > 0; --parts) {
          with_constant<kSums>(ceil_div(piece.width - done, parts), [&](auto pixels) {
            sum_windows<pixels.value>(plane.from(r * rows.stride, done * cols.stride * kLanes),
                                      weights, sums.from(r * piece.width + done, c));
            done += pixels.value;
          });
        }
      }
    }
    // The pixels of whole rows follow one another in the output.
    const int64_t lines = across_ == 1 ? 1 : piece.height,
                  length = piece.height * piece.width / lines;
    const int64_t at_once = Result::kBatch / stride;
    for (int64_t r = 0; r < lines; ++r) {
      const int64_t pixel = (piece.image * rows.outputs + top + r) * cols.outputs + left;
      for (int64_t done = 0; done < length; done += at_once) {
        result_.finish(pixel + done, std::min(at_once, length - done), first, count,
                       sums.from(r * length + done));
      }
    }
  }

  // One vector of channels, with the padding written out. That stays for the next vector.
  void copy_plane(const Piece& piece, int64_t channel, int64_t lanes, Block to, bool pad) const {
    const Axis rows = conv_.rows, cols = conv_.cols;
    const int64_t left = cols.start(piece.left), length = cols.span(piece.width);
    const int64_t begin = std::clamp<int64_t>(-left, 0, length);
    const int64_t end = std::clamp(cols.size - left, begin, length), step = conv_.x.offset(0, 1);
    for (int64_t r = 0, row = rows.start(piece.top); r < rows.span(piece.height); ++r, ++row) {
      const int64_t filled = rows.holds(row) ? end : begin;
      if (pad) {
        std::fill(to[r], to[r] + begin * kLanes, 0.f);
        std::fill(to[r] + filled * kLanes, to[r] + length * kLanes, 0.f);
      }
      const float* from = conv_.x.at(piece.image, row, left + begin) + channel;
      for (int64_t i = begin; i < filled; ++i, from += step) {
        __builtin_prefetch(from + kCacheLine / sizeof(float), 0, 2);
        store_vec(to[r] + i * kLanes, load_vec(from, lanes));
      }
    }
  }

  template <int Pixels>
  MYLIB_INLINE void sum_windows(Block plane, const float* weights, Block to) const {
    const Axis& cols = conv_.cols;
    const int64_t step = cols.stride * kLanes, gap = cols.dilation * kLanes, across = cols.taps;
    Register sums[Pixels];
    MYLIB_UNROLL
    for (int p = 0; p < Pixels; ++p) sums[p] = Vec(0.f);
    for (int64_t r = 0; r < conv_.rows.taps; ++r) {
      const float* from = plane[r * conv_.rows.dilation];
      for (int64_t c = 0; c < across; ++c, from += gap, weights += kLanes) {
        const Vec weight = in_register(load_vec(weights));
        MYLIB_UNROLL
        for (int p = 0; p < Pixels; ++p)
          sums[p] = add_product(sums[p], weight, load_vec(from + p * step));
      }
    }
    MYLIB_UNROLL
    for (int p = 0; p < Pixels; ++p) store_vec(to[p], sums[p]);
  }

  const Convolution& conv_;
  const Filter& filter_;
  const Result& result_;
  const int64_t threads_, across_, width_, deep_;
  int64_t height_, down_;
};

}  // namespace mylib
