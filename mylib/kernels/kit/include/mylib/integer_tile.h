// The register tile for bytes. Vectors run along a weight's rows, and the input is broadcast a word
// at a time. A run's sum is exact until it is scaled.
#pragma once

#include <mylib/runs.h>

namespace mylib {

constexpr int64_t kSumsStride = 64 + kLanes;

#ifdef __ARM_FEATURE_MATMUL_INT8
// A unit of each operand. sums[r][v] is a 2 x 2 matrix: for the pair of rows that `r` is in, and
// the first or second half of the vector `v`, as `r` is even or odd.
template <bool, int Rows>
MYLIB_INLINE void add_unit(Ints (&sums)[Rows][kTileVectors], const uint32_t* words,
                           const int8_t* bytes) {
  MYLIB_UNROLL
  for (int k = 0; k < kRunUnit; k += 8) {
    Ints values[Rows / 2];
    MYLIB_UNROLL
    for (int r = 0; r < Rows; r += 2) values[r / 2] = load_ints(bytes + InputRuns::offset(r, k));
    MYLIB_UNROLL
    for (int i = 0; i < 2 * kTileVectors; ++i) {
      const int half = i / kTileVectors, v = i % kTileVectors;
      const Ints codes = load_ints(words + (k / 4 + half) * kTileRows + v * kLanes);
      MYLIB_UNROLL
      for (int r = 0; r < Rows; r += 2)
        sums[r + half][v] = add_matrix_product(sums[r + half][v], codes, values[r / 2]);
    }
  }
}

template <int Rows>
MYLIB_INLINE Ints sum_at(const Ints (&sums)[Rows][kTileVectors], int r, int v) {
  const int64x2_t left = int64x2_t(sums[r & ~1][v]), right = int64x2_t(sums[r | 1][v]);
  return Ints(r % 2 ? vzip2q_s64(left, right) : vzip1q_s64(left, right));
}
#else
template <bool Nibbles, int Rows>
MYLIB_INLINE void add_unit(Ints (&sums)[Rows][kTileVectors], const uint32_t* words,
                           const int8_t* bytes) {
  MYLIB_UNROLL
  for (int k = 0; k < kRunUnit; k += 4, words += kTileRows) {
    Ints codes[kTileVectors];
    Word values;
    MYLIB_UNROLL
    for (int i = 0; i < Rows * kTileVectors; ++i) {
      const int r = i / kTileVectors, v = i % kTileVectors;
      if (r == 0) codes[v] = bits_of(in_register(Vec::loadu(words + v * kLanes)));
      if (v == 0) values = load_word(bytes + InputRuns::offset(r, k));
      sums[r][v] = Nibbles ? add_nibble_products(sums[r][v], codes[v], values)
                           : add_byte_products(sums[r][v], codes[v], values);
    }
  }
}

template <int Rows>
MYLIB_INLINE Ints sum_at(const Ints (&sums)[Rows][kTileVectors], int r, int v) {
  return sums[r][v];
}
#endif

// out[r] += `Rows` rows of the input from `row` on, times the weight: `count` runs from `first` on.
template <int Rows, bool Nibbles>
__attribute__((noinline)) void multiply_runs(const InputRuns input, int64_t row, int64_t first,
                                             int64_t count, const WeightRuns& weight, float* out) {
  const auto each = [](const auto& body) MYLIB_ALWAYS {
    MYLIB_UNROLL
    for (int i = 0; i < Rows * kTileVectors; ++i) body(i / kTileVectors, i % kTileVectors);
  };
  const int8_t* bytes = input.bytes_at(row, first);
  const InputRun* runs = &input.at(row, first);
  const uint32_t* words = weight.words[0];
  // Summing in two levels keeps the error of a long product small.
  alignas(kCacheLine) float totals[Rows][kTileRows];
  each([&](int r, int v) { store_vec(totals[r] + v * kLanes, Vec(0.f)); });
  for (const auto* own = weight.runs; own < weight.runs + count; ++own, runs += kTileCols) {
    Ints sums[Rows][kTileVectors];
    each([&](int r, int v) MYLIB_ALWAYS {
      const int32_t* const start = Nibbles ? &runs[r].start_of_nibbles : &runs[r].start_of_bytes;
      sums[r][v] = kMiddleOfBytes ? broadcast_word(start) : Ints{};
    });
    const auto step = [&]() MYLIB_ALWAYS {
      add_unit<Nibbles>(sums, words, bytes);
      words += kRunUnit / 4 * kTileRows, bytes += InputRuns::kUnitStride;
    };
    if constexpr (Nibbles) {
      step(), step();
    } else {
      const int8_t* const end = bytes + input.size * kTileCols;
      do step();
      while (bytes != end);
    }
    weight.with_decoder([&](const auto& decode) MYLIB_ALWAYS {
      each([&](int r, int v) MYLIB_ALWAYS {
        const Vec sum = to_floats(Nibbles ? add_halves(sums[r][v]) : sum_at(sums, r, v));
        const Vec decoded = decode(sum, Vec(runs[r].sum), *own, v * kLanes);
        float* const to = totals[r] + v * kLanes;
        store_vec(to, fmadd(decoded, Vec(runs[r].scale), load_vec(to)));
      });
    });
  }
  each([&](int r, int v) {
    float* const to = out + r * kSumsStride + v * kLanes;
    store_vec(to, load_vec(to) + load_vec(totals[r] + v * kLanes));
  });
}

}  // namespace mylib
