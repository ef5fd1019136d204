// The product's ops, and both passes of a gated layer in training.
#include <mylib/activations.h>
#include <mylib/product.h>

namespace mylib {
namespace {

Steps with_one_result(std::string_view text) {
  const Steps steps = Steps::parse(text);
  TORCH_CHECK(steps.results() == 1, "the steps must have one result");
  return steps;
}

void run(const Product& product) {
  product.reads_in_place() ? launch(&Product::run, product) : product.run();
}

}  // namespace
}  // namespace mylib

at::Tensor linear_steps(const at::Tensor& x, at::TensorList weight, std::string_view steps,
                        at::TensorList operands, std::string_view format) {
  using namespace mylib;
  Product product(x, format);
  at::Tensor out = product.add({Weight::open(format, weight)}, with_one_result(steps), operands)[0];
  run(product);
  return out;
}

at::Tensor int8_linear_steps(const at::Tensor& x, at::TensorList weight, std::string_view steps,
                             at::TensorList operands, std::string_view format) {
  return linear_steps(x, weight, steps, operands, format);
}

at::Tensor gated_linear_steps(const at::Tensor& x, at::TensorList gate_weight,
                              at::TensorList up_weight, std::string_view steps,
                              at::TensorList operands, std::string_view format) {
  using namespace mylib;
  Product product(x, format);
  at::Tensor out = product.add({Weight::open(format, gate_weight), Weight::open(format, up_weight)},
                               with_one_result(steps), operands)[0];
  run(product);
  return out;
}

mylib::Tensors<3> qkv_linear_steps(const at::Tensor& x, at::TensorList q_weight,
                                   at::TensorList k_weight, at::TensorList v_weight,
                                   std::string_view q_steps, std::string_view k_steps,
                                   std::string_view v_steps, at::TensorList q_operands,
                                   at::TensorList k_operands, at::TensorList v_operands,
                                   std::string_view format) {
  using namespace mylib;
  Product product(x, format);
  const auto add = [&](at::TensorList weight, std::string_view steps, at::TensorList operands) {
    return product.add({Weight::open(format, weight)}, with_one_result(steps), operands)[0];
  };
  std::tuple out{add(q_weight, q_steps, q_operands), add(k_weight, k_steps, k_operands),
                 add(v_weight, v_steps, v_operands)};
  run(product);
  return out;
}

// Both factors follow the result.
mylib::Tensors<3> gated_linear_saving(const at::Tensor& x, const at::Tensor& gate_weight,
                                      const at::Tensor& up_weight, const mylib::Optional& gate_bias,
                                      const mylib::Optional& up_bias, std::string_view activation) {
  using namespace mylib;
  std::vector<at::Tensor> biases;
  const auto biased = [&](const std::string& value, const Optional& bias) {
    if (bias) biases.push_back(*bias);
    return bias ? value + " + a" + std::to_string(biases.size() - 1) : value;
  };
  const std::string gate = biased("x", gate_bias), up = biased("y", up_bias);
  const std::string text = activated(activation, gate) + " * (" + up + "), " + gate + ", " + up;
  Product product(x);
  const auto all =
      product.add({Weight::open("float", gate_weight), Weight::open("float", up_weight)},
                  Steps::parse(text), biases);
  product.run();
  return {all[0], all[1], all[2]};
}

mylib::Tensors<5> gated_linear_backward(const at::Tensor& grad, const at::Tensor& x,
                                        const at::Tensor& gate_weight, const at::Tensor& up_weight,
                                        const mylib::Optional&, const mylib::Optional&,
                                        std::string_view activation, const mylib::Optional& gates,
                                        const mylib::Optional& ups, int64_t needs_grad) {
  using namespace mylib;
  const Needs needs(needs_grad);
  const auto [gate, up] = gate_gradients(grad, gates.value(), ups.value(), activation, true, true);
  const auto product = [](const at::Tensor& left, const at::Tensor& right, at::TensorList addend) {
    // With nothing to sum over, ATen gives the zeros.
    if (left.size(-1) == 0) return left.matmul(right);
    return mylib::product(left, right.t(), Steps::parse(addend.empty() ? "x" : "x + a0"), addend);
  };
  const auto of_weight = [&](const at::Tensor& y) {
    return product(as_rows(y).t(), as_rows(x), {});
  };
  return {needs[0] ? product(up, up_weight, product(gate, gate_weight, {})) : absent(),
          needs[1] ? of_weight(gate) : absent(), needs[2] ? of_weight(up) : absent(),
          needs[3] ? as_rows(gate).sum(0) : absent(), needs[4] ? as_rows(up).sum(0) : absent()};
}

MYLIB_BORROWS_RESOURCES
