// What both passes know of a layer of experts, and the work on rows that they share.
#pragma once

#include <mylib/gradients.h>
#include <mylib/product/paths.h>

#include "routing.h"

namespace mylib {

using Group = Routing::Group;
using WeightOfOne = std::shared_ptr<const Weight>;

// One weight for each expert. Only those that have a token are opened.
class Stack {
 public:
  const std::optional<Quantiser> quantiser;

  Stack(at::TensorList parts, std::string_view format, const Routing& routing, at::ScalarType input)
      : quantiser(Quantiser::of(format, input)), weights_(parts[0].size(0)) {
    c10::SmallVector<at::Tensor, 3> own(parts.size());
    const auto open = [&](int64_t expert) {
      for (size_t i = 0; i < parts.size(); ++i) own[i] = parts[i].select(0, expert);
      return weights_[expert] = Weight::open(format, own);
    };
    for (const Group& group : routing.groups()) any_ = open(group.expert);
    if (!any_) any_ = open(0);
    TORCH_CHECK(!quantiser || any_->has_integers(), "the weight must hold integers");
  }

  const WeightOfOne& operator[](const Group& group) const { return weights_[group.expert]; }
  int64_t features() const { return any_->stored.rows; }
  int64_t depth() const { return any_->depth(); }

 private:
  std::vector<WeightOfOne> weights_;
  WeightOfOne any_;
};

inline Matrix row_of(const Matrix& m, int64_t row) { return m.block(row, 1, 0, m.cols); }

template <class Body>
void for_each_row(int64_t rows, int64_t width, const Body& body) {
  run_ranges(rows, width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
}

// `count` blocks of floats, one after the other.
inline Block blocks_in(Scratch& scratch, int64_t rows, int64_t width, int64_t count = 1) {
  const int64_t stride = Block::stride_for(width);
  return {scratch.get(count * rows * stride), stride};
}

// Rows for every slot. They grow with the batch, so no thread keeps them between calls.
struct SlotRows {
  SlotRows(int64_t rows, int64_t width)
      : memory(new_output({rows, Block::stride_for(width)}, at::kFloat)) {}

  const at::Tensor memory;
  const Block block{memory.data_ptr<float>(), memory.size(1)};
};

// to += factor * from, for rows that are padded to whole vectors.
inline void add_scaled(float* to, const float* from, float factor, int64_t width) {
  for (int64_t c = 0; c < width; c += kLanes)
    store_vec(to + c, fmadd(load_vec(from + c), Vec(factor), load_vec(to + c)));
}

struct Layer {
  Layer(const at::Tensor& x, const at::Tensor& chosen, const at::Tensor& given_shares,
        at::TensorList up, at::TensorList down_parts, at::TensorList gate, std::string_view text,
        std::string_view format, bool interleaved, bool drops)
      : tokens(check_input(x), true),
        routing(chosen, up[0].size(0), drops),
        shares(given_shares.to(at::kFloat).contiguous()),
        steps(Steps::parse(text)),
        identity(Steps::parse("x")),
        down(down_parts, format.substr(format.find(',') + 1), routing, tokens.dtype),
        is_interleaved(interleaved && steps.reads(kY)) {
    format = format.substr(0, format.find(','));
    if (!gate.empty()) first.emplace_back(gate, format, routing, tokens.dtype);
    first.emplace_back(up, format, routing, tokens.dtype);
    for (const Stack& stack : first) {
      TORCH_CHECK(stack.depth() == tokens.cols, "a weight must have ", tokens.cols, " columns");
      projected += stack.features();
    }
    TORCH_CHECK(chosen.sizes() == shares.sizes() && down.features() == tokens.cols &&
                    chosen.numel() == tokens.rows * routing.per_token() &&
                    projected == (1 + steps.reads(kY)) * down.depth(),
                "the sizes of the experts' operands do not fit");
  }

  int64_t work() const { return tokens.cols * (projected + down.depth()); }
  float share(int64_t slot) const { return shares.const_data_ptr<float>()[slot]; }

  // The group's rows of a matrix that has one for each token.
  Matrix gather(const Matrix& from, const Group& group, Scratch& scratch) const {
    const int64_t bytes = from.cols * from.item_size();
    const Block to = blocks_in(scratch, group.size(), ceil_div(bytes, sizeof(float)));
    for_each_row(group.size(), from.cols, [&](int64_t r) {
      std::memcpy(to[r], row_of(from, group.slots[r] / routing.per_token()).data, bytes);
    });
    const int64_t stride = to.stride * sizeof(float) / from.item_size();
    return {to.data, from.dtype, group.size(), from.cols, stride, 1};
  }

  // The problem of `out = input @ weight.T`.
  Problem into(const Matrix& out, WeightOfOne weight) const {
    const Target target{const_cast<void*>(out.data), out.dtype, out.row_stride};
    return {{weight}, {weight->stored}, {identity, {}, {target}, 1}};
  }

  // An input of the steps, in the rows of the first product.
  Source half(Block rows, int slot) const {
    if (is_interleaved) return {rows.data + (slot == kY), at::kFloat, rows.stride, 2};
    return Source::floats(rows.data + (slot == kY) * down.depth(), rows.stride);
  }

  // Each token's sum over its slots, in a fixed order. `parts` blocks of rows follow each other.
  at::Tensor summed(Block rows, int64_t parts, bool weighted, at::IntArrayRef shape) const {
    const at::Tensor out = new_output(shape, tokens.dtype);
    const Rows to(out);
    const int64_t count = routing.per_token();
    for_each_row(to.rows, count * to.cols, [&](int64_t token) {
      thread_local Scratch scratch;
      const Block sum = blocks_in(scratch, 1, to.cols);
      std::fill_n(sum.data, sum.stride, 0.f);
      for (int64_t slot = token * count; slot < (token + 1) * count; ++slot) {
        const int64_t row = routing.row_of(slot);
        for (int64_t part = 0; row >= 0 && part < parts; ++part)
          add_scaled(sum.data, rows[part * routing.rows() + row], weighted ? share(slot) : 1,
                     to.cols);
      }
      store_floats(sum.data, 0, row_of(to, token));
    });
    return out;
  }

  const Rows tokens;
  const Routing routing;
  const at::Tensor shares;
  const Steps steps, identity;
  c10::SmallVector<Stack, 2> first;  // their results lie side by side
  const Stack down;
  const bool is_interleaved;
  int64_t projected = 0;  // the width of those results
};

}  // namespace mylib
