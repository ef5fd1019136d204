// RMS and layer norms over the last axis, with their gradients. Each row is read from memory once.
#include <mylib/gradients.h>
#include <mylib/matrix.h>
#include <mylib/tasks.h>

#include <cmath>
#include <vector>

namespace mylib {
namespace {

// The mean of term(column) over a row. Four chains of sums hide latency and slow the growth of
// error.
template <class Term>
float mean_of(int64_t width, const Term& term) {
  constexpr int64_t kChunk = 64 * kLanes;
  double total = 0;
  for (int64_t start = 0; start < width; start += kChunk) {
    const int64_t end = std::min(start + kChunk, width);
    Vec sums[4] = {Vec(0.f), Vec(0.f), Vec(0.f), Vec(0.f)};
    int64_t c = start;
    for (; c + 4 * kLanes <= end; c += 4 * kLanes) {
      MYLIB_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] = sums[i] + term(c + i * kLanes);
    }
    for (; c < end; c += kLanes) {
      sums[0] = sums[0] + Vec::set(Vec(0.f), term(c), std::min(end - c, kLanes));
    }
    total += sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  return total / width;
}

// A row of floats with no mean, if it is centred, and a mean square of one.
struct Standard {
  const float* row;
  Vec rough{0.f}, rest{0.f}, inverse;

  Standard(const float* row, int64_t width, double eps, bool centre) : row(row) {
    // A second, small mean takes out the rounding of the first, which a flat row would magnify.
    if (centre) rough = mean_of(width, [&](int64_t c) { return centred(c); });
    if (centre) rest = mean_of(width, [&](int64_t c) { return centred(c); });
    const float variance = mean_of(width, [&](int64_t c) { return centred(c) * centred(c); });
    inverse = 1 / std::sqrt(variance + eps);
  }

  MYLIB_INLINE Vec centred(int64_t c) const { return load_vec(row + c) - rough - rest; }
  MYLIB_INLINE Vec operator()(int64_t c) const { return centred(c) * inverse; }
};

// A weight or bias as floats, or `fallback` in every place.
void load_parameter(const Optional& tensor, float fallback, int64_t width, float* to) {
  if (!tensor) return std::fill(to, to + round_up(width, kLanes), fallback);
  TORCH_CHECK(tensor->dim() == 1 && tensor->size(0) == width && is_float(tensor->scalar_type()),
              "a weight or bias must hold ", width, " floats");
  copy_to_floats({tensor->const_data_ptr(), tensor->scalar_type(), 1, width, 0, tensor->stride(0)},
                 to, 0);
}

Tensors<2> norm(const at::Tensor& x, const Optional& residual, const Optional& weight,
                const Optional& bias, double eps, bool centre) {
  check_input(x);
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
        const Standard unit(row, width, eps, centre);
        for (int64_t c = 0; c < width; c += kLanes) {
          store_vec(outputs + r * width + c,
                    fmadd(unit(c), load_vec(gain + c), load_vec(shift + c)), width - c);
        }
      }
    });
  });
  return {out, total};
}

// For the input, a residual that was added to it, the weight and the bias, as `needs` numbers them.
Tensors<4> norm_backward(const at::Tensor& grad, const Optional& grad_total, const at::Tensor& x,
                         const Optional& weight, const Optional& bias, double eps, bool centre,
                         Needs needs) {
  check_input(x);
  for (const at::Tensor& given : {grad, grad_total.value_or(grad)}) {
    TORCH_CHECK(given.sizes() == x.sizes() && given.dtype() == x.dtype(),
                "a gradient must have the input's shape and dtype");
  }
  const Rows input(x), upstream(grad), skip(grad_total.value_or(grad));
  const int64_t width = input.cols, padded = round_up(width, kLanes);
  at::Tensor whole[2];
  for (int i = 0; i < 2; ++i)
    whole[i] = needs[i] ? new_output(x.sizes(), x.scalar_type()) : absent();
  std::vector<float> gain(padded);
  load_parameter(weight, 1.f, width, gain.data());

  // Each task sums the weight's and the bias's gradients in floats, a few rows at a time.
  constexpr int64_t kRowsPerSum = 16;
  const int64_t threads = threads_for(8 * x.numel());
  const int64_t tasks = std::min(input.rows, 4 * threads - 3);
  const at::Tensor totals = new_output({tasks, 2, padded}, at::kDouble).zero_();
  run_tasks(tasks, threads, [&](int64_t task) {
    thread_local Scratch scratch;
    float *row = scratch.get(5 * padded), *scaled = row + padded, *result = scaled + padded;
    float* sums = result + padded;
    double* total = totals.data_ptr<double>() + task * 2 * padded;
    std::fill_n(sums, 2 * padded, 0.f);
    const int64_t end = input.rows * (task + 1) / tasks;
    for (int64_t r = input.rows * task / tasks; r < end; ++r) {
      copy_to_floats(input.block(r, 1, 0, width), row, 0);
      copy_to_floats(upstream.block(r, 1, 0, width), scaled, 0);
      const Standard unit(row, width, eps, centre);
      for (int64_t c = 0; c < width; c += kLanes) {
        const Vec given = load_vec(scaled + c);
        store_vec(sums + c, fmadd(given, unit(c), load_vec(sums + c)));
        store_vec(sums + padded + c, given + load_vec(sums + padded + c));
        store_vec(scaled + c, given * load_vec(gain.data() + c));
      }
      const Vec along(mean_of(width, [&](int64_t c) { return load_vec(scaled + c) * unit(c); }));
      const Vec mean(centre ? mean_of(width, [&](int64_t c) { return load_vec(scaled + c); }) : 0);
      if (grad_total) copy_to_floats(skip.block(r, 1, 0, width), result, 0);
      for (int64_t c = 0; c < width; c += kLanes) {
        const Vec own = (load_vec(scaled + c) - mean - unit(c) * along) * unit.inverse;
        store_vec(result + c, grad_total ? own + load_vec(result + c) : own);
      }
      for (int i = 0; i < 2; ++i) {
        if (needs[i]) store_floats(result, 0, Rows(whole[i]).block(r, 1, 0, width));
      }
      if (r + 1 == end || r % kRowsPerSum == 0) {
        for (int64_t c = 0; c < 2 * padded; ++c) total[c] += std::exchange(sums[c], 0.f);
      }
    }
  });
  const auto summed = [&](int which, const Optional& like) {
    if (!needs[2 + which]) return absent();
    return totals.select(1, which).narrow(1, 0, width).sum(0).to(like.value().scalar_type());
  };
  return {whole[0], whole[1], summed(0, weight), summed(1, bias)};
}

// The same numbering, for an op with no residual.
Needs without_residual(int64_t needs_grad) { return (needs_grad & 1) | (needs_grad >> 1 << 2); }

}  // namespace
}  // namespace mylib

at::Tensor rms_norm(const at::Tensor& x, const mylib::Optional& weight, double eps) {
  return std::get<0>(mylib::norm(x, {}, weight, {}, eps, false));
}

mylib::Tensors<2> add_rms_norm(const at::Tensor& x, const at::Tensor& residual,
                               const mylib::Optional& weight, double eps) {
  return mylib::norm(x, residual, weight, {}, eps, false);
}

at::Tensor layer_norm(const at::Tensor& x, const mylib::Optional& weight,
                      const mylib::Optional& bias, double eps) {
  return std::get<0>(mylib::norm(x, {}, weight, bias, eps, true));
}

mylib::Tensors<2> add_layer_norm(const at::Tensor& x, const at::Tensor& residual,
                                 const mylib::Optional& weight, const mylib::Optional& bias,
                                 double eps) {
  return mylib::norm(x, residual, weight, bias, eps, true);
}

mylib::Tensors<2> rms_norm_backward(const at::Tensor& grad, const at::Tensor& x,
                                    const mylib::Optional& weight, double eps, int64_t needs_grad) {
  const auto [of_x, _, of_weight, of_bias] = mylib::norm_backward(
      grad, {}, x, weight, {}, eps, false, mylib::without_residual(needs_grad));
  return {of_x, of_weight};
}

mylib::Tensors<3> add_rms_norm_backward(const at::Tensor& grad, const at::Tensor& grad_total,
                                        const mylib::Optional& weight, double eps,
                                        const at::Tensor& total, int64_t needs_grad) {
  const auto [of_x, of_residual, of_weight, _] =
      mylib::norm_backward(grad, grad_total, total, weight, {}, eps, false, needs_grad);
  return {of_x, of_residual, of_weight};
}

mylib::Tensors<3> layer_norm_backward(const at::Tensor& grad, const at::Tensor& x,
                                      const mylib::Optional& weight, const mylib::Optional& bias,
                                      double eps, int64_t needs_grad) {
  const auto [of_x, _, of_weight, of_bias] = mylib::norm_backward(
      grad, {}, x, weight, bias, eps, true, mylib::without_residual(needs_grad));
  return {of_x, of_weight, of_bias};
}

mylib::Tensors<4> add_layer_norm_backward(const at::Tensor& grad, const at::Tensor& grad_total,
                                          const mylib::Optional& weight,
                                          const mylib::Optional& bias, double eps,
                                          const at::Tensor& total, int64_t needs_grad) {
  return mylib::norm_backward(grad, grad_total, total, weight, bias, eps, true, needs_grad);
}

MYLIB_BORROWS_RESOURCES
