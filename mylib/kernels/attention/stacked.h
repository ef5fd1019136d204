// Attention's tensors, as stacks of matrices.
#pragma once

#include <mylib/gradients.h>
#include <mylib/matrix.h>

namespace mylib {

// A tensor read as [batch, heads, rows, cols], with missing axes and axes of size 1 broadcast.
struct Stacked {
  at::Tensor tensor;
  Matrix first;
  int64_t sizes[4] = {1, 1, 1, 1}, strides[4] = {};

  explicit Stacked(const Optional& given) {
    if (!given) return;
    tensor = *given;
    TORCH_CHECK(tensor.dim() <= 4, "attention takes at most four axes");
    for (int64_t axis = 0, shift = 4 - tensor.dim(); axis < tensor.dim(); ++axis) {
      sizes[axis + shift] = tensor.size(axis);
      strides[axis + shift] = tensor.size(axis) == 1 ? 0 : tensor.stride(axis);
    }
    first = {
        tensor.const_data_ptr(), tensor.scalar_type(), sizes[2], sizes[3], strides[2], strides[3]};
  }

  static Stacked with_contiguous_rows(const at::Tensor& tensor) {
    Stacked stacked(tensor.stride(-1) == 1 || tensor.size(-1) == 1 ? tensor : tensor.contiguous());
    stacked.first.col_stride = 1;
    return stacked;
  }

  bool is_thin() const { return sizes[2] == 1 || sizes[3] == 1; }

  bool broadcasts_to(std::array<int64_t, 4> full) const {
    return std::equal(sizes, sizes + 4, full.begin(),
                      [](int64_t own, int64_t to) { return own == 1 || own == to; });
  }

  at::Tensor without_repeats() const {
    int64_t own[4];
    for (int axis = 0; axis < 4; ++axis) own[axis] = strides[axis] ? sizes[axis] : 1;
    return tensor.as_strided(own, strides);
  }

  Matrix at(int64_t item, int64_t head) const {
    Matrix m = first;
    m.data =
        static_cast<const char*>(m.data) + (item * strides[0] + head * strides[1]) * m.item_size();
    return m;
  }
};

// As `heads_like` in layout.py.
inline at::Tensor heads_like(const at::Tensor& x, at::IntArrayRef shape) {
  at::Tensor out = new_output(shape, x.scalar_type());
  if (x.dim() == 4 && x.stride(1) < x.stride(2)) {
    out.unsafeGetTensorImpl()->set_sizes_and_strides(
        shape, {shape[1] * shape[2] * shape[3], shape[3], shape[1] * shape[3], 1});
  }
  return out;
}

}  // namespace mylib
