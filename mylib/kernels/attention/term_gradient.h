// The gradient of the bias or of an operand, summed as it arises over the axes that it lacks.
#pragma once

#include "split.h"

namespace mylib {

// Where one task adds a head's gradients: [queries, keys], with a stride of 0 where summed.
struct TermSums {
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

class TermGradient {
 public:
  TermGradient(const Stacked& term, const Operands& in, const Split& split)
      : term_(term), out_(heads_like(term.tensor, term.tensor.sizes())) {
    if (split.tasks() == 0 || out_.numel() == 0) {
      out_.zero_();
      return;
    }
    // A single row or column is small enough for each task to have its own.
    const bool thin = term.is_thin();
    const int64_t sharers = in.batch() * in.heads() / (term.sizes[0] * term.sizes[1]);
    const int64_t copies = sharers > 1 ? split.copies : 1;
    shape_ = {thin ? in.batch() : term.sizes[0], thin ? in.heads() : term.sizes[1],
              thin ? split.parts : copies, term.sizes[2], term.sizes[3]};
    const auto dtype = thin || sharers > kLongestFloatSum * copies ? at::kDouble : at::kFloat;
    in_place_ = out_.scalar_type() == dtype && out_.is_contiguous() &&
                out_.numel() == c10::multiply_integers(shape_);
    sums_ = (in_place_ ? out_.view(shape_) : new_output(shape_, dtype)).zero_();
  }

  TermSums operator[](const Share& share) const {
    if (!sums_.defined()) return {};
    const auto [items, heads, copies, rows, cols] = shape_;
    const int64_t stack = share.item % items * heads + share.head % heads;
    const int64_t copy = stack * copies + (term_.is_thin() ? share.part : share.copy % copies);
    return {static_cast<char*>(sums_.data_ptr()) + copy * rows * cols * sums_.element_size(),
            sums_.scalar_type() == at::kDouble, rows > 1 ? cols : 0, cols > 1};
  }

  at::Tensor total() const {
    const auto [items, heads, rows, cols] = term_.sizes;
    if (sums_.defined() && !in_place_)
      out_.copy_(sums_.sum_to_size({items, heads, 1, rows, cols}).view(out_.sizes()));
    return out_;
  }

 private:
  static constexpr int64_t kLongestFloatSum = 16;
  const Stacked& term_;
  std::array<int64_t, 5> shape_;
  bool in_place_;
  at::Tensor out_, sums_;
};

}  // namespace mylib
