// Vectors of 32-bit integers, with as many lanes as `Vec`.
#pragma once

#include <mylib/simd.h>

namespace mylib {

using Ints = int32_t __attribute__((vector_size(kLanes * sizeof(int32_t))));

MYLIB_INLINE Ints bits_of(Vec value) {
  Ints bits;
  std::memcpy(&bits, &value, sizeof(bits));
  return bits;
}

MYLIB_INLINE Vec to_floats(Ints values) {
  using Floats = float __attribute__((vector_size(sizeof(Ints))));
  const Floats floats = __builtin_convertvector(values, Floats);
  return Vec::loadu(&floats);
}

MYLIB_INLINE Ints broadcast_word(const void* from) {
  return bits_of(Vec(*static_cast<const float*>(from)));
}

MYLIB_INLINE Ints load_ints(const void* from) {
  Ints values;
  std::memcpy(&values, from, sizeof(values));
  return values;
}

// Four bytes that multiply those of every lane, as an `Element` does floats.
#ifdef __ARM_FEATURE_DOTPROD
using Word = float;
MYLIB_INLINE Word load_word(const void* from) { return *static_cast<const float*>(from); }
#else
using Word = Ints;
MYLIB_INLINE Word load_word(const void* from) { return broadcast_word(from); }
#endif

// With their signs.
MYLIB_INLINE Ints load_bytes(const void* from) {
#ifdef MYLIB_X86
  return Ints(MYLIB_X86(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)from)),
                        _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from))));
#else
  Ints values;
  for (int i = 0; i < kLanes; ++i) values[i] = static_cast<const int8_t*>(from)[i];
  return values;
#endif
}

// From kLanes / 2 bytes. Of each byte, the low half comes first unless `HighFirst`.
template <bool HighFirst>
MYLIB_INLINE Ints load_nibbles(const void* from) {
  int32_t words[2] = {};
  std::memcpy(words, from, kLanes / 2);
  Ints values, shifts;
  MYLIB_UNROLL
  for (int i = 0; i < kLanes; ++i) values[i] = words[i / 8], shifts[i] = 4 * (i % 8 ^ HighFirst);
  return values >> shifts & 15;
}

// From here on, a lane holds four bytes. `values` have signs. So do `codes` on Arm, but not on x86,
// where kMiddleOfBytes stands for zero.
#ifdef MYLIB_NEON
constexpr int kMiddleOfBytes = 0;
#else
constexpr int kMiddleOfBytes = 128;
#endif

using Octets = uint8_t __attribute__((vector_size(sizeof(Ints))));
using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));

// Each byte wraps around by itself.
MYLIB_INLINE Ints add_to_bytes(Ints words, int addend) {
  return Ints(Octets(words) + uint8_t(addend));
}

MYLIB_INLINE Ints signed_byte(Ints words, int index) { return words << (24 - 8 * index) >> 24; }

// Whether products are first added in pairs, in 16 bits.
#if defined(MYLIB_X86) && !(defined(CPU_CAPABILITY_AVX512) && defined(__AVX512VNNI__))
#define MYLIB_ADDS_PAIRS
constexpr bool kAddsPairs = true;
#else
constexpr bool kAddsPairs = false;
#endif

// Adds a lane's four products. No value may be -128. With kAddsPairs, no pair of values may add up
// to more than 128 in size.
MYLIB_INLINE Ints add_byte_products(Ints sum, Ints codes, Word values) {
#ifdef MYLIB_ADDS_PAIRS
  static constexpr Shorts kOnes = Shorts{} + 1;
  Ints products;  // as in `add_product`, GCC would otherwise spill the sums
  asm volatile("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
               : "+v"(sum), "=&v"(products)
               : "v"(codes), "v"(values), "m"(kOnes));
#elif defined(MYLIB_X86)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(values));
#elif defined(__ARM_FEATURE_DOTPROD)
  asm volatile("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(codes), "w"(values));
#elif defined(MYLIB_NEON)
  Ints low, high;
  asm volatile(
      "smull %1.8h, %3.8b, %4.8b\n\tsmull2 %2.8h, %3.16b, %4.16b\n\t"
      "addp %1.8h, %1.8h, %2.8h\n\tsadalp %0.4s, %1.8h"
      : "+w"(sum), "=&w"(low), "=&w"(high)
      : "w"(codes), "w"(values));
#else
  MYLIB_UNROLL
  for (int i = 0; i < 4; ++i) sum += (codes >> 8 * i & 255) * signed_byte(values, i);
#endif
  return sum;
}

#ifdef __ARM_FEATURE_MATMUL_INT8
constexpr bool kMultipliesMatrices = true;

// Each operand is two rows of eight bytes. The sums are a 2 x 2 matrix, with a row for each of
// `values`.
MYLIB_INLINE Ints add_matrix_product(Ints sums, Ints codes, Ints values) {
  asm volatile("smmla %0.4s, %2.16b, %1.16b" : "+w"(sums) : "w"(codes), "w"(values));
  return sums;
}
#else
constexpr bool kMultipliesMatrices = false;
#endif

// With kAddsPairs and small codes, a third less work: the sum stays two halves, which wrap around.
MYLIB_INLINE Ints add_nibble_products(Ints halves, Ints codes, Word values) {
#ifdef MYLIB_ADDS_PAIRS
  Ints products;
  asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
               : "+v"(halves), "=&v"(products)
               : "v"(codes), "v"(values));
#endif
  return halves;
}

MYLIB_INLINE Ints add_halves(Ints halves) {
#ifdef MYLIB_X86
  using Raw = MYLIB_X86(__m512i, __m256i);
  return Ints(MYLIB_X86(_mm512_madd_epi16, _mm256_madd_epi16)(Raw(halves), Raw(Shorts{} + 1)));
#else
  return (halves << 16 >> 16) + (halves >> 16);
#endif
}

}  // namespace mylib
