// A strided matrix of any stored type, and the two ways to copy one into floats.
#pragma once

#include <ATen/core/Tensor.h>
#include <mylib/memory.h>
#include <mylib/simd.h>

namespace mylib {

inline bool is_float(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf;
}

inline const at::Tensor& check_input(const at::Tensor& x) {
  TORCH_CHECK(x.dim() >= 1 && x.size(-1) > 0 && is_float(x.scalar_type()),
              "the input must be float32, bfloat16 or float16, with at least one feature");
  return x;
}

// Calls `body` with a value of the C++ type for `dtype`.
template <class Body>
MYLIB_INLINE void with_float_type(at::ScalarType dtype, const Body& body) {
  if (dtype == at::kFloat) return body(float{});
  if (dtype == at::kBFloat16) return body(at::BFloat16{});
  body(at::Half{});
}

struct Matrix {
  const void* data = nullptr;
  at::ScalarType dtype = at::kFloat;
  int64_t rows = 0, cols = 0, row_stride = 0, col_stride = 0;

  // The last two axes of `tensor`, `offset` elements in.
  static Matrix of(const at::Tensor& tensor, int64_t offset = 0) {
    const int64_t cols = tensor.size(-1);
    return {static_cast<const char*>(tensor.const_data_ptr()) + offset * tensor.element_size(),
            tensor.scalar_type(),
            tensor.size(-2),
            cols,
            tensor.stride(-2),
            cols == 1 ? 1 : tensor.stride(-1)};
  }

  int64_t item_size() const { return c10::elementSize(dtype); }

  Matrix block(int64_t row, int64_t height, int64_t col, int64_t width) const {
    const int64_t offset = (row * row_stride + col * col_stride) * item_size();
    return {static_cast<const char*>(data) + offset, dtype, height, width, row_stride, col_stride};
  }

  Matrix transposed() const { return {data, dtype, cols, rows, col_stride, row_stride}; }

  // Calls `body` with the data as a typed pointer. Booleans read as 0 and 1.
  template <class Body>
  MYLIB_INLINE void visit(const Body& body) const {
    if (!is_float(dtype)) return body(static_cast<const int8_t*>(data));
    with_float_type(dtype, [&](auto type) { body(static_cast<const decltype(type)*>(data)); });
  }

  Prefetcher prefetcher(int64_t steps) const {
    if (col_stride != 1) return row_stride == 1 ? transposed().prefetcher(steps) : Prefetcher();
    return {data, rows, cols * item_size(), row_stride * item_size(), steps};
  }
};

template <class T>
void copy_rows(const T* from, const Matrix m, float* to, int64_t stride) {
  for (int64_t row = 0; row < m.rows; ++row, from += m.row_stride, to += stride) {
    if (m.col_stride == 1) {
      int64_t col = 0;
      for (; col + kLanes <= m.cols; col += kLanes) store_vec(to + col, load_vec(from + col));
      if (col < m.cols) store_vec(to + col, load_vec(from + col, m.cols - col));
    } else {
      for (int64_t col = 0; col < m.cols; ++col) to[col] = from[col * m.col_stride];
      std::fill(to + m.cols, to + round_up(m.cols, kLanes), 0.f);
    }
  }
}

// One square, of which only `height` rows of `width` elements need exist.
template <class T>
MYLIB_INLINE void copy_square(const T* from, int64_t from_stride, float* to, int64_t to_stride,
                              int64_t height, int64_t width) {
  Register square[kLanes];
  MYLIB_UNROLL
  for (int i = 0; i < kLanes; ++i)
    square[i] = i < height ? load_vec(from + i * from_stride, width) : Vec(0.f);
  transpose(square);
  MYLIB_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i < width) store_vec(to + i * to_stride, square[i]);
  }
}

// `from` is the transpose of what is wanted, and its rows are contiguous.
template <class T>
void copy_transposing(const T* from, const Matrix m, float* to, int64_t stride) {
  for (int64_t row = 0; row < m.rows; row += kLanes, from += kLanes * m.row_stride) {
    const int64_t height = m.rows - row;
    int64_t col = 0;
    for (; height >= kLanes && col + kLanes <= m.cols; col += kLanes)
      copy_square(from + col, m.row_stride, to + col * stride + row, stride, kLanes, kLanes);
    for (; col < m.cols; col += kLanes)
      copy_square(from + col, m.row_stride, to + col * stride + row, stride, height, m.cols - col);
  }
}

// Writes `m` row by row as floats. Each row is padded with zeros to whole vectors.
inline void copy_to_floats(const Matrix& m, float* to, int64_t stride) {
  m.visit([&](auto* from) {
    if (m.col_stride != 1 && m.row_stride == 1) {
      copy_transposing(from, m.transposed(), to, stride);
    } else {
      copy_rows(from, m, to, stride);
    }
  });
}

// The way back, to a matrix with contiguous rows.
inline void store_floats(const float* from, int64_t stride, const Matrix m) {
  with_float_type(m.dtype, [&](auto type) {
    auto* to = static_cast<decltype(type)*>(const_cast<void*>(m.data));
    for (int64_t r = 0; r < m.rows; ++r, to += m.row_stride, from += stride) {
      int64_t c = 0;
      for (; c + kLanes <= m.cols; c += kLanes) store_vec(to + c, load_vec(from + c));
      if (c < m.cols) store_vec(to + c, load_vec(from + c), m.cols - c);
    }
  });
}

// For contiguous rows. Eager multiplies what it masks by zero, which turns an infinity into NaN.
inline bool is_finite(const Matrix& m) {
  bool finite = true;
  m.visit([&](auto* data) {
    const int64_t cols = m.cols, whole = cols / kLanes * kLanes;
    Vec poison(0.f);
    const auto add = [&](Vec value) { poison = poison | value * Vec(0.f); };
    for (int64_t r = 0; r < m.rows; ++r, data += m.row_stride) {
      for (int64_t c = 0; c < whole; c += kLanes) add(load_vec(data + c));
      if (whole < cols) add(load_vec(data + whole, cols - whole));
    }
    finite = sum_of_lanes(poison) == 0.f;
  });
  return finite;
}

// `tensor` with all axes but the last folded into one. It is copied only if its strides demand
// that.
inline at::Tensor as_rows(const at::Tensor& tensor) {
  if (tensor.dim() == 2) return tensor;
  return tensor.reshape(
      {c10::multiply_integers(tensor.sizes().slice(0, tensor.dim() - 1)), tensor.size(-1)});
}

// As `as_rows`, but with no new tensor in the common case, which matters to calls of microseconds.
class Rows : public Matrix {
 public:
  explicit Rows(const at::Tensor& tensor, bool unit_stride = false) {
    const int64_t width = tensor.size(-1);
    if (tensor.is_contiguous() && width > 0) {
      Matrix::operator=(
          {tensor.const_data_ptr(), tensor.scalar_type(), tensor.numel() / width, width, width, 1});
      return;
    }
    folded_ = as_rows(tensor);
    if (unit_stride && folded_.stride(1) != 1) folded_ = folded_.contiguous();
    Matrix::operator=(Matrix::of(folded_));
  }

 private:
  at::Tensor folded_;
};

}  // namespace mylib
