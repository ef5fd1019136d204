// What happens to a block of sums on its way from the first-level cache to the output.
#pragma once

#include "../common/activations.h"
#include "../common/matrix.h"

namespace mylib {

// out = activation(sums * scale + bias) * (second sums + second bias) + residual, each part
// optional.
struct Epilogue {
  void* out;
  at::ScalarType dtype;
  int64_t cols;
  Activation activation = Activation::kNone;
  const void* bias = nullptr;
  const void* second_bias = nullptr;
  const float* scale = nullptr;
  Matrix residual;
  std::pair<void*, void*> kept = {};  // both factors before the activation, for a backward pass

  // The block's corner is at (row, col) of the output. Both sums are overwritten.
  void finish(int64_t row, int64_t height, int64_t col, int64_t width, float* sums, float* second,
              int64_t stride) const {
    with_float_type(dtype, [&](auto type) {
      using T = decltype(type);
      if (scale) apply_to_rows(std::multiplies(), scale + col, height, width, sums, stride);
      if (bias)
        apply_to_rows(std::plus(), static_cast<const T*>(bias) + col, height, width, sums, stride);
      if (const T* shift = static_cast<const T*>(second_bias))
        apply_to_rows(std::plus(), shift + col, height, width, second, stride);
      if (kept.first) {
        for (auto [from, to] : {std::pair(sums, kept.first), std::pair(second, kept.second)})
          store_floats(from, stride,
                       Matrix{to, dtype, 0, 0, cols, 1}.block(row, height, col, width));
      }
      activate(activation, sums, height, width, stride);
      for (int64_t r = 0; r < height; ++r) {
        const T* skip = static_cast<const T*>(residual.data);
        T* to = static_cast<T*>(out) + (row + r) * cols + col;
        for (int64_t c = 0; c < width; c += kLanes) {
          const int64_t count = width - c;
          Vec value = load_vec(sums + r * stride + c);
          if (second) value = value * load_vec(second + r * stride + c);
          if (skip)
            value = value + load_vec(skip + (row + r) * residual.row_stride + col + c, count);
          store_vec(to + c, value, count);
        }
      }
    });
  }

  // Asks for the lines that `finish` will touch.
  MYLIB_INLINE void prefetch(int64_t row, int64_t height, int64_t col, int64_t width) const {
    const int64_t item = c10::elementSize(dtype);
    for (int64_t r = row; r < row + height; ++r) {
      for (int64_t byte = col * item; byte < (col + width) * item; byte += kCacheLine) {
        __builtin_prefetch(static_cast<char*>(out) + r * cols * item + byte, 1, 2);
        if (residual.data) {
          __builtin_prefetch(
              static_cast<const char*>(residual.data) + r * residual.row_stride * item + byte, 0,
              2);
        }
      }
    }
  }

 private:
  template <class Operation, class T>
  static void apply_to_rows(Operation operation, const T* from, int64_t height, int64_t width,
                            float* sums, int64_t stride) {
    for (int64_t c = 0; c < width; c += kLanes) {
      const Vec value = load_vec(from + c, width - c);
      for (float* to = sums + c; to < sums + height * stride; to += stride)
        store_vec(to, operation(load_vec(to), value));
    }
  }
};

}  // namespace mylib
