// The register tile for bytes. Vectors run along a weight's rows, and the input is broadcast a word
// at a time. A run's sum is exact until it is scaled.
#pragma once

#include <mylib/runs.h>

namespace mylib {

constexpr int64_t kSumsStride = 64 + kLanes;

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
      sums[r][v] = broadcast_word(Nibbles ? &runs[r].start_of_nibbles : &runs[r].start_of_bytes);
    });
    const auto add_unit = [&]() MYLIB_ALWAYS {
      MYLIB_UNROLL
      for (int i = 0; i < kRunUnit; i += 4, words += kTileRows) {
        Ints codes[kTileVectors], values;
        each([&](int r, int v) MYLIB_ALWAYS {
          if (r == 0) codes[v] = bits_of(in_register(Vec::loadu(words + v * kLanes)));
          if (v == 0) values = broadcast_word(bytes + r * kRunUnit + i);
          sums[r][v] = Nibbles ? add_nibble_products(sums[r][v], codes[v], values)
                               : add_byte_products(sums[r][v], codes[v], values);
        });
      }
      bytes += InputRuns::kUnitStride;
    };
    if constexpr (Nibbles) {
      add_unit(), add_unit();
    } else {
      const int8_t* const end = bytes + input.size * kTileCols;
      do add_unit();
      while (bytes != end);
    }
    weight.with_decoder([&](const auto& decode) MYLIB_ALWAYS {
      each([&](int r, int v) MYLIB_ALWAYS {
        const Vec sum = to_floats(Nibbles ? add_halves(sums[r][v]) : sums[r][v]);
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
