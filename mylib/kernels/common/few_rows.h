// Products with a handful of rows. Memory bounds these, so the large operand is read once, in
// order.
#pragma once

#include "matrix.h"
#include "simd.h"

namespace mylib {

constexpr int64_t kFewRows = 8;
constexpr int kRowsAtOnce = kManyRegisters ? 8 : 4;
constexpr int64_t kDotCols = 12;  // a multiple of the columns that any dot kernel takes at once

// Floats, with each row padded with zeros to whole vectors.
struct FewRows {
  const float* data;
  int64_t rows, stride;
};

// The map from one group's int8 values to its weights.
struct Decoder {
  Vec scale, offset;
  MYLIB_INLINE Vec operator()(Vec stored) const { return fmadd(stored, scale, offset); }
};

// For int8 weights: each row has a scale, and perhaps a zero point, for every `group` columns.
struct Scales {
  const float* data = nullptr;
  const int8_t* zeros = nullptr;
  int64_t group = 0, row_stride = 0;

  Scales from_row(int64_t row) const {
    return {data + row * row_stride, zeros ? zeros + row * row_stride : nullptr, group, row_stride};
  }

  MYLIB_INLINE Decoder decoder(int64_t index) const {
    return {Vec(data[index]), Vec(zeros ? -data[index] * zeros[index] : 0.f)};
  }
};

template <int Rows, int Cols, class T>
__attribute__((noinline)) void dot_tile(const float* x, int64_t x_stride, const T* w,
                                        const Matrix& shape, int64_t cols, Scales scales,
                                        bool prefetch, float* out, int64_t out_stride) {
  const T* rows[Cols];
  Scales row_scales[Cols];
  MYLIB_UNROLL
  for (int c = 0; c < Cols; ++c) {
    const int64_t row = std::min<int64_t>(c, cols - 1);  // past the edge, the last row repeats
    rows[c] = w + row * shape.row_stride;
    row_scales[c] = scales.from_row(row);
  }
  Vec sums[Rows][Cols];
  MYLIB_UNROLL
  for (int i = 0; i < Rows * Cols; ++i) sums[i / Cols][i % Cols] = Vec(0.f);

  const auto add = [&](int64_t k, const auto& weight) __attribute__((always_inline)) {
    Vec weights[Cols];
    MYLIB_UNROLL
    for (int c = 0; c < Cols; ++c) weights[c] = weight(c);
    MYLIB_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec value = load_vec(x + r * x_stride + k);
      MYLIB_UNROLL
      for (int c = 0; c < Cols; ++c) sums[r][c] = fmadd(value, weights[c], sums[r][c]);
    }
  };
  // The next rows are fetched as one stream, which is what the memory controller does best.
  constexpr int64_t kStepBytes = Cols * kLanes * sizeof(T);
  const int64_t depth = shape.cols, row_bytes = shape.row_stride * sizeof(T);
  const char* ahead =
      reinterpret_cast<const char*>(w) + (prefetch ? std::max<int64_t>(Cols * row_bytes, 4096) : 0);
  const auto fetch = [&]() __attribute__((always_inline)) {
    MYLIB_UNROLL
    for (int64_t b = 0; b < kStepBytes; b += kCacheLine) __builtin_prefetch(ahead + b, 0, 3);
    ahead += kStepBytes;
  };

  const bool grouped = std::is_same_v<T, int8_t> && (scales.group < depth || scales.zeros);
  int64_t k = 0;
  if (grouped) {
    for (int64_t group = 0; k < depth; ++group) {
      Decoder decoders[Cols];
      MYLIB_UNROLL
      for (int c = 0; c < Cols; ++c) decoders[c] = row_scales[c].decoder(group);
      for (const int64_t end = k + scales.group; k < end; k += kLanes) {
        fetch();
        add(k, [&](int c) { return decoders[c](load_vec(rows[c] + k)); });
      }
    }
  }
  for (; k + kLanes <= depth; k += kLanes) {
    fetch();
    add(k, [&](int c) { return load_vec(rows[c] + k); });
  }
  if (k < depth) {
    Vec tails[Cols];
    for (int c = 0; c < Cols; ++c) tails[c] = load_vec(rows[c] + k, depth - k);
    add(k, [&](int c) { return tails[c]; });
  }
  MYLIB_UNROLL
  for (int c = 0; c < Cols; ++c) {
    const float scale = std::is_same_v<T, int8_t> && !grouped ? *row_scales[c].data : 1.f;
    if (c >= cols) break;
    MYLIB_UNROLL
    for (int r = 0; r < Rows; ++r) out[r * out_stride + c] = scale * sum_of_lanes(sums[r][c]);
  }
}

// out[r][n] = x[r] . w[n], for `w` with contiguous rows.
inline void dot_rows(FewRows x, const Matrix& w, Scales scales, float* out, int64_t out_stride) {
  w.visit([&](auto* data) {
    for (int64_t n = 0; n < w.rows; n += kDotCols) {
      for (int64_t r = 0; r < x.rows; r += kRowsAtOnce) {
        with_constant<kRowsAtOnce>(x.rows - r, [&](auto rows) {
          constexpr int kCols = rows.value * 2 > kRowsAtOnce ? 3 : 4;
          for (int64_t c = n; c < std::min(n + kDotCols, w.rows); c += kCols) {
            dot_tile<rows.value, kCols>(x.data + r * x.stride, x.stride, data + c * w.row_stride, w,
                                        w.rows - c, scales.from_row(c), r == 0,
                                        out + r * out_stride + c, out_stride);
          }
        });
      }
    }
  });
}

template <int Rows, class T>
__attribute__((noinline)) void combine_tile(const float* x, int64_t x_stride, const T* w,
                                            const Matrix& shape, float* out, int64_t out_stride) {
  const int64_t depth = shape.rows, stride = shape.row_stride;
  const auto strip = [&](int64_t n, auto vectors, const auto& read) __attribute__((always_inline)) {
    Vec sums[Rows][vectors.value];
    MYLIB_UNROLL
    for (int i = 0; i < Rows * vectors; ++i) sums[i / vectors][i % vectors] = Vec(0.f);
    for (int64_t k = 0; k < depth; ++k) {
      MYLIB_UNROLL
      for (int v = 0; v < vectors; ++v) {
        const T* from = w + k * stride + n + v * kLanes;
        __builtin_prefetch(from + depth * stride, 0, 2);
        const Vec weight = read(from);
        MYLIB_UNROLL
        for (int r = 0; r < Rows; ++r)
          sums[r][v] = fmadd(Vec(x[r * x_stride + k]), weight, sums[r][v]);
      }
    }
    MYLIB_UNROLL
    for (int i = 0; i < Rows * vectors; ++i) {
      float* to = out + i / vectors * out_stride + n + i % vectors * kLanes;
      store_vec(to, load_vec(to) + sums[i / vectors][i % vectors]);
    }
  };
  constexpr int kWide = kManyRegisters ? 4 : 2;
  int64_t n = 0;
  for (; n + kWide * kLanes <= shape.cols; n += kWide * kLanes) {
    strip(n, std::integral_constant<int, kWide>{}, [](const T* from) { return load_vec(from); });
  }
  for (; n < shape.cols; n += kLanes) {
    strip(n, std::integral_constant<int, 1>{},
          [&](const T* from) { return load_vec(from, shape.cols - n); });
  }
}

// out[r] += sum over k of x[r][k] * w[k], for float `w` with contiguous rows.
inline void combine_rows(FewRows x, const Matrix& w, float* out, int64_t out_stride) {
  constexpr int64_t kStreams = 8;  // rows of `w` in flight: what one L1 set holds
  const int64_t step = w.cols * w.item_size() > 512 ? kStreams : 4 * kStreams;
  with_float_type(w.dtype, [&](auto type) {
    for (int64_t k = 0; k < w.rows; k += step) {
      const Matrix part = w.block(k, std::min(step, w.rows - k), 0, w.cols);
      for (int64_t r = 0; r < x.rows; r += 4) {
        with_constant<4>(x.rows - r, [&](auto rows) {
          combine_tile<rows.value>(x.data + r * x.stride + k, x.stride,
                                   static_cast<const decltype(type)*>(part.data), part,
                                   out + r * out_stride, out_stride);
        });
      }
    }
  });
}

}  // namespace mylib
