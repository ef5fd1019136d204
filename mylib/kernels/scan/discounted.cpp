// Discounted cumulative sums. They run in double, so that a long horizon loses nothing.
#include <optional>

#include "columns.h"

namespace mylib {
namespace {

// One discount for all steps, which is not zero.
struct Uniform {
  static constexpr bool kVaries = false;
  double factor;

  double at(int64_t, int64_t, int64_t) const { return factor; }
  MYLIB_INLINE Vec step(Wide& carry, Vec value, Vec) const {
    const Wide wide = Wide::of(value);
    for (int i = 0; i < 2; ++i) carry.halves[i] = carry.halves[i] * factor + wide.halves[i];
    return carry.rounded();
  }
};

// Discounts as [outer, length, inner]. The axis that vectors are loaded along has a stride of 0 or
// 1.
struct Varying {
  static constexpr bool kVaries = true;
  const float* data;
  int64_t strides[3];

  const float* place(int64_t item, int64_t step, int64_t col) const {
    return data + item * strides[0] + step * strides[1] + col * strides[2];
  }
  double at(int64_t item, int64_t step, int64_t col) const { return *place(item, step, col); }
  MYLIB_INLINE Vec load(int axis, const float* from, int64_t count) const {
    return strides[axis] ? load_vec(from, count) : Vec(*from);
  }
  MYLIB_INLINE Vec step(Wide& carry, Vec value, Vec discounts) const {
    const Wide wide = Wide::of(value), factors = Wide::of(discounts);
    MYLIB_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Doubles kept = factors.halves[i] == 0 ? Doubles{} : carry.halves[i];
      carry.halves[i] = kept * factors.halves[i] + wide.halves[i];
    }
    return carry.rounded();
  }
};

template <class T, class Discount>
struct Scan {
  const T* x;
  T* out;
  const double* initial;  // [outer, inner], or null
  Discount discount;
  Extents size;
  bool reverse;

  void run() const {
    if (size.inner > 1) return size.for_each_strip([&](auto... strip) { columns(strip...); });
    run_ranges(ceil_div(size.outer, kLanes), kLanes * size.length, [&](int64_t begin, int64_t end) {
      for (int64_t top = begin * kLanes; top < end * kLanes; top += kLanes) rows(top);
    });
  }

  void columns(int64_t item, int64_t first, int64_t width) const {
    const int64_t at = item * size.length * size.inner + first,
                  ahead = reverse ? -kStripRows : kStripRows;
    const auto advance = [=, own = discount](Wide& carry, Vec value, int64_t step, int64_t col,
                                             int64_t count) MYLIB_ALWAYS {
      Vec discounts(0.f);
      if constexpr (Discount::kVaries) {
        __builtin_prefetch(own.place(item, step + ahead, first + col), 0, 2);
        discounts = own.load(2, own.place(item, step, first + col), count);
      }
      own.step(carry, value, discounts);
    };
    scan_strip(x + at, out + at, size.length, size.inner, width, reverse,
               initial ? initial + item * size.inner + first : nullptr, advance);
  }

  // Along the last axis, squares are transposed so that each lane owns one row.
  void rows(int64_t top) const {
    const int64_t count = std::min(kLanes, size.outer - top);
    const int64_t squared = count == kLanes ? size.length / kLanes * kLanes : 0;
    double carries[kLanes] = {};
    if (initial) std::copy_n(initial + top, count, carries);
    if (!reverse) squares<false>(top, squared, carries);
    for (int64_t item = top; item < top + count; ++item) {
      double carry = carries[item - top];
      for (int64_t i = squared; i < size.length; ++i) {
        const int64_t step = reverse ? size.length - 1 - i + squared : i;
        const double factor = discount.at(item, step, 0);
        carry = float(x[item * size.length + step]) + (factor == 0 ? 0 : factor * carry);
        out[item * size.length + step] = float(carry);
      }
      carries[item - top] = carry;
    }
    if (reverse) squares<true>(top, squared, carries);
  }

  template <bool Reverse>
  void squares(int64_t top, int64_t steps, double* carries) const {
    const Discount own = discount;
    const int64_t length = size.length, ahead = std::min<int64_t>(length, 1 << 12) * kLanes;
    const T* const from = x + top * length;
    T* const to = out + top * length;
    Wide carry;
    std::memcpy(&carry, carries, sizeof(carry));
    for (int64_t done = 0; done < steps; done += kLanes) {
      const int64_t first = Reverse ? steps - kLanes - done : done;
      // The next rows are fetched in the order of memory, which the hardware then follows.
      for (int64_t i = 0; i < kLanes * kLanes; i += kCacheLine / sizeof(T)) {
        __builtin_prefetch(from + ahead + done * kLanes + i, 0, 2);
        __builtin_prefetch(to + ahead + done * kLanes + i, 1, 2);
      }
      Register values[kLanes], discounts[kLanes];
      if constexpr (Discount::kVaries) {
        MYLIB_UNROLL
        for (int r = 0; r < kLanes; ++r)
          discounts[r] = own.load(1, own.place(top + r, first, 0), kLanes);
        transpose(discounts);
      }
      MYLIB_UNROLL
      for (int r = 0; r < kLanes; ++r) values[r] = load_vec(from + r * length + first);
      transpose(values);
      MYLIB_UNROLL
      for (int turn = 0; turn < kLanes; ++turn) {
        const int i = Reverse ? kLanes - 1 - turn : turn;
        values[i] = own.step(carry, values[i], discounts[i]);
      }
      transpose(values);
      MYLIB_UNROLL
      for (int r = 0; r < kLanes; ++r) store_vec(to + r * length + first, values[r]);
    }
    std::memcpy(carries, &carry, sizeof(carry));
  }
};

}  // namespace
}  // namespace mylib

at::Tensor discounted_cumsum(const at::Tensor& input, const at::Tensor& discount, int64_t dim,
                             const std::optional<at::Tensor>& initial, bool reverse) {
  using namespace mylib;
  TORCH_CHECK(is_float(input.scalar_type()) && input.dim() > 0,
              "the input must be float32, bfloat16 or float16, with at least one axis");
  dim = c10::maybe_wrap_dim(dim, input.dim());
  const at::Tensor x = input.contiguous();
  at::Tensor out = new_output(x.sizes(), x.scalar_type());
  if (x.numel() == 0) return out;
  const Extents size = Extents::of(x, dim);
  const at::Tensor start =
      initial ? initial->to(at::kDouble).expand(x.select(dim, 0).sizes()).contiguous()
              : at::Tensor();

  const auto scan = [&](auto discounts) {
    with_float_type(x.scalar_type(), [&](auto type) {
      using T = decltype(type);
      const double* carries = initial ? start.const_data_ptr<double>() : nullptr;
      Scan<T, decltype(discounts)>{
          x.const_data_ptr<T>(), out.data_ptr<T>(), carries, discounts, size, reverse}
          .run();
    });
  };
  if (const double only = discount.numel() == 1 ? discount.item<double>() : 0) {
    scan(Uniform{only});
    return out;
  }
  at::Tensor all =
      discount.to(at::kFloat).expand(x.sizes()).reshape({size.outer, size.length, size.inner});
  if (all.stride(size.inner > 1 ? 2 : 1) > 1) all = all.contiguous();
  scan(Varying{all.const_data_ptr<float>(), {all.stride(0), all.stride(1), all.stride(2)}});
  return out;
}
