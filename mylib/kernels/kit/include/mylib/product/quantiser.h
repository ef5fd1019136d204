// Rounding a product's input to 8-bit integers, step for step as activations.py does.
#pragma once

#include <mylib/math.h>
#include <mylib/matrix.h>

#include <cmath>
#include <optional>

namespace mylib {

class Quantiser {
 public:
  // After a slash, a format names how the input is quantised.
  static std::optional<Quantiser> of(std::string_view format, at::ScalarType dtype) {
    const size_t slash = format.find('/');
    if (slash == format.npos) return {};
    return Quantiser(format.substr(slash + 1), dtype);
  }

  Quantiser(std::string_view name, at::ScalarType dtype) : dtype_(dtype) {
    constexpr std::string_view kNames[] = {"given", "symmetric", "asymmetric", "groups"};
    kind_ = Kind(std::ranges::find(kNames, name) - kNames);
    TORCH_CHECK(kind_ <= kGroups, "unknown activations '", name, "'");
  }

  // How many neighbours share a scale, or 0 if a whole row does.
  int64_t group() const { return kind_ == kGroups ? kGroup : 0; }

  // Turns the values that share a scale into whole numbers, less their zero point, and gives the
  // scale. `count` includes zeros up to whole vectors.
  float operator()(float* values, int64_t count) const {
    if (kind_ == kGiven) {
      for (float* at = values; at < values + count; at += kLanes)
        store_vec(at, to_int8(load_vec(at).trunc()));
      return 1;
    }
    if (kind_ == kGroups)
      return divided(values, count, std::max(peak_of_group(values) / 127, kTiny));
    const auto [low, high] = extremes(values, count);
    if (kind_ == kAsymmetric) return with_zero_point(values, count, low, high);
    return divided(values, count, std::max(held(std::max(-low, high) / 127.5f), 0x1p-23f));
  }

 private:
  enum Kind { kGiven, kSymmetric, kAsymmetric, kGroups };
  static constexpr int64_t kGroup = 32;
  static constexpr float kTiny = std::numeric_limits<float>::min();

  // Zero counts too. Both are NaN if a value is.
  static std::pair<float, float> extremes(const float* values, int64_t count) {
    Vec low(0.f), high(0.f), unordered(0.f);
    for (const float* at = values; at < values + count; at += kLanes) {
      const Vec value = load_vec(at);
      low = clamp_max(low, value), high = clamp_min(high, value);
      unordered = unordered | value.isnan();
    }
    if (!all_lanes(unordered == Vec(0.f))) return {NAN, NAN};
    return {-largest_lane(low.neg()), largest_lane(high)};
  }

  // Each pair's sum counts too, so that no pair can saturate.
  static float peak_of_group(const float* values) {
    Vec peak(0.f), unordered(0.f);
    MYLIB_UNROLL
    for (const float* at = values; at < values + kGroup; at += 2 * kLanes) {
      const auto [even, odd] = at::vec::deinterleave2(load_vec(at), load_vec(at + kLanes));
      const Vec sum = even + odd;
      peak = clamp_min(clamp_min(peak, sum.abs()), clamp_min(even.abs(), odd.abs()));
      unordered = unordered | sum.isnan();
    }
    return all_lanes(unordered == Vec(0.f)) ? largest_lane(peak) : NAN;
  }

  static MYLIB_INLINE float divided(float* values, int64_t count, float scale) {
    const Vec inverse(1 / scale);
    for (float* at = values; at < values + count; at += kLanes)
      store_vec(at, to_int8((load_vec(at) * inverse).round()));
    return scale;
  }

  // A NaN becomes zero. Its row has a scale of NaN.
  static MYLIB_INLINE Vec to_int8(Vec whole) {
    return clamp_max(clamp_min(whole, Vec(-128.f)), Vec(127.f)) & (whole == whole);
  }

  // As the input's dtype holds it.
  float held(float value) const {
    with_float_type(dtype_, [&](auto type) { value = decltype(type)(value); });
    return value;
  }

  float with_zero_point(float* values, int64_t count, float low, float high) const {
    const float scale = held(std::max(held(held(high - low) / 255), kTiny));
    const Vec zero = to_int8(Vec(held(-128 - std::nearbyint(held(low / scale)))));
    const Vec inverse(held(1 / scale));
    with_float_type(dtype_, [&](auto type) {
      for (float* at = values; at < values + count; at += kLanes) {
        const Vec scaled = rounded_to<decltype(type)>(load_vec(at) * inverse);
        store_vec(at, to_int8(scaled.round() + zero) - zero);
      }
    });
    // Eager scales each code before the product, and the codes of zero turn an infinity into NaN.
    return std::isinf(scale) ? NAN : scale;
  }

  at::ScalarType dtype_;
  Kind kind_;
};

}  // namespace mylib
