// glu, with its gradients.
#include <mylib/activations.h>

at::Tensor glu(const at::Tensor& gate, const at::Tensor& up, std::string_view activation) {
  using namespace mylib;
  return elementwise(Steps::parse(activated(activation, "x") + " * y"), {gate, up})[0];
}

mylib::Tensors<2> glu_backward(const at::Tensor& grad, const at::Tensor& gate, const at::Tensor& up,
                               std::string_view activation, int64_t needs_grad) {
  using namespace mylib;
  const Needs needs(needs_grad);
  const auto [of_gate, of_up] = gate_gradients(grad, gate, up, activation, needs[0], needs[1]);
  return {or_absent(of_gate), or_absent(of_up)};
}

MYLIB_BORROWS_RESOURCES
