// RMS and layer norms over the last axis. Each row is read from memory once.
#include <cmath>
#include <optional>

#include "../common/matrix.h"
#include "../common/tasks.h"

namespace mylib {
namespace {

using Optional = std::optional<at::Tensor>;

// The mean of term(v) over a row. Four chains of sums hide latency and slow the growth of error.
template <class Term>
float mean_of(const float* row, int64_t width, const Term& term) {
  constexpr int64_t kChunk = 64 * kLanes;
  double total = 0;
  for (int64_t start = 0; start < width; start += kChunk) {
    const int64_t end = std::min(start + kChunk, width);
    Vec sums[4] = {Vec(0.f), Vec(0.f), Vec(0.f), Vec(0.f)};
    int64_t c = start;
    for (; c + 4 * kLanes <= end; c += 4 * kLanes) {
      MYLIB_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] = sums[i] + term(load_vec(row + c + i * kLanes));
    }
    for (; c < end; c += kLanes) {
      sums[0] = sums[0] + Vec::set(Vec(0.f), term(load_vec(row + c)), std::min(end - c, kLanes));
    }
    total += sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  return total / width;
}

// A weight or bias as floats, or `fallback` in every place.
void load_parameter(const Optional& tensor, float fallback, int64_t width, float* to) {
  if (!tensor) return std::fill(to, to + round_up(width, kLanes), fallback);
  TORCH_CHECK(tensor->dim() == 1 && tensor->size(0) == width && is_float(tensor->scalar_type()),
              "a weight or bias must hold ", width, " floats");
  copy_to_floats({tensor->const_data_ptr(), tensor->scalar_type(), 1, width, 0, tensor->stride(0)},
                 to, 0);
}

std::tuple<at::Tensor, at::Tensor> norm(const at::Tensor& x, const Optional& residual,
                                        const Optional& weight, const Optional& bias, double eps,
                                        bool centre) {
  TORCH_CHECK(x.dim() >= 1 && x.size(-1) > 0 && is_float(x.scalar_type()),
              "the input must be float32, bfloat16 or float16, with at least one feature");
  TORCH_CHECK(!residual || (residual->sizes() == x.sizes() && residual->dtype() == x.dtype()),
              "the residual must have the input's shape and dtype");
  const Rows input(x, true), addend(residual.value_or(x), true);
  const int64_t width = input.cols, padded = round_up(width, kLanes);
  at::Tensor out = new_output(x.sizes(), x.scalar_type());
  at::Tensor total = residual ? new_output(x.sizes(), x.scalar_type()) : at::Tensor();
  thread_local Scratch parameters;
  float *gain = parameters.get(2 * padded), *shift = gain + padded;
  load_parameter(weight, 1.f, width, gain);
  load_parameter(bias, -0.f, width, shift);

  with_float_type(x.scalar_type(), [&](auto type) {
    using T = decltype(type);
    T *const outputs = out.data_ptr<T>(), *const totals = residual ? total.data_ptr<T>() : nullptr;
    run_ranges(input.rows, 4 * width, [&](int64_t begin, int64_t end) {
      thread_local Scratch scratch;
      float* row = scratch.get(padded);
      for (int64_t r = begin; r < end; ++r) {
        const T* from = static_cast<const T*>(input.data) + r * input.row_stride;
        if (totals) {  // the norm sees the sum as it is stored, as in eager
          const T* other = static_cast<const T*>(addend.data) + r * addend.row_stride;
          for (int64_t c = 0; c < width; c += kLanes) {
            store_vec(totals + r * width + c,
                      load_vec(from + c, width - c) + load_vec(other + c, width - c), width - c);
          }
          from = totals + r * width;
        }
        for (int64_t c = 0; c < width; c += kLanes) {
          __builtin_prefetch(from + input.row_stride + c, 0, 3);
          __builtin_prefetch(outputs + r * width + c, 1, 3);
          store_vec(row + c, load_vec(from + c, width - c));
        }
        // A second, small mean takes out the rounding of the first, which a flat row would magnify.
        const Vec rough(centre ? mean_of(row, width, [](Vec v) { return v; }) : 0.f);
        const Vec rest(centre ? mean_of(row, width, [&](Vec v) { return v - rough; }) : 0.f);
        const auto centred = [&](Vec v) { return v - rough - rest; };
        const float variance = mean_of(row, width, [&](Vec v) { return centred(v) * centred(v); });
        const Vec inverse(1 / std::sqrt(variance + eps));
        for (int64_t c = 0; c < width; c += kLanes) {
          store_vec(
              outputs + r * width + c,
              fmadd(centred(load_vec(row + c)) * inverse, load_vec(gain + c), load_vec(shift + c)),
              width - c);
        }
      }
    });
  });
  return {out, total};
}

}  // namespace
}  // namespace mylib

at::Tensor rms_norm(const at::Tensor& x, const mylib::Optional& weight, double eps) {
  return std::get<0>(mylib::norm(x, {}, weight, {}, eps, false));
}

std::tuple<at::Tensor, at::Tensor> add_rms_norm(const at::Tensor& x, const at::Tensor& residual,
                                                const mylib::Optional& weight, double eps) {
  return mylib::norm(x, residual, weight, {}, eps, false);
}

at::Tensor layer_norm(const at::Tensor& x, const mylib::Optional& weight,
                      const mylib::Optional& bias, double eps) {
  return std::get<0>(mylib::norm(x, {}, weight, bias, eps, true));
}

std::tuple<at::Tensor, at::Tensor> add_layer_norm(const at::Tensor& x, const at::Tensor& residual,
                                                  const mylib::Optional& weight,
                                                  const mylib::Optional& bias, double eps) {
  return mylib::norm(x, residual, weight, bias, eps, true);
}
