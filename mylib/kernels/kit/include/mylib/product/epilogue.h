// What happens to a block of sums on its way from the first-level cache to the output.
#pragma once

#include <mylib/steps.h>

namespace mylib {

struct Epilogue {
  Steps steps;
  c10::SmallVector<Operand, 3> operands;
  c10::SmallVector<Target, 1> outputs;  // one for each result of the steps, all alike
  int64_t length;                       // of the axis that `row` counts along

  bool only_stores_floats() const { return steps.is_identity() && outputs[0].dtype == at::kFloat; }

  // The block's corner is at (row, col) of the output. `second` counts only if it is gated.
  void finish(int64_t row, int64_t height, int64_t col, int64_t width, const float* sums,
              const float* second, int64_t stride) const {
    if (steps.is_identity())
      return store_floats(sums, stride, output(0).block(row, height, col, width));
    for (int64_t done = 0, rows; done < height; done += rows, row += rows) {
      rows = steps.reads(kRow) ? std::min(height - done, length - row % length) : height - done;
      for (const Operand& operand : operands) rows = std::min(rows, operand.rows_from(row));
      const auto input = [&](int slot) {
        if (slot == kRow) return Source::counting_down(row % length);
        if (slot == kCol) return Source::counting_across(col);
        if (slot >= kOperands) return operands[slot - kOperands].at(row, col);
        return Source::floats((slot == kX ? sums : second) + done * stride, stride);
      };
      c10::SmallVector<Target, 3> targets(outputs);
      for (size_t i = 0; i < targets.size(); ++i)
        targets[i].data = const_cast<void*>(output(i).block(row, rows, col, width).data);
      steps.run(rows, width, input, targets);
    }
  }

  // Asks for the lines that `finish` will touch.
  MYLIB_INLINE void prefetch(int64_t row, int64_t height, int64_t col, int64_t width) const {
    if (height <= 0) return;
    const auto lines = [&](const Source& from, auto for_writing) MYLIB_ALWAYS {
      const int64_t item = c10::elementSize(from.dtype);
      const char* start = static_cast<const char*>(from.data);
      for (int64_t r = 0; r < height; ++r, start += from.row_stride * item) {
        for (int64_t byte = 0; byte < width * item; byte += kCacheLine)
          __builtin_prefetch(start + byte, for_writing.value, 2);
      }
    };
    lines(Source::of(output(0).block(row, height, col, width)), std::true_type());
    for (const Operand& operand : operands) {
      if (operand.is_large()) lines(operand.at(row, col), std::false_type());
    }
  }

 private:
  Matrix output(size_t i) const {
    return {outputs[i].data, outputs[i].dtype, 0, 0, outputs[i].stride, 1};
  }
};

}  // namespace mylib
