// What happens to a block of sums on its way from the first-level cache to the output.
#pragma once

#include <mylib/math.h>
#include <mylib/matrix.h>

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

  bool only_stores_floats() const {
    return dtype == at::kFloat && activation == Activation::kNone && !bias && !scale &&
           !residual.data;
  }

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
      T* const to = static_cast<T*>(out) + row * cols + col;
      const T* const skip = static_cast<const T*>(residual.data);
      const int64_t corner = row * residual.row_stride + col;
      store_rows(sums, second, stride, skip ? skip + corner : nullptr, residual.row_stride, to,
                 cols, height, width);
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
  // With every operand by value, since a store could otherwise change the members.
  template <class T>
  static void store_rows(const float* sums, const float* second, int64_t stride, const T* skip,
                         int64_t skip_stride, T* to, int64_t to_stride, int64_t height,
                         int64_t width) {
    for (int64_t r = 0; r < height; ++r) {
      const auto store = [&](int64_t c, int64_t count) __attribute__((always_inline)) {
        Vec value = load_vec(sums + r * stride + c);
        if (second) value = value * load_vec(second + r * stride + c);
        if (skip) value = value + load_vec(skip + r * skip_stride + c, count);
        store_vec(to + r * to_stride + c, value, count);
      };
      int64_t c = 0;
      for (; c + kLanes <= width; c += kLanes) store(c, kLanes);
      if (c < width) store(c, width - c);
    }
  }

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
