// The operands of an integer product. Their rows are cut into runs of bytes that share a scale.
#pragma once

#include <mylib/integers.h>
#include <mylib/tile.h>

namespace mylib {

constexpr int64_t kRunUnit = 16;  // of a run's size

struct InputRun {
  // Where a sum of products starts, to make up for the middle of a weight's codes.
  int32_t start_of_bytes, start_of_nibbles;
  float sum, scale;
};

// Signed bytes, with `count` runs in a row. A tile's rows take turns, a unit or a run at a time.
struct InputRuns {
  static constexpr int64_t kUnitStride = kTileCols * kRunUnit;

  int8_t* bytes;
  InputRun* runs;
  int64_t size, count;

  // From a tile's start. For `smmla`, two rows take turns within a unit too.
  static constexpr int64_t offset(int64_t row, int64_t k) {
    const int64_t unit = k / kRunUnit * kUnitStride, within = k % kRunUnit;
    if (!kMultipliesMatrices) return unit + row * kRunUnit + within;
    return unit + row / 2 * 2 * kRunUnit + within / 8 * 16 + row % 2 * 8 + within % 8;
  }

  int8_t* bytes_at(int64_t row, int64_t run) const {
    return bytes + (row / kTileCols * count + run) * kTileCols * size + offset(row % kTileCols, 0);
  }
  InputRun& at(int64_t row, int64_t run) const {
    return runs[(row / kTileCols * count + run) * kTileCols + row % kTileCols];
  }
};

// From whole numbers that bytes can hold.
inline InputRun write_run(const float* whole, int64_t size, float scale, int8_t* to) {
  using Pairs = int16_t __attribute__((vector_size(kRunUnit)));
  Pairs sums{};
  for (int64_t i = 0; i < size; i += kRunUnit) {
#ifdef MYLIB_X86
    const auto four = [&](int at) { return _mm_cvtps_epi32(_mm_loadu_ps(whole + i + at)); };
    const Pairs bytes = Pairs(
        _mm_packs_epi16(_mm_packs_epi32(four(0), four(4)), _mm_packs_epi32(four(8), four(12))));
#elif defined(MYLIB_NEON)
    const auto four = [&](int at) { return int16x8_t(vcvtq_s32_f32(vld1q_f32(whole + i + at))); };
    const Pairs bytes = Pairs(vuzp1q_s8(int8x16_t(vuzp1q_s16(four(0), four(4))),
                                        int8x16_t(vuzp1q_s16(four(8), four(12)))));
#else
    Pairs bytes;
    std::copy_n(whole + i, kRunUnit, reinterpret_cast<int8_t*>(&bytes));
#endif
    constexpr int64_t kPiece = kMultipliesMatrices ? 8 : kRunUnit;
    for (int64_t k = 0; k < kRunUnit; k += kPiece) {
      std::memcpy(to + i * kTileCols + InputRuns::offset(0, k),
                  reinterpret_cast<const int8_t*>(&bytes) + k, kPiece);
    }
    sums += (bytes << 8 >> 8) + (bytes >> 8);
  }
  const int first = sums[0] + sums[2] + sums[4] + sums[6];
  const int second = sums[1] + sums[3] + sums[5] + sums[7];
  const int32_t halves = uint16_t(-8 * first) | uint32_t(-8 * second) << 16;
  return {-kMiddleOfBytes * (first + second), halves, float(first + second), scale};
}

// Up to kTileRows rows of a weight, which lie along the vectors.
// Its values are (code - middle + shift) * scale + offset.
struct WeightRuns {
  static constexpr int64_t kDeepest = kManyRegisters ? 512 : 1024;

  // Four codes to a word. One more row, so that a vector can be read from any byte of a word.
  alignas(kCacheLine) uint32_t words[kDeepest / 4 + 1][kTileRows];
  struct {
    float shifts[kTileRows], scales[kTileRows], offsets[kTileRows];
  } runs[kDeepest / kRunUnit];
  enum Decoding { kAsTheyAre, kScaled, kShiftedAndScaled, kScaledAndOffset } decoding;
  bool are_nibbles;

  // Whether 16 bits hold the halves of such a run's sum, if the codes are below 32.
  static bool can_be_nibbles(int64_t run_size) { return kAddsPairs && run_size == 2 * kRunUnit; }
  int middle() const { return are_nibbles ? 8 : kMiddleOfBytes; }

  // The last step before the tile. `smmla` wants eight codes from each of two weights' rows in a
  // vector, so each two lines of words are interleaved.
  void arrange([[maybe_unused]] int64_t depth) {
#ifdef __ARM_FEATURE_MATMUL_INT8
    for (int64_t k = 0; k < depth / 4; k += 2) {
      MYLIB_UNROLL
      for (int64_t c = 0; c < kTileRows; c += kLanes) {
        const uint32x4_t a = vld1q_u32(words[k] + c), b = vld1q_u32(words[k + 1] + c);
        vst1q_u32(words[k] + c, vzip1q_u32(a, b)), vst1q_u32(words[k + 1] + c, vzip2q_u32(a, b));
      }
    }
#endif
  }

  // Calls body(decode). decode(sum of codes times values, sum of the values, run, column) gives the
  // sum of weights times values.
  template <class Body>
  MYLIB_INLINE void with_decoder(const Body& body) const {
    with_constant<4>(decoding + 1, [&](auto which) MYLIB_ALWAYS {
      body([](Vec sum, Vec values, const auto& run, int64_t col) MYLIB_ALWAYS {
        constexpr int kHow = decltype(which)::value - 1;
        if (kHow == kShiftedAndScaled) sum = fmadd(values, load_vec(run.shifts + col), sum);
        if (kHow != kAsTheyAre) sum = sum * load_vec(run.scales + col);
        return kHow == kScaledAndOffset ? fmadd(values, load_vec(run.offsets + col), sum) : sum;
      });
    });
  }
};

}  // namespace mylib
