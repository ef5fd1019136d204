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

// Each lane of `a` and `b` holds two 16-bit numbers. Adds both products, which cannot saturate.
MYLIB_INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
#if defined(CPU_CAPABILITY_AVX512) && defined(__AVX512VNNI__)
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(MYLIB_X86)
  Ints products;  // as in `add_product`, GCC would otherwise spill the sums
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
               : "+v"(sum), "=&v"(products)
               : "v"(a), "v"(b));
#else
  sum += (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
  return sum;
}

}  // namespace mylib
