// The gradient of attention's bias, summed as it arises over the axes along which it is broadcast.
#pragma once

#include "split.h"

namespace mylib {

// Where one task adds its scores' gradients: [queries, keys], with a stride of 0 where summed.
struct BiasSums {
  void* data = nullptr;
  bool in_double;
  int64_t query_stride, key_stride;

  // `column` holds one key's gradients for `count` queries from `top`.
  void add(int64_t top, int64_t key, const float* column, int64_t count) const {
    const auto add_to = [=, stride = query_stride](auto* to) {
      if (stride == 0) {
        Vec sum(0.f);
        for (int64_t q = 0; q < count; q += kLanes) sum = sum + load_vec(column + q, count - q);
        *to += sum_of_lanes(sum);
      } else {
        for (int64_t q = 0; q < count; ++q) to[q * stride] += column[q];
      }
    };
    const int64_t at = top * query_stride + key * key_stride;
    in_double ? add_to(static_cast<double*>(data) + at) : add_to(static_cast<float*>(data) + at);
  }
};

class BiasGradient {
 public:
  BiasGradient(const Operands& in, const Split& split, bool needed)
      : rows_(in.bias.sizes[2]), cols_(in.bias.sizes[3]) {
    if (!needed) return;
    TORCH_CHECK(in.bias.tensor.defined(), "there is no bias to give a gradient for");
    out_ = heads_like(in.bias.tensor, in.bias.tensor.sizes());
    if (split.tasks() == 0 || out_.numel() == 0) {
      out_.zero_();
      return;
    }
    // A single row or column is small enough for each task to have its own.
    const bool thin = rows_ == 1 || cols_ == 1;
    tasks_per_copy_ = thin ? 1 : split.parts;
    const std::array shape{thin ? in.batch() : in.bias.sizes[0],
                           thin ? in.heads() : in.bias.sizes[1], thin ? split.parts : split.copies,
                           rows_, cols_};
    const auto dtype =
        thin || split.members() > kLongestFloatSum * split.copies ? at::kDouble : at::kFloat;
    in_place_ = out_.scalar_type() == dtype && out_.is_contiguous() &&
                out_.numel() == c10::multiply_integers(shape);
    sums_ = (in_place_ ? out_.view(shape) : new_output(shape, dtype)).zero_();
    summed_ = {in.bias.sizes[0], in.bias.sizes[1], 1, rows_, cols_};
  }

  BiasSums operator[](int64_t task) const {
    if (!sums_.defined()) return {};
    const int64_t offset = task / tasks_per_copy_ * rows_ * cols_ * sums_.element_size();
    return {static_cast<char*>(sums_.data_ptr()) + offset, sums_.scalar_type() == at::kDouble,
            rows_ > 1 ? cols_ : 0, cols_ > 1};
  }

  at::Tensor total() const {
    if (sums_.defined() && !in_place_) out_.copy_(sums_.sum_to_size(summed_).view(out_.sizes()));
    return or_absent(out_);
  }

 private:
  static constexpr int64_t kLongestFloatSum = 16;
  const int64_t rows_, cols_;
  int64_t tasks_per_copy_;
  std::array<int64_t, 5> summed_;
  bool in_place_;
  at::Tensor out_, sums_;
};

}  // namespace mylib
