// The gradient of a convolution's weight: its windows times the result's gradient, summed over
// the pixels. A task is a slice of the windows by a block of output channels.
#pragma once

#include "windows.h"

namespace mylib {

class WeightGradient {
 public:
  WeightGradient(const Convolution& conv, const at::Tensor& grad)
      : conv_(conv),
        grad_(as_rows(grad.movedim(1, -1))),
        has_height_(grad.dim() == 4),
        slices_(conv.taps(), conv.inputs),
        threads_(threads_for(conv.work() / 2)),
        cols_(Partition::in_blocks_of(kWidth, conv.outputs)),
        // A small weight is summed in parts. Their number rests on the shape alone, as do the bits.
        parts_(std::max<int64_t>(1, std::min(kFewestTasks / (slices_.count() * cols_.count),
                                             conv.pixels() / (4 * kPixels)))) {
    cols_ = cols_.for_threads(threads_, {kLanes, 2 * kLanes}, parts_ * slices_.count());
  }

  // With its channels last.
  at::Tensor run() const {
    at::Tensor sums = new_output(
        {parts_, conv_.outputs, conv_.rows.taps, conv_.cols.taps, conv_.inputs}, at::kFloat);
    if (conv_.pixels() == 0) sums.zero_();
    float* const data = sums.data_ptr<float>();
    const int64_t tasks = conv_.pixels() ? parts_ * slices_.count() * cols_.count : 0;
    run_tasks(tasks, threads_, [&](int64_t task) { run_block(task, data); });
    sums = (parts_ == 1 ? sums[0] : sums.sum(0)).to(grad_.scalar_type());
    return (has_height_ ? sums : sums.squeeze(1)).movedim(-1, 1);
  }

 private:
  static constexpr int64_t kWidth = 128, kPixels = 96, kFewestTasks = 16;

  void run_block(int64_t task, float* all) const {
    const int64_t first = cols_.begin(task % cols_.count), width = cols_.length(task % cols_.count);
    const Slice slice = slices_[task / cols_.count % slices_.count()];
    const int64_t part = task / cols_.count / slices_.count();
    const int64_t top = conv_.pixels() * part / parts_, end = conv_.pixels() * (part + 1) / parts_;
    constexpr int64_t kLong = Block::stride_for(Slices::kDeepest + kLanes);
    constexpr int64_t kWide = Block::stride_for(kWidth);
    thread_local Scratch scratch;
    const Block copies{scratch.get(kPixels * (kLong + kWidth) + Slices::kDeepest * kWide), kLong};
    const Block sums{copies[kPixels] + kPixels * kWidth, kWide};
    const Matrix grad = Matrix::of(grad_);
    Windows windows(conv_, 0, slice, top);
    for (int64_t pixel = top; pixel < end; pixel += kPixels) {
      const int64_t count = std::min(kPixels, end - pixel);
      const Panels panels{copies[kPixels], count, width};
      const Matrix left = copies.matrix(count, slice.depth()).transposed();
      const int64_t next = std::min(kPixels, end - pixel - count);
      Prefetcher prefetcher =
          grad.block(pixel + count, next, first, width).prefetcher(prefetch_steps(left, width));
      panels.load(grad.block(pixel, count, first, width));
      windows.copy_next(count, copies);
      multiply(left, panels, sums, pixel > top, prefetcher);
    }
    const int64_t depth = conv_.taps() * conv_.inputs;
    const Matrix out{all + part * conv_.outputs * depth, at::kFloat, 0, 0, depth, 1};
    for (int64_t c = 0; c < width; c += kLanes) {
      const int64_t count = std::min(kLanes, width - c);
      copies.load(sums.from(0, c).matrix(slice.depth(), count).transposed());
      for (int64_t t = 0; t < slice.taps; ++t) {
        const int64_t place = (slice.tap + t) * conv_.inputs + slice.channel;
        store_floats(copies.data + t * slice.channels, kLong,
                     out.block(first + c, count, place, slice.channels));
      }
    }
  }

  const Convolution conv_;
  const at::Tensor grad_;
  const bool has_height_;
  const Slices slices_;
  const int64_t threads_;
  Partition cols_;
  const int64_t parts_;
};

}  // namespace mylib
