// Cumulative sums along any axis, in either direction.
//
// Sums of float32 run in double, as eager's do, so that long scans lose nothing.
#include "columns.h"

namespace mylib {
namespace {

// Lane i receives lane i + By, or i - By, or zero.
template <int By, bool Reverse, size_t... Lane>
MYLIB_INLINE Doubles shifted(Doubles v, std::index_sequence<Lane...>) {
  typedef int64_t Indices __attribute__((vector_size(sizeof(Doubles))));
  constexpr auto from = [](int64_t lane) {
    const int64_t source = Reverse ? lane + By : lane - By;
    return source < 0 || source >= kHalfLanes ? kHalfLanes : source;
  };
#ifdef __clang__
  return __builtin_shufflevector(v, Doubles{}, from(Lane)...);
#else
  return __builtin_shuffle(v, Doubles{}, Indices{from(Lane)...});
#endif
}

template <bool Reverse, int By = 1>
MYLIB_INLINE Doubles scan_lanes(Doubles v) {
  if constexpr (By >= kHalfLanes) {
    return v;
  } else {
    return scan_lanes<Reverse, 2 * By>(
        v + shifted<By, Reverse>(v, std::make_index_sequence<kHalfLanes>{}));
  }
}

// The axis is the last: each vector is scanned within itself, and only one add links it to the
// next.
template <bool Reverse, class T>
void scan_row(const T* x, T* out, int64_t length) {
  Doubles carry = {};
  const int64_t vectors = ceil_div(length, kLanes);
  for (int64_t i = 0; i < vectors; ++i) {
    const int64_t at = (Reverse ? vectors - 1 - i : i) * kLanes;
    // Rows follow each other upwards in memory, whichever way each is scanned.
    __builtin_prefetch(x + std::min<int64_t>(length, 1 << 14) + i * kLanes, 0, 2);
    __builtin_prefetch(out + std::min<int64_t>(length, 1 << 14) + i * kLanes, 1, 2);
    Wide totals = Wide::of(load_vec(x + at, length - at));
    MYLIB_UNROLL
    for (int turn = 0; turn < 2; ++turn) {
      const int half = Reverse ? 1 - turn : turn;
      const Doubles own = scan_lanes<Reverse>(totals.halves[half]);
      totals.halves[half] = own + carry;
      carry += own[Reverse ? 0 : kHalfLanes - 1];
    }
    store_vec(out + at, totals.rounded(), length - at);
  }
}

at::Tensor scan(const at::Tensor& input, int64_t dim, bool reverse) {
  TORCH_CHECK(is_float(input.scalar_type()), "the input must be float32, bfloat16 or float16");
  dim = c10::maybe_wrap_dim(dim, input.dim());
  const at::Tensor x = input.contiguous();
  at::Tensor out = new_output(x.sizes(), x.scalar_type());
  if (x.numel() == 0) return out;
  const Extents size = Extents::of(x, dim);
  const int64_t length = size.length, inner = size.inner;

  with_float_type(x.scalar_type(), [&](auto type) {
    using T = decltype(type);
    const T* from = x.const_data_ptr<T>();
    T* to = out.data_ptr<T>();
    if (inner == 1) {
      return run_ranges(size.outer, length, [&](int64_t begin, int64_t end) {
        for (int64_t at = begin * length; at < end * length; at += length) {
          (reverse ? scan_row<true, T> : scan_row<false, T>)(from + at, to + at, length);
        }
      });
    }
    size.for_each_strip([&](int64_t item, int64_t col, int64_t width) {
      const int64_t at = item * length * inner + col;
      scan_strip(from + at, to + at, length, inner, width, reverse, nullptr,
                 [](Wide& total, Vec value, auto...) MYLIB_ALWAYS {
                   const Wide wide = Wide::of(value);
                   for (int i = 0; i < 2; ++i) total.halves[i] += wide.halves[i];
                 });
    });
  });
  return out;
}

}  // namespace
}  // namespace mylib

at::Tensor reverse_cumsum(const at::Tensor& x, int64_t dim) { return mylib::scan(x, dim, true); }

at::Tensor reverse_cumsum_backward(const at::Tensor& grad, int64_t dim, int64_t) {
  return mylib::scan(grad, dim, false);
}
