// Products with a handful of rows. Memory bounds these, so the large operand is read once, in
// order.
#pragma once

#include <mylib/matrix.h>
#include <mylib/simd.h>

namespace mylib {

constexpr int64_t kFewRows = 8;
constexpr int kRowsAtOnce = kManyRegisters ? 8 : 4;  // so there are at most two passes

// Floats, with each row padded with zeros to whole vectors.
struct FewRows {
  const float* data;
  int64_t rows, stride;
  const struct InputRuns* runs = nullptr;  // or the same rows, in runs of 32 or a weight's 16
};

// How `dot_rows` reads a weight's elements. A format's own reader may have a `Decoder` for every
// `group` columns of a row.
struct Unscaled {
  struct Decoder {
    MYLIB_INLINE Vec operator()(Vec stored) const { return stored; }
  };
  int64_t group(int64_t depth) const { return depth; }
  MYLIB_INLINE Decoder decoder(int64_t row, int64_t index) const { return {}; }
};

// A tile prefetches from `start` bytes after each of its rows, at 1 / passes of its own pace.
struct Lookahead {
  int64_t start, passes;
};

// `Rows` rows of x against the rows `first + c * band` of the weight, with vectors along the depth.
// Past the weight's edge, its last row repeats.
template <int Rows, int Cols, class T, class Reader>
__attribute__((noinline)) void dot_tile(const float* x, int64_t x_stride, const Matrix& w,
                                        int64_t first, int64_t band, const Reader& reader,
                                        Lookahead ahead, float* out, int64_t out_stride) {
  const int64_t depth = w.cols, whole = depth / kLanes * kLanes;
  int64_t rows[Cols];
  const T* from[Cols];
  Register sums[Rows][Cols], weights[Cols];
  MYLIB_UNROLL
  for (int c = 0; c < Cols; ++c) {
    rows[c] = std::min(first + c * band, w.rows - 1);
    from[c] = static_cast<const T*>(w.data) + rows[c] * w.row_stride;
    weights[c] = whole < depth ? load_vec(from[c] + whole, depth - whole) : Vec(0.f);
  }
  MYLIB_UNROLL
  for (int i = 0; i < Rows * Cols; ++i) sums[i / Cols][i % Cols] = Vec(0.f);
  const auto add = [&](int64_t k) MYLIB_ALWAYS {
    MYLIB_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec value = in_register(load_vec(x + r * x_stride + k));
      MYLIB_UNROLL
      for (int c = 0; c < Cols; ++c) sums[r][c] = add_product(sums[r][c], value, weights[c]);
    }
  };
  if (whole < depth) add(whole);

  const int64_t group = reader.group(whole);
  const int64_t between_lines = ahead.passes * kCacheLine / sizeof(T);
  for (int64_t k = 0, index = 0, lead = ahead.start; k < whole; ++index) {
    typename Reader::Decoder decoders[Cols];
    MYLIB_UNROLL
    for (int c = 0; c < Cols; ++c) decoders[c] = reader.decoder(rows[c], index);
    const auto step = [&]() MYLIB_ALWAYS {
      MYLIB_UNROLL
      for (int c = 0; c < Cols; ++c) weights[c] = decoders[c](load_vec(from[c] + k));
      add(k), k += kLanes;
    };
    // Widening bytes leaves no time for the loop's own instructions.
    constexpr int64_t kAtOnce = sizeof(T) == 1 && Rows <= 2 ? 32 : kLanes;
    const int64_t end = k + group;
    while (k + kAtOnce <= end) {
      if ((k & (between_lines - 1)) < kAtOnce) {
        MYLIB_UNROLL
        for (int c = 0; c < Cols; ++c)
          __builtin_prefetch(reinterpret_cast<const char*>(from[c]) + lead, 0, 2);
        lead += kCacheLine;
      }
      repeat<kAtOnce / kLanes>(step);
    }
    while (kAtOnce > kLanes && k < end) step();
  }
  MYLIB_UNROLL
  for (int r = 0; r < Rows; ++r) {
    float totals[4];
    sums_of_lanes(sums[r][0], sums[r][1], sums[r][2], sums[r][Cols - 1], totals);
    MYLIB_UNROLL
    for (int c = 0; c < Cols; ++c) out[r * out_stride + rows[c]] = totals[c];
  }
}

// How many rows of a weight a tile takes beside so many of the input.
constexpr int dot_cols(int64_t rows) { return rows * 2 > kRowsAtOnce ? 3 : 4; }

// out[r][n] = x[r] . w[n], for `w` with contiguous rows.
//
// The weight is read as a few bands side by side: on Zen 3 one stream gets 60% of their rate.
template <class T, class Reader = Unscaled>
void dot_rows(FewRows x, const Matrix& w, float* out, int64_t out_stride,
              const Reader& reader = {}) {
  constexpr int64_t kLead = 512;
  const int64_t passes = ceil_div(x.rows, kRowsAtOnce), most = ceil_div(x.rows, passes);
  const int64_t row_bytes = w.row_stride * sizeof(T);
  with_constant<kRowsAtOnce>(most, [&](auto rows) {
    constexpr int kCols = dot_cols(rows.value);
    const int64_t band = ceil_div(w.rows, kCols);
    for (int64_t n = 0; n < band; ++n) {
      // Each pass fetches its share of the next rows, so that memory never rests.
      for (int64_t pass = 0; pass < passes; ++pass) {
        const int64_t r = pass * (x.rows - most);
        const int64_t start = passes == 1 ? kLead : row_bytes + pass * row_bytes / passes;
        dot_tile<rows.value, kCols, T>(x.data + r * x.stride, x.stride, w, n, band, reader,
                                       {start, passes}, out + r * out_stride, out_stride);
      }
    }
  });
}

// For a float `w`.
inline void dot_rows(FewRows x, const Matrix& w, float* out, int64_t out_stride) {
  with_float_type(w.dtype, [&](auto type) { dot_rows<decltype(type)>(x, w, out, out_stride); });
}

template <int Rows, class T>
__attribute__((noinline)) void combine_tile(const float* x, int64_t x_stride, const T* w,
                                            const Matrix& shape, float* out, int64_t out_stride) {
  const int64_t depth = shape.rows, stride = shape.row_stride;
  const auto strip = [&](int64_t n, auto vectors, const auto& read) MYLIB_ALWAYS {
    constexpr int kVectors = vectors.value;
    Register sums[Rows][kVectors];
    MYLIB_UNROLL
    for (int i = 0; i < Rows * kVectors; ++i) sums[i / kVectors][i % kVectors] = Vec(0.f);
    for (int64_t k = 0; k < depth; ++k) {
      const T* from = w + k * stride + n;
      Register weights[kVectors];
      MYLIB_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v * kLanes * sizeof(T) % kCacheLine == 0)
          __builtin_prefetch(from + v * kLanes + depth * stride, 0, 2);
        weights[v] = read(from + v * kLanes);
      }
      MYLIB_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Element element(x[r * x_stride + k]);
        MYLIB_UNROLL
        for (int v = 0; v < kVectors; ++v)
          sums[r][v] = add_product(sums[r][v], weights[v], element);
      }
    }
    MYLIB_UNROLL
    for (int i = 0; i < Rows * kVectors; ++i) {
      float* to = out + i / kVectors * out_stride + n + i % kVectors * kLanes;
      store_vec(to, load_vec(to) + Vec(sums[i / kVectors][i % kVectors]));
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

// out[r] += sum over k of x[r][k] * w[k], for float `w` with contiguous rows. It is a strip of a
// matrix of `width` columns, on which alone the bits depend.
inline void combine_rows(FewRows x, const Matrix& w, int64_t width, float* out,
                         int64_t out_stride) {
  constexpr int64_t kStreams = 8;  // rows of `w` in flight: what one L1 set holds
  const int64_t step = width * w.item_size() > 512 ? kStreams : 4 * kStreams;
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
