// Float vectors over any stored type. One source serves AVX-512, AVX2, NEON and the portable path.
#pragma once

#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#define MYLIB_ALWAYS __attribute__((always_inline))  // for a lambda
#define MYLIB_INLINE inline MYLIB_ALWAYS
#define MYLIB_UNROLL _Pragma("GCC unroll 32")

#if defined(CPU_CAPABILITY_AVX512)
#define MYLIB_X86(avx512, avx2) avx512
#elif defined(CPU_CAPABILITY_AVX2)
#define MYLIB_X86(avx512, avx2) avx2
#elif defined(__aarch64__)
#define MYLIB_NEON
#include <arm_neon.h>
#endif

namespace mylib {

using Vec = at::vec::Vectorized<float>;
using at::vec::fmadd;

// For arrays that must stay in registers. GCC writes an array of Vec to the stack, and zeroes it.
#ifdef MYLIB_X86
using Register = MYLIB_X86(__m512, __m256);
#elif defined(MYLIB_NEON)
using Register = float32x4_t;
#else
using Register = Vec;
#endif

// A float that multiplies every lane. NEON needs no broadcast, which would take a vector unit.
#ifdef MYLIB_NEON
using Element = float;
#else
using Element = Vec;
#endif

constexpr int64_t kLanes = Vec::size();
constexpr int64_t kCacheLine = 64;
#if defined(CPU_CAPABILITY_AVX512) || defined(MYLIB_NEON)
constexpr bool kManyRegisters = true;  // 32, where we assume 16 elsewhere
#else
constexpr bool kManyRegisters = false;
#endif

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class T>
MYLIB_INLINE Vec load_vec(const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    return Vec::loadu(from);
#ifdef MYLIB_X86
  } else if constexpr (sizeof(T) == 1) {
    return MYLIB_X86(
        _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)from))),
        _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from))));
  } else if constexpr (std::is_same_v<T, at::Half>) {
    return MYLIB_X86(_mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from)),
                     _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from)));
  } else if constexpr (std::is_same_v<T, at::BFloat16>) {
    Vec wide;
    at::vec::load_fp32_from_bf16(from, wide);
    return wide;
#elif defined(MYLIB_NEON)
  } else if constexpr (sizeof(T) == 1) {
    // Each byte goes to the top of its lane, and the conversion shifts it back.
    constexpr uint32x4_t kToTop = {0x00ffffff, 0x01ffffff, 0x02ffffff, 0x03ffffff};
    uint32_t word;
    std::memcpy(&word, from, sizeof(word));
    const uint8x16_t bytes = vqtbl1q_u8(uint8x16_t(uint32x4_t{word}), uint8x16_t(kToTop));
    return vcvtq_n_f32_s32(int32x4_t(bytes), 24);
  } else if constexpr (std::is_same_v<T, at::Half>) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16((const uint16_t*)from)));
  } else if constexpr (std::is_same_v<T, at::BFloat16>) {
    return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16((const uint16_t*)from), 16));
#endif
  } else {
    float lanes[kLanes];
    std::copy_n(from, kLanes, lanes);
    return Vec::loadu(lanes);
  }
}

template <class T>
MYLIB_INLINE void store_vec(T* to, Vec value) {
  if constexpr (std::is_same_v<T, float>) {
    value.store(to);
#ifdef MYLIB_X86
  } else if constexpr (std::is_same_v<T, at::Half>) {
    MYLIB_X86(_mm256_storeu_si256((__m256i*)to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)),
              _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)));
  } else if constexpr (std::is_same_v<T, at::BFloat16>) {
    const auto rounded = at::vec::cvtfp32_bf16(value);
    std::memcpy(to, &rounded, sizeof(rounded));
#elif defined(MYLIB_NEON)
  } else if constexpr (std::is_same_v<T, at::Half>) {
    vst1_u16((uint16_t*)to, vreinterpret_u16_f16(vcvt_f16_f32(value)));
  } else if constexpr (std::is_same_v<T, at::BFloat16>) {
    uint16x4_t rounded;
#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
    asm("bfcvtn %0.4h, %1.4s" : "=w"(rounded) : "w"(Register(value)));
#else
    const uint32x4_t bits = vreinterpretq_u32_f32(value);
    rounded = vbsl_u16(vmovn_u32(vceqq_f32(value, value)),
                       vaddhn_u32(bits, (bits >> 16 & 1) + 0x7fff), vdup_n_u16(0x7fc0));
#endif
    vst1_u16((uint16_t*)to, rounded);
#endif
  } else {
    float lanes[kLanes];
    value.store(lanes);
    std::copy_n(lanes, kLanes, to);
  }
}

#ifdef MYLIB_X86
MYLIB_INLINE auto first_lanes(int64_t count) {
  return MYLIB_X86(
      __mmask16((1u << count) - 1),
      _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)));
}
#endif

// Fewer than kLanes. A call of memcpy would cost the vector registers, where three moves will do.
template <class T>
MYLIB_INLINE void copy_lanes(T* to, const T* from, int64_t count) {
  if constexpr (kLanes > 4) {
    std::memcpy(to, from, count * sizeof(T));
  } else if (count > 0) {
    to[0] = from[0], to[count / 2] = from[count / 2], to[count - 1] = from[count - 1];
  }
}

// The one way to handle a tail: the first `count` lanes, with zeros in the rest.
template <class T>
MYLIB_INLINE Vec load_vec(const T* from, int64_t count) {
  if (count >= kLanes) [[likely]] {
    return load_vec(from);
  }
#ifdef MYLIB_X86
  if constexpr (std::is_same_v<T, float>) {
    const auto mask = first_lanes(count);
    return MYLIB_X86(_mm512_maskz_loadu_ps(mask, from), _mm256_maskload_ps(from, mask));
  }
#endif
  T lanes[kLanes] = {};
  copy_lanes(lanes, from, count);
  return load_vec(lanes);
}

template <class T>
MYLIB_INLINE void store_vec(T* to, Vec value, int64_t count) {
  if (count >= kLanes) [[likely]] {
    return store_vec(to, value);
  }
#ifdef MYLIB_X86
  if constexpr (std::is_same_v<T, float>)
    return MYLIB_X86(_mm512_mask_storeu_ps, _mm256_maskstore_ps)(to, first_lanes(count), value);
#endif
  T lanes[kLanes];
  store_vec(lanes, value);
  copy_lanes(to, lanes, count);
}

// For a value that feeds several multiply-adds. GCC would load it again for each of them.
// It also keeps a product from being fused with the sum that follows.
MYLIB_INLINE Vec in_register(Vec value) {
  Register held = value;
#ifdef MYLIB_X86
  asm("" : "+v"(held));
#elif defined(MYLIB_NEON)
  asm("" : "+w"(held));
#endif
  return held;
}

// sum + a * b, in the register of `sum`. In an unrolled loop GCC would shuffle and spill the sums.
MYLIB_INLINE Register add_product(Register sum, Vec a, Vec b) {
#ifdef MYLIB_X86
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(Register(a)), "v"(Register(b)));
#elif defined(MYLIB_NEON)
  asm volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(Register(a)), "w"(Register(b)));
#else
  sum = fmadd(a, b, sum);
#endif
  return sum;
}

#ifdef MYLIB_NEON
MYLIB_INLINE Register add_product(Register sum, Vec a, Element b) {
  asm volatile("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sum) : "w"(Register(a)), "w"(b));
  return sum;
}
#endif

#ifdef MYLIB_X86
// Within each 128 bits: (a0, b0, a1, b1) and (a2, b2, a3, b3).
MYLIB_INLINE Vec low_pairs(Vec a, Vec b) {
  return MYLIB_X86(_mm512_unpacklo_ps, _mm256_unpacklo_ps)(a, b);
}
MYLIB_INLINE Vec high_pairs(Vec a, Vec b) {
  return MYLIB_X86(_mm512_unpackhi_ps, _mm256_unpackhi_ps)(a, b);
}
#elif defined(MYLIB_NEON)
MYLIB_INLINE Vec low_pairs(Vec a, Vec b) { return vzip1q_f32(a, b); }
MYLIB_INLINE Vec high_pairs(Vec a, Vec b) { return vzip2q_f32(a, b); }
#endif

// For the result of a comparison.
MYLIB_INLINE bool all_lanes(Vec mask) {
#ifdef MYLIB_X86
  return MYLIB_X86(_mm512_movepi32_mask(_mm512_castps_si512(mask)) == 0xffff,
                   _mm256_movemask_ps(mask) == 0xff);
#elif defined(MYLIB_NEON)
  return vminvq_u32(vreinterpretq_u32_f32(mask)) != 0;
#else
  return mask.zero_mask() == 0;
#endif
}

MYLIB_INLINE float sum_of_lanes(Vec value) {
#ifdef MYLIB_X86
  const __m256 eight = MYLIB_X86(
      _mm256_add_ps(_mm512_castps512_ps256(value), _mm512_extractf32x8_ps(value, 1)), value);
  __m128 four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
  four = _mm_add_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_add_ss(four, _mm_movehdup_ps(four)));
#elif defined(MYLIB_NEON)
  return vaddvq_f32(value);
#else
  float lanes[kLanes];
  value.store(lanes);
  for (int64_t half = kLanes / 2; half > 0; half /= 2) {
    for (int64_t i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
#endif
}

// Without a NaN.
MYLIB_INLINE float largest_lane(Vec value) {
#ifdef MYLIB_X86
  const __m256 eight = MYLIB_X86(
      _mm256_max_ps(_mm512_castps512_ps256(value), _mm512_extractf32x8_ps(value, 1)), value);
  __m128 four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
  four = _mm_max_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_max_ss(four, _mm_movehdup_ps(four)));
#elif defined(MYLIB_NEON)
  return vmaxvq_f32(value);
#else
  float lanes[kLanes];
  value.store(lanes);
  return *std::max_element(lanes, lanes + kLanes);
#endif
}

// Writes the four vectors' sums, for less than four separate sums would cost.
MYLIB_INLINE void sums_of_lanes(Vec a, Vec b, Vec c, Vec d, float* to) {
#ifdef MYLIB_X86
  const Vec ac = low_pairs(a, c) + high_pairs(a, c), bd = low_pairs(b, d) + high_pairs(b, d);
  const Vec all = low_pairs(ac, bd) + high_pairs(ac, bd);
  const __m256 eight =
      MYLIB_X86(_mm256_add_ps(_mm512_castps512_ps256(all), _mm512_extractf32x8_ps(all, 1)), all);
  _mm_storeu_ps(to, _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1)));
#elif defined(MYLIB_NEON)
  vst1q_f32(to, vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)));
#else
  for (const Vec& each : {a, b, c, d}) *to++ = sum_of_lanes(each);
#endif
}

// Transposes a square of kLanes vectors.
MYLIB_INLINE void transpose(Register (&rows)[kLanes]) {
#if defined(MYLIB_X86) || defined(MYLIB_NEON)
  // Squares of four within each 128 bits first, then those quarters or halves among the vectors.
  Register q[kLanes];
  MYLIB_UNROLL
  for (int i = 0; i < kLanes; i += 4) {
    const Vec a = low_pairs(rows[i], rows[i + 2]), b = low_pairs(rows[i + 1], rows[i + 3]);
    const Vec c = high_pairs(rows[i], rows[i + 2]), d = high_pairs(rows[i + 1], rows[i + 3]);
    q[i] = low_pairs(a, b), q[i + 1] = high_pairs(a, b), q[i + 2] = low_pairs(c, d),
    q[i + 3] = high_pairs(c, d);
  }
  MYLIB_UNROLL
  for (int i = 0; i < 4; ++i) {
#ifdef CPU_CAPABILITY_AVX512
    const auto even = [](Vec a, Vec b) { return _mm512_shuffle_f32x4(a, b, 0x88); };
    const auto odd = [](Vec a, Vec b) { return _mm512_shuffle_f32x4(a, b, 0xdd); };
    const Vec a = even(q[i], q[i + 4]), b = even(q[i + 8], q[i + 12]);
    const Vec c = odd(q[i], q[i + 4]), d = odd(q[i + 8], q[i + 12]);
    rows[i] = even(a, b), rows[i + 4] = even(c, d), rows[i + 8] = odd(a, b),
    rows[i + 12] = odd(c, d);
#elif defined(MYLIB_NEON)
    rows[i] = q[i];
#else
    rows[i] = _mm256_permute2f128_ps(q[i], q[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(q[i], q[i + 4], 0x31);
#endif
  }
#else
  float square[kLanes][kLanes];
  for (int i = 0; i < kLanes; ++i) rows[i].store(square[i]);
  for (int i = 0; i < kLanes; ++i) {
    for (int j = 0; j < i; ++j) std::swap(square[i][j], square[j][i]);
  }
  for (int i = 0; i < kLanes; ++i) rows[i] = Vec::loadu(square[i]);
#endif
}

// For a count that may be 1. GCC drops such a loop, and applies its MYLIB_UNROLL to the one around.
template <int Count, class Body>
MYLIB_INLINE void repeat(const Body& body) {
  body();
  if constexpr (Count > 1) repeat<Count - 1>(body);
}

// Calls `body` with std::integral_constant<int, value>, for 1 <= value <= Most.
template <int Most, class Body>
MYLIB_INLINE void with_constant(int64_t value, const Body& body) {
  if constexpr (Most > 1) {
    if (value < Most) return with_constant<Most - 1>(value, body);
  }
  body(std::integral_constant<int, Most>{});
}

}  // namespace mylib
