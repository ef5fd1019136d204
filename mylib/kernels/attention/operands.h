// The operands of one call of attention, checked, and cut into heads.
#pragma once

#include <mylib/gradients.h>

#include "head.h"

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

  bool broadcasts_to(std::array<int64_t, 4> full) const {
    return std::equal(sizes, sizes + 4, full.begin(),
                      [](int64_t own, int64_t to) { return own == 1 || own == to; });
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

struct Operands {
  Stacked query, key, value, bias, keep;
  Scoring scoring;

  static Operands checked(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const Optional& bias, const Optional& keep, bool causal,
                          std::optional<double> scale, std::optional<double> softcap,
                          std::optional<double> fill) {
    TORCH_CHECK(is_float(query.scalar_type()) && key.dtype() == query.dtype() &&
                    value.dtype() == query.dtype(),
                "query, key and value must all be float32, bfloat16 or float16");
    TORCH_CHECK(
        query.dim() >= 2 && key.dim() >= 2 && value.dim() >= 2 && key.numel() && value.numel(),
        "query, key and value need two axes, and there must be a key");
    TORCH_CHECK(
        (!bias || is_float(bias->scalar_type())) && (!keep || keep->scalar_type() == at::kBool),
        "`bias` must hold floats and `keep` booleans");
    const float factor = scale.value_or(1 / std::sqrt(query.size(-1)));
    Operands operands{Stacked::with_contiguous_rows(query),
                      Stacked::with_contiguous_rows(key),
                      Stacked::with_contiguous_rows(value),
                      Stacked(bias),
                      Stacked(keep),
                      {causal, factor, softcap, fill}};
    operands.check_shapes();
    return operands;
  }

  int64_t batch() const { return query.sizes[0]; }
  int64_t heads() const { return query.sizes[1]; }
  int64_t queries() const { return query.sizes[2]; }
  int64_t keys() const { return key.sizes[2]; }
  int64_t group() const { return heads() / key.sizes[1]; }

  // `statistics` holds two floats for each query, or is null.
  Head head(int64_t item, int64_t index, const Stacked& out, float* statistics) const {
    return {query.at(item, index),
            key.at(item, index / group()),
            value.at(item, index / group()),
            bias.at(item, index),
            keep.at(item, index),
            out.at(item, index),
            statistics ? statistics + (item * heads() + index) * queries() * 2 : nullptr};
  }

 private:
  void check_shapes() const {
    const std::array scores{batch(), heads(), queries(), keys()};
    TORCH_CHECK(key.sizes[3] == query.sizes[3] &&
                    std::equal(key.sizes, key.sizes + 3, value.sizes) &&
                    heads() % key.sizes[1] == 0 && (key.sizes[0] == 1 || key.sizes[0] == batch()),
                "the shapes of query, key and value do not fit");
    TORCH_CHECK(bias.broadcasts_to(scores) && keep.broadcasts_to(scores),
                "a mask does not broadcast to the scores");
  }
};

}  // namespace mylib
