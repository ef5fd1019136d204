// The backward pass for float weights, one expert at a time.
#pragma once

#include "layer.h"

namespace mylib {

// Of one of the stacks or biases. It stays undefined if nobody wants it.
class Gradient {
 public:
  Gradient(bool wanted, const at::Tensor& like, const Routing& routing) {
    if (!wanted) return;
    tensor_ = new_output(like.sizes(), like.scalar_type());
    const int64_t bytes = tensor_.nbytes() / like.size(0);
    char* const data = static_cast<char*>(tensor_.data_ptr());
    for_each_row(like.size(0), bytes, [&](int64_t expert) {
      if (routing.is_idle(expert)) std::memset(data + expert * bytes, 0, bytes);
    });
  }

  explicit operator bool() const { return tensor_.defined(); }

  Matrix of(const Group& group) const {
    if (tensor_.dim() == 2) return row_of(Matrix::of(tensor_), group.expert);
    return Matrix::of(tensor_, group.expert * tensor_.stride(0));
  }

  // A list's gradient travels as a vector.
  at::Tensor result() const {
    return !*this ? absent() : tensor_.dim() == 2 ? tensor_ : tensor_.view({-1});
  }

 private:
  at::Tensor tensor_;
};

struct Wanted {
  bool x;
  c10::SmallVector<Gradient, 2> first;
  Gradient down, up_bias, down_bias;
};

inline float dot(const float* a, const float* b, int64_t width) {
  Vec sum(0.f);
  for (int64_t c = 0; c < width; c += kLanes)
    sum = fmadd(load_vec(a + c, width - c), load_vec(b + c, width - c), sum);
  return sum_of_lanes(sum);
}

class Backward {
 public:
  Backward(const Layer& layer, const at::Tensor& grad, const at::Tensor& kept,
           const Optional& down_bias, std::string_view steps, const Wanted& wanted)
      : layer_(layer),
        wanted_(wanted),
        upstream_(grad, true),
        kept_(kept, true),
        down_bias_(down_bias),
        slopes_(Steps::parse(steps, {"x", "y"})),
        of_shares_(at::zeros_like(layer.shares)) {}

  // The gradients of x and of the shares.
  std::pair<at::Tensor, at::Tensor> run(at::IntArrayRef shape) const {
    const int64_t parts = wanted_.x ? layer_.first.size() : 0;
    const SlotRows rows(parts * layer_.routing.rows(), layer_.tokens.cols);
    const Block of_slots = rows.block;
    layer_.routing.for_each_group(2 * layer_.work(),
                                  [&](const Group& group) { through(group, of_slots); });
    return {wanted_.x ? layer_.summed(of_slots, parts, false, shape) : absent(), of_shares_};
  }

 private:
  // out = left @ right
  void multiply(const Matrix& left, const Matrix& right, const Matrix& out) const {
    const Problem problem = layer_.into(out, std::make_shared<FloatWeight>(right.transposed()));
    solve(left, {&problem, 1});
  }

  void through(const Group& group, Block of_slots) const {
    thread_local Scratch inputs, grads, narrow, wide;
    const int64_t rows = group.size(), inner = layer_.down.depth(), width = layer_.tokens.cols;
    const Block through_down = blocks_in(narrow, rows, inner, 4), hidden = through_down.from(rows);
    const Block halves[] = {hidden.from(rows), hidden.from(2 * rows)};
    const Block projected = blocks_in(wide, rows, layer_.projected + kLanes);
    const Matrix upstream = layer_.gather(upstream_, group, grads);
    multiply(upstream, layer_.down[group]->stored, through_down.matrix(rows, inner));

    // All is linear in a slot's share, which comes last: its own gradient needs the rest unscaled.
    float* const of_shares = of_shares_.data_ptr<float>();
    run_ranges(rows, 32 * inner, [&](int64_t begin, int64_t end) {
      for (int64_t r = begin; r < end; ++r) projected.from(r).load(row_of(kept_, group.slots[r]));
      const auto input = [&](int slot) {
        return slot == kG ? Source::floats(through_down[begin], through_down.stride)
                          : layer_.half(projected.from(begin), slot);
      };
      const auto to = [&](Block block) { return Target::floats(block[begin], block.stride); };
      slopes_.run(end - begin, inner, input, std::array{to(hidden), to(halves[0]), to(halves[1])});
      for (int64_t r = begin; r < end; ++r) {
        const float share = layer_.share(group.slots[r]);
        of_shares[group.slots[r]] = dot(through_down[r], hidden[r], inner);
        scale(hidden[r], hidden[r], 1, share);
        for (int64_t half = 0; half < layer_.projected / inner; ++half) {
          const int64_t step = 1 + layer_.is_interleaved;
          scale(halves[half][r], projected[r] + half * (step > 1 ? 1 : inner), step, share);
        }
      }
    });

    if (wanted_.down)
      multiply(upstream.transposed(), hidden.matrix(rows, inner), wanted_.down.of(group));
    through_biases(group, upstream, projected);
    const Matrix x = layer_.gather(layer_.tokens, group, inputs);
    for (int64_t part = 0, col = 0; part < std::ssize(layer_.first); ++part) {
      const Matrix& weight = layer_.first[part][group]->stored;
      const Matrix own = projected.from(0, col).matrix(rows, weight.rows);
      const int64_t first_row = part * layer_.routing.rows() + group.first;
      if (wanted_.x) multiply(own, weight, of_slots.from(first_row).matrix(rows, width));
      if (wanted_.first[part]) multiply(own.transposed(), x, wanted_.first[part].of(group));
      col += weight.rows;
    }
  }

  // One row of the hidden width. With a step of 1, this may write on to the end of a vector.
  void scale(const float* from, float* to, int64_t step, float factor) const {
    const int64_t width = layer_.down.depth();
    for (int64_t c = 0; step == 1 && c < width; c += kLanes)
      store_vec(to + c, load_vec(from + c) * Vec(factor));
    for (int64_t c = 0; step > 1 && c < width; ++c) to[c * step] = from[c] * factor;
  }

  void through_biases(const Group& group, const Matrix& upstream, Block of_projected) const {
    if (!down_bias_ && !wanted_.up_bias) return;
    thread_local Scratch scratch;
    const int64_t rows = group.size(), width = upstream.cols;
    const Block factors = blocks_in(scratch, 1, std::max(rows, width), 3);
    if (wanted_.up_bias) {
      std::fill_n(factors.data, rows, 1.f);
      multiply(factors.matrix(1, rows), of_projected.matrix(rows, layer_.projected),
               wanted_.up_bias.of(group));
    }
    if (!down_bias_) return;
    factors.from(1).load(row_of(Matrix::of(*down_bias_), group.expert));
    for (int64_t r = 0; r < rows; ++r) {
      factors.from(2).load(row_of(upstream, r));
      of_shares_.data_ptr<float>()[group.slots[r]] += dot(factors[1], factors[2], width);
      factors[0][r] = layer_.share(group.slots[r]);
    }
    if (wanted_.down_bias) multiply(factors.matrix(1, rows), upstream, wanted_.down_bias.of(group));
  }

  const Layer& layer_;
  const Wanted& wanted_;
  const Rows upstream_, kept_;
  const Optional& down_bias_;
  const Steps slopes_;
  const at::Tensor of_shares_;
};

}  // namespace mylib
