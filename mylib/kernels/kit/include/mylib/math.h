// Vector exp, tanh and their kin, within about 2e-7 of the exact values' scale.
//
// The polynomials are minimax fits over the stated ranges. NaN and infinities behave as in eager.
#pragma once

#include <mylib/simd.h>

namespace mylib {

using at::vec::clamp_max;  // both keep a NaN in their first argument; NEON in either
using at::vec::clamp_min;

// Highest power first.
template <class... Rest>
MYLIB_INLINE Vec polynomial(Vec x, float leading, Rest... rest) {
  Vec sum(leading);
  ((sum = fmadd(sum, x, Vec(rest))), ...);
  return sum;
}

// Adding this rounds a float to an integer n and leaves n + 127, its exponent field, in the low
// bits.
constexpr float kRoundToExponent = 12582912.f + 127.f;

// 2^n for n + kRoundToExponent: zero at n = -127 and infinity at n = 128.
MYLIB_INLINE Vec power_of_two(Vec rounded) {
  uint32_t bits __attribute__((vector_size(sizeof(Vec))));
  std::memcpy(&bits, &rounded, sizeof(bits));
  bits <<= 23;
  return Vec::loadu(&bits);
}

// For x <= 128.
MYLIB_INLINE Vec exp2(Vec x) {
  x = clamp_min(x, Vec(-127.f));
  const Vec rounded = x + Vec(kRoundToExponent);
  const Vec r = x - (rounded - Vec(kRoundToExponent));  // |r| <= 1 / 2
  return power_of_two(rounded) * polynomial(r, 1.53533751e-4f, 0.00133988785f, 0.00961843692f,
                                            0.0555033237f, 0.240226477f, 0.693147182f, 1.f);
}

// Rounding the product costs |x| ulp, which is as much as the rounding of x itself.
constexpr float kLog2E = 1.44269504f;
MYLIB_INLINE Vec exp_negative(Vec x) { return exp2(x * Vec(kLog2E)); }
MYLIB_INLINE Vec exp(Vec x) { return exp2(clamp_max(x * Vec(kLog2E), Vec(128.f))); }

MYLIB_INLINE Vec tanh(Vec x) {
  const Vec square = x * x;
  const Vec series = polynomial(square, -0.00570493331f, 0.0206390414f, -0.0537397005f,
                                0.133314416f, -0.333332807f);
  const Vec near = fmadd(x * square, series, x), is_near = square < Vec(0.390625f);
  if (all_lanes(is_near)) return near;                            // usual under a soft cap
  const Vec far = Vec(1.f) - Vec(2.f) / (exp(x + x) + Vec(1.f));  // cancels where |x| < 0.625
  return Vec::blendv(far, near, is_near);
}

MYLIB_INLINE Vec normal_cdf(Vec x) {
  // log2 of the normal distribution's tail, fitted on [0, 6]. Beyond that it keeps falling.
  const Vec tail =
      exp2(polynomial(x.abs(), -2.83490726e-6f, 3.93776281e-5f, -1.86179954e-4f, -1.36937015e-4f,
                      0.00706342096f, -0.0524961799f, -0.45920819f, -1.15110517f, -1.f));
  return Vec::blendv(Vec(1.f) - tail, tail, x < Vec(0.f));
}

// The derivative of x * sigmoid(inner), given x times the derivative of `inner`.
MYLIB_INLINE Vec gated_slope(Vec inner, Vec stretched) {
  const Vec tail = exp_negative(inner.abs().neg()), large = Vec(1.f) / (Vec(1.f) + tail);
  const Vec small = tail * large;  // 1 - large, which would cancel
  return fmadd(stretched, small * large, Vec::blendv(large, small, inner < Vec(0.f)));
}

// `x` as the type T would hold it.
template <class T>
MYLIB_INLINE Vec rounded_to(Vec x) {
  T lanes[kLanes];
  store_vec(lanes, x);
  return load_vec(lanes);
}

}  // namespace mylib
