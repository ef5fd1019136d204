// The gradients of activation(gate) * up, for glu and gated_linear.
#pragma once

#include <mylib/math.h>
#include <mylib/matrix.h>
#include <mylib/tasks.h>

namespace mylib {

// Of the gate and of `up`. One that is not wanted is undefined.
inline std::pair<at::Tensor, at::Tensor> gate_gradients(const at::Tensor& grad,
                                                        const at::Tensor& gate,
                                                        const at::Tensor& up, Activation function,
                                                        bool of_gate, bool of_up) {
  for (const at::Tensor* other : {&gate, &up}) {
    TORCH_CHECK(other->sizes() == grad.sizes() && other->dtype() == grad.dtype() &&
                    is_float(grad.scalar_type()) && grad.dim() > 0,
                "the gradient and both factors must be floats of one shape and dtype");
  }
  const auto output = [&](bool wanted) {
    return wanted ? new_output(grad.sizes(), grad.scalar_type()) : at::Tensor();
  };
  const at::Tensor first = output(of_gate), second = output(of_up);
  const Rows grads(grad, true), gates(gate, true), ups(up, true);
  with_float_type(grad.scalar_type(), [&](auto type) {
    using T = decltype(type);
    T *const to_gate = of_gate ? first.data_ptr<T>() : nullptr, *const to_up =
                                                                    of_up ? second.data_ptr<T>()
                                                                          : nullptr;
    const int64_t width = grads.cols;
    run_ranges(grads.rows, 16 * width, [&](int64_t begin, int64_t end) {
      for (int64_t r = begin; r < end; ++r) {
        for (int64_t c = 0; c < width; c += kLanes) {
          const auto load = [&](const Matrix& m) {
            return load_vec(static_cast<const T*>(m.data) + r * m.row_stride + c, width - c);
          };
          const auto [value, slope] = with_slope(function, load(gates));
          const Vec upstream = load(grads);
          if (to_gate) store_vec(to_gate + r * width + c, upstream * load(ups) * slope, width - c);
          if (to_up) store_vec(to_up + r * width + c, upstream * value, width - c);
        }
      }
    });
  });
  return {first, second};
}

}  // namespace mylib
