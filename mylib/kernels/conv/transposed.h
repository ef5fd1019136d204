// A transposed convolution, which is also the gradient of a convolution's input: a convolution with
// the weight turned round. Under a stride, each residue of a place meets only some taps, and is a
// convolution apart.
#pragma once

#include <numeric>

#include "paths.h"

namespace mylib {

// Its axes are those of the convolution that it transposes: `size` is the result's.
class TransposedConvolution {
 public:
  TransposedConvolution(const at::Tensor& x, const at::Tensor& weight, Axis rows, Axis cols)
      : x_(x),
        weight_(weight.is_non_overlapping_and_dense() && weight.stride(0) == weight[0].numel()
                    ? weight
                    : weight.contiguous()),
        rows_(rows),
        cols_(cols),
        pitch_(Block::stride_for(weight.size(0))) {}

  // A weight's NaN or infinity would meet zeros that stand for no term. ATen serves then.
  void run(const Result& result, c10::function_ref<at::Tensor()> by_library) const {
    if (x_.size(0) == 0) return;
    const at::Tensor turned = transposed_weight();
    if (!turned.defined()) {
      const at::Tensor sums = by_library().movedim(1, -1).contiguous();
      return finish(result, sums.numel() / weight_.size(1), sums);
    }
    const Image image(x_);
    for (int64_t row = 0; row < std::min(rows_.stride, rows_.size); ++row) {
      for (int64_t col = 0; col < std::min(cols_.stride, cols_.size); ++col) {
        const Phase down = phase(rows_, row), across = phase(cols_, col);
        const Result part = result.part({row, rows_.stride, down.axis.outputs},
                                        {col, cols_.stride, across.axis.outputs});
        if (down.axis.taps * across.axis.taps > 0) {
          convolve_phase(image, turned, down, across, part);
        } else {
          finish(part, x_.size(0) * down.axis.outputs * across.axis.outputs, {});
        }
      }
    }
  }

 private:
  // From sums with their channels last, or from zeros.
  void finish(const Result& result, int64_t pixels, const Optional& sums) const {
    constexpr int64_t kAtOnce = 16;
    const int64_t width = weight_.size(1), stride = Block::stride_for(width);
    run_ranges(pixels, width, [&](int64_t begin, int64_t end) {
      thread_local Scratch scratch;
      const Block block{scratch.get(kAtOnce * stride), stride};
      for (int64_t pixel = begin; pixel < end; pixel += kAtOnce) {
        const int64_t count = std::min(kAtOnce, end - pixel);
        std::fill(block.data, block[count], 0.f);
        if (sums) {
          const Matrix all{sums->const_data_ptr(), sums->scalar_type(), pixels, width, width, 1};
          block.load(all.block(pixel, count, 0, width));
        }
        result.finish(pixel, count, 0, width, block);
      }
    });
  }

  // The window over the input. Its taps are the weight's from `last` down, `step` apart.
  struct Phase {
    Axis axis;
    int64_t last, step;
  };

  static Phase phase(const Axis& a, int64_t residue) {
    const auto distance = [&](int64_t tap) { return tap * a.dilation - a.before - residue; };
    const int64_t common = std::gcd(a.stride, a.dilation), step = a.stride / common;
    int64_t last = a.taps - 1;
    while (last >= 0 && distance(last) % a.stride != 0) --last;
    return {{a.outputs, last < 0 ? 0 : last / step + 1, 1, a.dilation / common,
             distance(last) / a.stride, ceil_div(a.size - residue, a.stride)},
            last,
            step};
  }

  // A row for each element of one filter, in the weight's own order, and a column for each filter.
  // Nothing if one is not finite.
  at::Tensor transposed_weight() const {
    const int64_t filters = weight_.size(0), depth = weight_.numel() / filters;
    const at::Tensor turned = new_output({depth, pitch_}, at::kFloat);
    const Block to{turned.data_ptr<float>(), pitch_};
    const Matrix m{weight_.const_data_ptr(), weight_.scalar_type(), filters, depth, depth, 1};
    constexpr int64_t kAtOnce = 64;
    std::atomic<bool> finite = true;
    run_ranges(ceil_div(depth, kAtOnce), kAtOnce * filters, [&](int64_t begin, int64_t end) {
      for (int64_t k = begin * kAtOnce; k < end * kAtOnce; k += kAtOnce) {
        const int64_t count = std::min(kAtOnce, depth - k);
        to.from(k).load(m.block(0, filters, k, count).transposed());
        if (!is_finite(to.from(k).matrix(count, filters))) finite = false;
      }
    });
    return finite ? turned : at::Tensor();
  }

  void convolve_phase(const Image& image, const at::Tensor& turned, const Phase& down,
                      const Phase& across, const Result& result) const {
    const Strides given(weight_);
    const int64_t row = given.row * pitch_, col = given.col * pitch_, filters = weight_.size(0);
    const Filter filter(turned.const_data_ptr<float>() + down.last * row + across.last * col,
                        {given.channel * pitch_, -down.step * row, -across.step * col}, filters,
                        down.axis.taps, across.axis.taps);
    convolve({image, down.axis, across.axis, x_.size(0), 1, filters, weight_.size(1)}, filter,
             result);
  }

  const at::Tensor &x_, weight_;
  const Axis rows_, cols_;
  const int64_t pitch_;
};

}  // namespace mylib
