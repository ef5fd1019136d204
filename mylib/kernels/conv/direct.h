// Any convolution, as a product of its windows with its weight.
//
// A task is a block of pixels by a block of output channels. Only as many windows as one tile takes
// exist at a time, and those of a 1 x 1 convolution are the image itself.
#pragma once

#include "result.h"
#include "windows.h"

namespace mylib {

class DirectConvolution {
 public:
  DirectConvolution(const Convolution& conv, const Filter& filter, const Result& result)
      : conv_(conv),
        filter_(filter),
        result_(result),
        slices_(conv.taps(), conv.inputs),
        threads_(threads_for(conv.work() / 2)) {
    if (conv.is_pointwise()) in_place_ = conv.x.as_matrix(conv.inputs);
    // Each block of pixels packs the weight again, which costs more than copying windows again.
    const int64_t wanted = threads_ > 1 ? ceil_div(4 * threads_, conv.groups) : 1;
    const int64_t fewest = ceil_div(conv.pixels(), kBlockPixels);
    const int64_t widest = std::min(kWidest, kPanelFloats / slices_.deepest());
    const int64_t across = std::max(ceil_div(conv.outputs, widest), ceil_div(wanted, fewest));
    width_ = std::max(kNarrowest, round_up(ceil_div(conv.outputs, across), kTileRows));
    across_ = ceil_div(conv.outputs, width_);
    const int64_t down = std::max(fewest, ceil_div(std::min(wanted, 2 * threads_), across_));
    height_ = round_up(ceil_div(conv.pixels(), down), kTileCols);
    down_ = ceil_div(conv.pixels(), height_);
  }

  void run() const {
    run_tasks(conv_.groups * down_ * across_, threads_, [&](int64_t task) { run_block(task); });
  }

 private:
  static constexpr int64_t kBlockPixels = 252, kNarrowest = std::max<int64_t>(kTileRows, 32);
  static constexpr int64_t kWidest = 256, kPanelFloats = 32 << 10, kLongestRun = 128;

  struct Columns {
    int64_t group, first, width;  // `first` counts the channels of all groups
  };

  Columns columns_of(int64_t task) const {
    const int64_t group = task / (down_ * across_) % conv_.groups, col = task % across_ * width_;
    return {group, group * conv_.outputs + col, std::min(width_, conv_.outputs - col)};
  }

  Matrix upcoming(int64_t task, int64_t slice) const {
    const bool is_last = slice + 1 == slices_.count();
    const Columns next = columns_of(task + is_last);
    return filter_.memory_of(next.first, next.width, slices_[is_last ? 0 : slice + 1]);
  }

  // In short runs, which keeps the error near that of a dot product with vectors along the sum.
  static void add_products(const Matrix& band, const Panels& weight, Block sums, bool accumulate,
                           Prefetcher& prefetcher) {
    const int64_t run = round_up(ceil_div(band.cols, ceil_div(band.cols, kLongestRun)), 8);
    for (int64_t col = 0; col < weight.cols; col += kTileRows) {
      for (int64_t k = 0; k < band.cols; k += run) {
        multiply(band.block(0, band.rows, k, std::min(run, band.cols - k)), weight.at(col).from(k),
                 std::min(kTileRows, weight.cols - col), sums.from(0, col), accumulate || k > 0,
                 prefetcher);
      }
    }
  }

  void run_block(int64_t task) const {
    const auto [group, first, width] = columns_of(task);
    const int64_t top = task / across_ % down_ * height_;
    const int64_t rows = std::min(height_, conv_.pixels() - top);
    const int64_t stride = Block::stride_for(width), count = slices_.count();
    const int64_t at_once = std::max<int64_t>(Result::kBatch / stride / kTileCols, 1) * kTileCols;
    constexpr int64_t kWindowStride = Block::stride_for(Slices::kDeepest + kLanes);
    alignas(kCacheLine) float copies[kTileCols * kWindowStride];
    thread_local Scratch packed, scratch;
    thread_local std::pair<int64_t, int64_t> held;
    float* const panels = packed.get(slices_.deepest() * width_);
    const Block sums{scratch.get((count > 1 ? rows : at_once) * stride), stride};

    for (int64_t index = 0; index < count; ++index) {
      const Slice slice = slices_[index];
      const Panels weight{panels, slice.depth(), width};
      const bool is_packed = std::exchange(held, {call_, first}) == std::pair(call_, first);
      if (!is_packed || count > 1) filter_.pack(first, slice, weight);
      Prefetcher prefetcher;
      if (count * across_ * conv_.groups > 1)
        prefetcher = upcoming(task, index)
                         .prefetcher(prefetch_steps(sums.matrix(rows, slice.depth()), width));
      Windows windows(conv_, group, slice, top);
      for (int64_t done = 0; done < rows; done += at_once) {
        const int64_t batch = std::min(at_once, rows - done);
        const Block own = sums.from(count > 1 ? done : 0);
        for (int64_t r = 0; r < batch; r += kTileCols) {
          const int64_t pixel = top + done + r, height = std::min<int64_t>(kTileCols, batch - r);
          const Block copy{copies, kWindowStride};
          if (!in_place_) windows.copy_next(height, copy);
          const int64_t channel = group * conv_.inputs + slice.channel;
          const Matrix band = in_place_ ? in_place_->block(pixel, height, channel, slice.channels)
                                        : copy.matrix(height, slice.depth());
          if (index + 1 == count) result_.prefetch(pixel, height, first, width);
          add_products(band, weight, own.from(r), index > 0, prefetcher);
        }
        if (index + 1 == count) result_.finish(top + done, batch, first, width, own);
      }
    }
  }

  const Convolution& conv_;
  const Filter& filter_;
  const Result& result_;
  const Slices slices_;
  const int64_t threads_, call_ = new_call_number();
  std::optional<Matrix> in_place_;
  int64_t width_, across_, height_, down_;
};

}  // namespace mylib
