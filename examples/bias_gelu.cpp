// A kernel is a plain function over ATen types, named like its op. mylib registers it.
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

at::Tensor bias_gelu(const at::Tensor& x, const at::Tensor& bias, double scale) {
  using Vec = at::vec::Vectorized<float>;
  const at::Tensor input = x.contiguous(), shift = bias.contiguous();
  at::Tensor out = input.new_empty(input.sizes());
  const int64_t width = shift.numel();
  const auto function = [scale](Vec value, Vec offset) {
    const Vec h = value + offset;
    return Vec(0.5 * scale) * h * (Vec(1) + (h * Vec(M_SQRT1_2)).erf());
  };
  at::parallel_for(0, width ? x.numel() / width : 0, 16, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      at::vec::map2(function, out.data_ptr<float>() + row * width,
                    input.const_data_ptr<float>() + row * width, shift.const_data_ptr<float>(),
                    width);
    }
  });
  return out;
}
