// The forward pass, one expert at a time.
#pragma once

#include "layer.h"

namespace mylib {

inline void add_bias(Block rows, const Group& group, const Optional& bias) {
  if (!bias) return;
  thread_local Scratch scratch;
  const Block own = blocks_in(scratch, 1, bias->size(1));
  own.load(row_of(Matrix::of(*bias), group.expert));
  for (int64_t r = 0; r < group.size(); ++r) add_scaled(rows[r], own.data, 1, bias->size(1));
}

// `kept`, if it is defined, gets the first product's result for each slot.
inline at::Tensor forward(const Layer& layer, const Optional& up_bias, const Optional& down_bias,
                          at::IntArrayRef shape, const at::Tensor& kept = {}) {
  const int64_t width = layer.tokens.cols, inner = layer.down.depth();
  const SlotRows results(layer.routing.rows(), width);
  const Matrix saved = kept.defined() ? Rows(kept) : Matrix();

  layer.routing.for_each_group(layer.work(), [&](const Group& group) {
    thread_local Scratch inputs, sums, values;
    const int64_t rows = group.size();
    const Block projected = blocks_in(sums, rows, layer.projected + kLanes);
    c10::SmallVector<Problem, 2> problems;
    for (int64_t col = 0; const Stack& stack : layer.first) {
      problems.push_back(layer.into(projected.from(0, col).matrix(rows, 0), stack[group]));
      col += stack.features();
    }
    solve(layer.gather(layer.tokens, group, inputs), problems, layer.first[0].quantiser);
    add_bias(projected, group, up_bias);

    // In the input's dtype, for which the processor may have a faster product.
    const Block room = blocks_in(values, rows, inner);
    const Matrix hidden{room.data, layer.tokens.dtype, rows, inner, room.stride, 1};
    run_ranges(rows, 16 * inner, [&](int64_t begin, int64_t end) {
      for (int64_t r = begin; saved.data && r < end; ++r)
        store_floats(projected[r], 0, row_of(saved, group.slots[r]));
      const Target target{const_cast<void*>(row_of(hidden, begin).data), hidden.dtype, room.stride,
                          true};
      const auto input = [&](int slot) { return layer.half(projected.from(begin), slot); };
      layer.steps.run(end - begin, inner, input, {&target, 1});
    });

    const Block own = results.block.from(group.first);
    const Problem last = layer.into(own.matrix(rows, width), layer.down[group]);
    solve(hidden, {&last, 1}, layer.down.quantiser);
    add_bias(own, group, down_bias);
  });
  return layer.summed(results.block, 1, true, shape);
}

}  // namespace mylib
