// What happens to a convolution's sums: the bias, a batch norm, the steps, and the store.
#pragma once

#include <mylib/blocks.h>
#include <mylib/gradients.h>
#include <mylib/product/epilogue.h>

#include "image.h"

namespace mylib {

// The tensor has its channels last, so to the epilogue it is a matrix with a row for each pixel.
class Result {
 public:
  // As many floats as the steps take in one piece.
  static constexpr int64_t kBatch = 1536;

  Result(at::IntArrayRef shape, at::ScalarType dtype, const Steps& steps, at::TensorList operands)
      : epilogue_{steps, {}, {}, 1}, channels_(shape[1]) {
    TORCH_CHECK(steps.results() == 1 && steps.operands() <= int(operands.size()) &&
                    !steps.reads(kY) && !steps.reads(kG) && !steps.reads(kRow) &&
                    !steps.reads(kCol),
                "the steps must have one result, and read only x and the call's operands");
    const Sizes in_memory = channels_last(shape);
    for (const at::Tensor& operand : operands)
      epilogue_.operands.emplace_back(with_channels_last(operand, shape.size()), in_memory);
    tensor_ = new_output(in_memory, steps.dtype(dtype));
    epilogue_.outputs.push_back({tensor_.data_ptr(), tensor_.scalar_type(), channels_});
    Sizes strides(tensor_.strides());
    std::rotate(strides.begin() + 1, strides.end() - 1, strides.end());
    tensor_.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides);
  }

  // `norm` is empty, or has the mean and the variance, and perhaps a weight and then a bias.
  void normalise(const Optional& bias, at::TensorList norm, float eps) {
    TORCH_CHECK(norm.size() != 1 && norm.size() <= 4, "a norm has two to four tensors");
    if (!bias && norm.empty()) return;
    const int64_t padded = round_up(channels_, kLanes) + kLanes;
    affine_ = {nullptr, padded};
    floats_.resize(5 * padded);
    affine_.data = floats_.data();
    enum { kMean = kShift + 1, kVariance };
    std::fill_n(affine_[kScale], padded, 1.f);
    if (bias) load(*bias, kOffset);
    constexpr int kRows[] = {kMean, kVariance, kScale, kShift};
    for (size_t i = 0; i < norm.size(); ++i) load(norm[i], kRows[i]);
    for (int64_t c = 0; !norm.empty() && c < channels_; c += kLanes) {
      const auto value = [&](int row) { return load_vec(affine_[row] + c); };
      store_vec(affine_[kOffset] + c, value(kOffset) - value(kMean));
      store_vec(affine_[kScale] + c, value(kScale) / (value(kVariance) + Vec(eps)).sqrt());
    }
  }

  const at::Tensor& tensor() const { return tensor_; }

  // For `count` pixels that follow one another. It overwrites `sums`.
  void finish(int64_t pixel, int64_t count, int64_t channel, int64_t width, Block sums) const {
    for (int64_t c = 0; affine_.data && c < width; c += kLanes) {
      const auto value = [&](int row) { return load_vec(affine_[row] + channel + c); };
      const Vec offset = value(kOffset), scale = value(kScale), shift = value(kShift);
      for (float *at = sums.data + c, *end = sums[count]; at < end; at += sums.stride)
        store_vec(at, fmadd(load_vec(at) + offset, scale, shift));
    }
    epilogue_.finish(pixel, count, channel, width, sums.data, nullptr, sums.stride);
  }

  MYLIB_INLINE void prefetch(int64_t pixel, int64_t count, int64_t channel, int64_t width) const {
    epilogue_.prefetch(pixel, count, channel, width);
  }

 private:
  enum { kOffset, kScale, kShift };

  static Sizes channels_last(at::IntArrayRef values) {
    Sizes moved(values);
    std::rotate(moved.begin() + 1, moved.begin() + 2, moved.end());
    return moved;
  }

  static at::Tensor with_channels_last(const at::Tensor& operand, int64_t rank) {
    TORCH_CHECK(operand.dim() <= rank, "an operand has more axes than the result");
    Sizes sizes(rank - operand.dim(), 1), strides(rank - operand.dim(), 0);
    sizes.append(operand.sizes().begin(), operand.sizes().end());
    strides.append(operand.strides().begin(), operand.strides().end());
    return operand.as_strided(channels_last(sizes), channels_last(strides));
  }

  void load(const at::Tensor& values, int row) {
    TORCH_CHECK(values.dim() == 1 && values.size(0) == channels_ && is_float(values.scalar_type()),
                "a bias or a norm's tensor must have a float for each of ", channels_, " channels");
    affine_.from(row).load(Rows(values));
  }

  Epilogue epilogue_;
  const int64_t channels_;
  at::Tensor tensor_;
  std::vector<float> floats_;
  Block affine_{};
};

}  // namespace mylib
