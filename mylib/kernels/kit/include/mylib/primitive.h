// One primitive's loop over a block. It needs no tensor, so its builds are quick.
#pragma once

#include <mylib/math.h>
#include <mylib/uniform.h>

#include <utility>

namespace mylib {

// Vectors in two nested loops. A stride of zero repeats a value.
struct Strided {
  float* data;
  int64_t outer, inner;
};

using Loop = void (*)(Strided out, const Strided* args, int64_t outer, int64_t inner);

template <int Arity, class Function>
MYLIB_INLINE void loop(const Function& function, Strided out, const Strided* given, int64_t outer,
                       int64_t inner) {
  [&]<size_t... I>(std::index_sequence<I...>) MYLIB_ALWAYS {
    const Strided args[] = {given[I]...};  // a store could otherwise change them
    // Most often the first argument is a run of vectors, and the others can stay in registers.
    if (out.inner == kLanes && ((args[I].inner == (I == 0 ? kLanes : 0)) && ...)) {
      for (int64_t o = 0; o < outer; ++o) {
        const Vec held[] = {load_vec(args[I].data + o * args[I].outer)...};
        const float* const from = args[0].data + o * args[0].outer;
        float* const to = out.data + o * out.outer;
#pragma GCC unroll 2
        for (int64_t i = 0; i < inner * kLanes; i += kLanes)
          store_vec(to + i, function((I == 0 ? load_vec(from + i) : held[I])...));
      }
      return;
    }
    for (int64_t o = 0; o < outer; ++o) {
      const float* from[] = {args[I].data + o * args[I].outer...};
      float* to = out.data + o * out.outer;
#pragma GCC unroll 2
      for (int64_t i = 0; i < inner; ++i, to += out.inner, ((from[I] += args[I].inner), ...))
        store_vec(to, function(load_vec(from[I])...));
    }
  }(std::make_index_sequence<Arity>());
}

}  // namespace mylib

#define MYLIB_EXPORT extern "C" __attribute__((visibility("default")))

#define MYLIB_PRIMITIVE(name, arity)                                                          \
  MYLIB_EXPORT __attribute__((flatten)) void mylib_primitive_##name(                          \
      Strided out, const Strided* args, int64_t outer, int64_t inner) {                       \
    loop<arity>([](auto... values) { return primitive_##name(values...); }, out, args, outer, \
                inner);                                                                       \
  }
