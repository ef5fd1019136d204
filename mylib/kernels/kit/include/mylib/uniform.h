// The counter-based generator of registry/steps/rng.py.
#pragma once

#include <mylib/simd.h>

namespace mylib {

// One row's numbers in each lane.
class Generator {
 public:
  typedef uint32_t Words __attribute__((vector_size(sizeof(Vec))));

  MYLIB_INLINE Generator(Vec first, Vec second)
      : first_(words(first * Vec(kSteps))), second_(words(second * Vec(kSteps))) {}

  // `counter` is one number for all lanes, or `words`.
  template <class Counter>
  MYLIB_INLINE Vec operator()(Counter counter) const {
    const Words bits = mixed(mixed(counter ^ first_) + second_) >> 8;
    const Floats drawn = __builtin_convertvector(Integers(bits), Floats);
    return Vec::loadu(&drawn) * Vec(1 / kSteps);
  }

  static MYLIB_INLINE Words words(Vec x) {
    Floats lanes;
    (x & (x.abs() < Vec(1 << 30))).store(&lanes);
    return Words(__builtin_convertvector(lanes, Integers));
  }

 private:
  typedef int32_t Integers __attribute__((vector_size(sizeof(Vec))));
  typedef float Floats __attribute__((vector_size(sizeof(Vec))));
  static constexpr float kSteps = 1 << 24;

  static MYLIB_INLINE Words mixed(Words word) {
    word = (word ^ word >> 16) * 0x85EBCA6Bu;
    word = (word ^ word >> 13) * 0xC2B2AE35u;
    return word ^ word >> 16;
  }

  Words first_, second_;
};

MYLIB_INLINE Vec uniform(Vec first, Vec second, Vec counter) {
  return Generator(first, second)(Generator::words(counter));
}

}  // namespace mylib
