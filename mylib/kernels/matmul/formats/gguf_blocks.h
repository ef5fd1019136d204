// The layouts of GGUF's blocks, as gguf.py describes them. A vector's lanes are a weight's rows, so
// a block from each of them is read at once, and a lane holds four neighbouring codes.
#pragma once

#include <mylib/integers.h>
#include <mylib/matrix.h>

namespace mylib {

// kLanes rows from `first` on. Past the edge, the last one repeats.
class LaneRows {
 public:
  LaneRows(const Matrix& stored, int64_t first) {
    MYLIB_UNROLL
    for (int64_t i = 0; i < kLanes; ++i)
      rows_[i] = static_cast<const char*>(stored.data) +
                 std::min(first + i, stored.rows - 1) * stored.row_stride;
  }

  // So many words from `offset` bytes into each row, four at a time.
  template <int Count>
  MYLIB_INLINE void load(int64_t offset, Ints (&words)[Count]) const {
    MYLIB_UNROLL
    for (int i = 0; i < Count; i += 4) load_four(offset + 4 * i, words + i);
  }

  // The float16 at `offset` bytes into each row.
  MYLIB_INLINE Vec half_at(int64_t offset) const {
    using Halves = int16_t __attribute__((vector_size(2 * kLanes)));
    Halves halves{};
    MYLIB_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      int16_t bits;
      std::memcpy(&bits, rows_[i] + offset, sizeof(bits));
      halves[i] = bits;
    }
    return load_vec(reinterpret_cast<const at::Half*>(&halves));
  }

 private:
  MYLIB_INLINE void load_four(int64_t offset, Ints* words) const {
#if defined(MYLIB_X86) || defined(MYLIB_NEON)
#ifdef MYLIB_X86
    const auto pair = [&](int i) MYLIB_ALWAYS {
      return _mm256_loadu2_m128(reinterpret_cast<const float*>(rows_[i + 4] + offset),
                                reinterpret_cast<const float*>(rows_[i] + offset));
    };
    const auto every_fourth = [&](int i) MYLIB_ALWAYS -> Vec {
      return MYLIB_X86(_mm512_insertf32x8(_mm512_castps256_ps512(pair(i)), pair(i + 8), 1),
                       pair(i));
    };
#else
    const auto every_fourth = [&](int i) MYLIB_ALWAYS { return Vec::loadu(rows_[i] + offset); };
#endif
    const Vec r0 = every_fourth(0), r1 = every_fourth(1), r2 = every_fourth(2),
              r3 = every_fourth(3);
    const Vec a = low_pairs(r0, r2), b = low_pairs(r1, r3);
    const Vec c = high_pairs(r0, r2), d = high_pairs(r1, r3);
    words[0] = bits_of(low_pairs(a, b)), words[1] = bits_of(high_pairs(a, b));
    words[2] = bits_of(low_pairs(c, d)), words[3] = bits_of(high_pairs(c, d));
#else
    for (int lane = 0; lane < kLanes; ++lane) {
      int32_t own[4];
      std::memcpy(own, rows_[lane] + offset, sizeof(own));
      for (int i = 0; i < 4; ++i) words[i][lane] = own[i];
    }
#endif
  }

  const char* rows_[kLanes];
};

// The float16 in each lane's low half, or its high one.
template <bool High = false>
MYLIB_INLINE Vec half_in(Ints words) {
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(words >> 16 * High)));
#elif defined(CPU_CAPABILITY_AVX2)
  const __m256i order = _mm256_set1_epi64x(0x0d0c090805040100 + High * 0x0202020202020202);
  const __m256i packed = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(__m256i(words), order), 8);
  return _mm256_cvtph_ps(_mm256_castsi256_si128(packed));
#elif defined(MYLIB_NEON)
  return vcvt_f32_f16(vreinterpret_f16_s16(vmovn_s32(int32x4_t(words >> 16 * High))));
#else
  at::Half halves[kLanes];
  for (int i = 0; i < kLanes; ++i) halves[i].x = words[i] >> 16 * High;
  return load_vec(halves);
#endif
}

// A byte with its sign, times 2^24.
MYLIB_INLINE Ints byte_on_top(Ints words, int index) {
  [[maybe_unused]] Ints order;
  for (int i = 0; i < kLanes; ++i) order[i] = (i % 4 * 4 + index) << 24 | 0x808080;
#ifdef MYLIB_X86
  using Raw = MYLIB_X86(__m512i, __m256i);
  return Ints(MYLIB_X86(_mm512_shuffle_epi8, _mm256_shuffle_epi8)(Raw(words), Raw(order)));
#elif defined(MYLIB_NEON)
  return Ints(vqtbl1q_u8(uint8x16_t(words), uint8x16_t(order)));
#else
  return words >> 8 * index << 24;
#endif
}

constexpr int32_t each_byte(uint8_t value) { return int32_t(value * 0x01010101u); }

// A block's values lie in runs of `kRun`. Each is `(code - kMiddle) * scale + offset`, where a code
// has `kBits`, and no sign unless it is a byte on Arm. `codes(run, word)` gives four of them.
template <int Size, int Bytes, int Bits, int Middle, int Run = 32>
struct BlockOf {
  static constexpr int kSize = Size, kBytes = Bytes, kBits = Bits, kMiddle = Middle, kRun = Run;
  static constexpr int kRuns = Size / Run;
  static constexpr bool kHasOffsets = Middle == 0 && Bits < 8;

  Vec scale(size_t run) const { return scales[run]; }
  Vec offset(size_t run) const { return kHasOffsets ? Vec(offsets[run]) : Vec(0.f); }

 protected:
  Register scales[kRuns], offsets[kRuns];
};

struct Q8_0 : BlockOf<32, 34, 8, kMiddleOfBytes> {
  MYLIB_INLINE Q8_0(const LaneRows& rows, int64_t at) {
    scales[0] = rows.half_at(at);
    rows.load(at + 2, bytes);
  }
  MYLIB_INLINE Ints codes(size_t, size_t word) const { return bytes[word] ^ each_byte(kMiddle); }

  Ints bytes[8];
};

struct Q4_0 : BlockOf<32, 18, 4, 8> {
  MYLIB_INLINE Q4_0(const LaneRows& rows, int64_t at) {
    scales[0] = rows.half_at(at);
    rows.load(at + 2, nibbles);
  }
  MYLIB_INLINE Ints codes(size_t, size_t word) const {
    return nibbles[word % 4] >> int(word / 4 * 4) & each_byte(15);
  }

  Ints nibbles[4];
};

struct Q5_0 : BlockOf<32, 22, 5, 16> {
  MYLIB_INLINE Q5_0(const LaneRows& rows, int64_t at) {
    Ints head[4];
    rows.load(at, head), rows.load(at + 6, nibbles);
    scales[0] = half_in(head[0]);
    tops[0] = head[0] >> 16, tops[1] = head[1];
  }
  MYLIB_INLINE Ints codes(size_t, size_t word) const {
    constexpr int kToEachByte = 0x02040810;  // moves bit i to bit 4 of byte i
    const Ints top = (tops[word / 4] >> int(word % 4 * 4) & 15) * kToEachByte;
    return (nibbles[word % 4] >> int(word / 4 * 4) & each_byte(15)) | (top & each_byte(16));
  }

  Ints nibbles[4], tops[2];
};

// Each run has a scale and a minimum of 6 bits, in units that the block gives as float16.
template <int Bytes, int Bits>
struct WithMinima : BlockOf<256, Bytes, Bits, 0> {
  MYLIB_INLINE WithMinima(const LaneRows& rows, int64_t at) {
    Ints head[4];
    rows.load(at, head), rows.load(at + Bytes - 128, nibbles);
    const auto unpack = [&](Ints first, Ints rest, Vec unit, Register* to) MYLIB_ALWAYS {
      const Ints fours[] = {first & each_byte(63),
                            (rest & each_byte(15)) | (first >> 2 & each_byte(48))};
      MYLIB_UNROLL
      for (int i = 0; i < 8; ++i) to[i] = to_floats(fours[i / 4] >> i % 4 * 8 & 63) * unit;
    };
    unpack(head[1], head[3], half_in(head[0]), this->scales);
    unpack(head[2], head[3] >> 4, half_in<true>(head[0]).neg(), this->offsets);
  }
  MYLIB_INLINE Ints codes(size_t run, size_t word) const {
    return nibbles[run / 2 * 8 + word] >> int(run % 2 * 4) & each_byte(15);
  }

  Ints nibbles[32];
};

using Q4_K = WithMinima<144, 4>;

struct Q5_K : WithMinima<176, 5> {
  MYLIB_INLINE Q5_K(const LaneRows& rows, int64_t at) : WithMinima(rows, at) {
    rows.load(at + 16, tops);
  }
  MYLIB_INLINE Ints codes(size_t run, size_t word) const {
    return WithMinima::codes(run, word) | (tops[word] >> int(run) & each_byte(1)) << 4;
  }

  Ints tops[8];
};

struct Q6_K : BlockOf<256, 210, 6, 32, 16> {
  MYLIB_INLINE Q6_K(const LaneRows& rows, int64_t at) {
    Ints bytes[4], tail[4];
    rows.load(at, nibbles), rows.load(at + 128, tops);
    rows.load(at + 192, bytes), rows.load(at + 194, tail);
    const Vec unit = half_in<true>(tail[3]);
    MYLIB_UNROLL
    for (int i = 0; i < kRuns; ++i) scales[i] = to_floats(signed_byte(bytes[i / 4], i % 4)) * unit;
  }
  MYLIB_INLINE Ints codes(size_t run, size_t word) const {
    const size_t half = run / 8;
    const int quarter = run % 8 / 2;
    const Ints low = nibbles[16 * half + run % 4 * 4 + word] >> quarter / 2 * 4;
    const Ints top = tops[8 * half + run % 2 * 4 + word];
    const Ints raised = quarter < 3 ? top << (4 - 2 * quarter) : top >> 2;
    return (low & each_byte(15)) | (raised & each_byte(48));
  }

  Ints nibbles[32], tops[16];
};

}  // namespace mylib
