// A vector of floats as two of doubles. at::vec has no conversion between their lanes.
#pragma once

#include <mylib/simd.h>

namespace mylib {

constexpr int64_t kHalfLanes = kLanes / 2;
typedef double Doubles __attribute__((vector_size(kHalfLanes * sizeof(double))));

struct Wide {
  Doubles halves[2] = {};

  static MYLIB_INLINE Wide of(Vec value) {
#ifdef MYLIB_X86
    return {MYLIB_X86(_mm512_cvtps_pd(_mm512_castps512_ps256(value)),
                      _mm256_cvtps_pd(_mm256_castps256_ps128(value))),
            MYLIB_X86(_mm512_cvtps_pd(_mm512_extractf32x8_ps(value, 1)),
                      _mm256_cvtps_pd(_mm256_extractf128_ps(value, 1)))};
#elif defined(MYLIB_NEON)
    return {Doubles(vcvt_f64_f32(vget_low_f32(value))), Doubles(vcvt_high_f64_f32(value))};
#else
    float lanes[kLanes];
    value.store(lanes);
    Wide wide;
    for (int i = 0; i < kLanes; ++i) wide.halves[i / kHalfLanes][i % kHalfLanes] = lanes[i];
    return wide;
#endif
  }

  MYLIB_INLINE Vec rounded() const {
#ifdef MYLIB_X86
    return MYLIB_X86(_mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(halves[0])),
                                        _mm512_cvtpd_ps(halves[1]), 1),
                     _mm256_set_m128(_mm256_cvtpd_ps(halves[1]), _mm256_cvtpd_ps(halves[0])));
#elif defined(MYLIB_NEON)
    return vcvt_high_f32_f64(vcvt_f32_f64(float64x2_t(halves[0])), float64x2_t(halves[1]));
#else
    float lanes[kLanes];
    for (int i = 0; i < kLanes; ++i) lanes[i] = halves[i / kHalfLanes][i % kHalfLanes];
    return Vec::loadu(lanes);
#endif
  }
};

}  // namespace mylib
