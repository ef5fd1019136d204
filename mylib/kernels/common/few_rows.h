// Products with a handful of rows. Memory bounds these, so the large operand is read once, in
// order.
#pragma once

#include "matrix.h"
#include "simd.h"

namespace mylib {

constexpr int64_t kFewRows = 8;
constexpr int kRowsAtOnce = kManyRegisters ? 8 : 4;
constexpr int64_t kDotSlack = kLanes;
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

// The sums of `Rows` rows of x against `Cols` rows of a weight, with vectors along the depth.
template <int Rows, int Cols>
struct Dots {
  Vec sums[Rows][Cols];

  MYLIB_INLINE void add(const float* x, int64_t x_stride, const Vec (&weights)[Cols]) {
    MYLIB_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec value = in_register(load_vec(x + r * x_stride));
      MYLIB_UNROLL
      for (int c = 0; c < Cols; ++c) sums[r][c] = fmadd(value, weights[c], sums[r][c]);
    }
  }
};

// Writes four columns of each row of `out`, whatever `Cols` is.
template <int Rows, int Cols, bool Grouped, class T>
__attribute__((noinline)) void dot_tile(const float* x, int64_t x_stride, const T* w,
                                        const Matrix& shape, int64_t cols, const Scales& scales,
                                        float* out, int64_t out_stride) {
  const int64_t depth = shape.cols, whole = depth / kLanes * kLanes;
  int64_t rows[Cols];
  Vec weights[Cols];
  MYLIB_UNROLL
  for (int c = 0; c < Cols; ++c) {
    rows[c] = std::min<int64_t>(c, cols - 1);  // past the edge, the last row repeats
    weights[c] =
        whole < depth ? load_vec(w + rows[c] * shape.row_stride + whole, depth - whole) : Vec(0.f);
  }
  Dots<Rows, Cols> dots;
  MYLIB_UNROLL
  for (int i = 0; i < Rows * Cols; ++i) dots.sums[i / Cols][i % Cols] = Vec(0.f);
  if (whole < depth) dots.add(x + whole, x_stride, weights);

  // The next rows are fetched as one stream, and only as far as the second-level cache: on Zen 4
  // that is half as fast again as fetching into the first.
  constexpr int64_t kStepBytes = Cols * kLanes * sizeof(T), kLead = 4096;
  const int64_t row_stride = shape.row_stride, group = Grouped ? scales.group : whole;
  const char* ahead = reinterpret_cast<const char*>(w + Cols * row_stride) + kLead;
  for (int64_t k = 0, index = 0; k < whole; ++index) {
    Decoder decoders[Cols];
    MYLIB_UNROLL
    for (int c = 0; c < Cols * Grouped; ++c)
      decoders[c] = scales.decoder(rows[c] * scales.row_stride + index);
    for (const int64_t end = k + group; k < end; k += kLanes, ahead += kStepBytes) {
      MYLIB_UNROLL
      for (int64_t b = 0; b < kStepBytes; b += kCacheLine) __builtin_prefetch(ahead + b, 0, 2);
      MYLIB_UNROLL
      for (int c = 0; c < Cols; ++c) {
        const Vec stored = load_vec(w + rows[c] * row_stride + k);
        weights[c] = in_register(Grouped ? decoders[c](stored) : stored);
      }
      dots.add(x + k, x_stride, weights);
    }
  }
  MYLIB_UNROLL
  for (int r = 0; r < Rows; ++r) {
    sums_of_lanes(dots.sums[r][0], dots.sums[r][1], dots.sums[r][2], dots.sums[r][Cols - 1],
                  out + r * out_stride);
  }
}

// out[r][n] = x[r] . w[n], for `w` with contiguous rows. It may write kDotSlack columns too many.
inline void dot_rows(FewRows x, const Matrix& w, Scales scales, float* out, int64_t out_stride) {
  w.visit([&]<class T>(const T* data) {
    constexpr bool kIsInt8 = std::is_same_v<T, int8_t>;
    for (int64_t n = 0; n < w.rows; n += kDotCols) {
      for (int64_t r = 0; r < x.rows; r += kRowsAtOnce) {
        with_constant<kRowsAtOnce>(x.rows - r, [&](auto rows) {
          constexpr int kCols = rows.value * 2 > kRowsAtOnce ? 3 : 4;
          const auto tile = scales.data ? dot_tile<rows.value, kCols, kIsInt8, T>
                                        : dot_tile<rows.value, kCols, false, T>;
          for (int64_t c = n; c < std::min(n + kDotCols, w.rows); c += kCols) {
            tile(x.data + r * x.stride, x.stride, data + c * w.row_stride, w, w.rows - c,
                 scales.from_row(c), out + r * out_stride + c, out_stride);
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
