// Snake and its gradient on the CPU.
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

using Vec = at::vec::Vectorized<float>;

template <class Function>
at::Tensor elementwise(const at::Tensor& first, const at::Tensor& second, Function function) {
  const at::Tensor a = first.contiguous(), b = second.contiguous();
  at::Tensor out = a.new_empty(a.sizes());
  at::parallel_for(0, a.numel(), 4096, [&](int64_t begin, int64_t end) {
    at::vec::map2(function, out.data_ptr<float>() + begin, a.const_data_ptr<float>() + begin,
                  b.const_data_ptr<float>() + begin, end - begin);
  });
  return out;
}

at::Tensor snake(const at::Tensor& x, double frequency) {
  return elementwise(x, x, [f = Vec(frequency)](Vec value, Vec) {
    const Vec sine = (f * value).sin();
    return value + sine * sine / f;
  });
}

// The gradients, the inputs, and `needs_grad` as bits. The output is ignored, so it is not passed.
at::Tensor snake_backward(const at::Tensor& grad, const at::Tensor& x, double frequency,
                          int64_t needs_grad) {
  return elementwise(grad, x, [f = Vec(2 * frequency)](Vec upstream, Vec value) {
    return upstream * (Vec(1) + (f * value).sin());
  });
}
