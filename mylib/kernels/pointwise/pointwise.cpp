// glu, with its gradients.
#include <mylib/gating.h>
#include <mylib/gradients.h>

at::Tensor glu(const at::Tensor& gate, const at::Tensor& up, std::string_view activation) {
  using namespace mylib;
  check_input(gate);
  TORCH_CHECK(up.sizes() == gate.sizes() && up.dtype() == gate.dtype(),
              "`up` must have the gate's shape and dtype");
  const Activation function = activation_named(activation);
  const Rows gates(gate, true), ups(up, true);
  at::Tensor out = new_output(gate.sizes(), gate.scalar_type());
  constexpr int64_t kChunk = 1024;
  const int64_t chunks = ceil_div(gates.cols, kChunk);
  with_float_type(gate.scalar_type(), [&](auto type) {
    using T = decltype(type);
    T* const outputs = out.data_ptr<T>();
    run_ranges(gates.rows * chunks, 8 * std::min(gates.cols, kChunk),
               [&](int64_t begin, int64_t end) {
                 alignas(kCacheLine) float values[kChunk];
                 for (int64_t task = begin; task < end; ++task) {
                   const int64_t row = task / chunks, col = task % chunks * kChunk;
                   const int64_t width = std::min(kChunk, gates.cols - col);
                   copy_to_floats(gates.block(row, 1, col, width), values, kChunk);
                   activate(function, values, 1, width, kChunk);
                   const T* factors = static_cast<const T*>(ups.block(row, 1, col, width).data);
                   for (int64_t c = 0; c < width; c += kLanes) {
                     store_vec(outputs + row * gates.cols + col + c,
                               load_vec(values + c) * load_vec(factors + c, width - c), width - c);
                   }
                 }
               });
  });
  return out;
}

mylib::Tensors<2> glu_backward(const at::Tensor& grad, const at::Tensor& gate, const at::Tensor& up,
                               std::string_view activation, int64_t needs_grad) {
  using namespace mylib;
  const Needs needs(needs_grad);
  const auto [of_gate, of_up] =
      gate_gradients(grad, gate, up, activation_named(activation), needs[0], needs[1]);
  return {or_absent(of_gate), or_absent(of_up)};
}
