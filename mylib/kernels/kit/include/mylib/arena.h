// The small tensors of one call of a plan.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>
#include <c10/util/accumulate.h>

namespace mylib {

// Layers repeat their shapes, so later ones can use the first one's tensors. A tensor is handed out
// again only when nobody else refers to it or to its memory.
class Arena {
 public:
  static bool suits(at::IntArrayRef sizes, at::ScalarType dtype) {
    return c10::multiply_integers(sizes) * c10::elementSize(dtype) <= kLargestBytes;
  }

  at::Tensor get(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
    for (const at::Tensor& tensor : tensors_) {
      if (tensor.use_count() == 1 && tensor.sizes() == sizes && tensor.strides() == strides &&
          tensor.scalar_type() == dtype && tensor.storage().use_count() == 1)
        return tensor;
    }
    at::Tensor tensor(at::detail::empty_strided_cpu(sizes, strides, dtype));
    if (tensors_.size() < kMostTensors) return tensors_.emplace_back(std::move(tensor));
    return tensors_[replaced_++ % kMostTensors] = std::move(tensor);
  }

 private:
  static constexpr size_t kLargestBytes = 128 << 10, kMostTensors = 32;

  c10::SmallVector<at::Tensor, kMostTensors> tensors_;
  size_t replaced_ = 0;
};

}  // namespace mylib
