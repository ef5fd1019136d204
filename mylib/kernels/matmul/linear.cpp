// The product's ops. Those with a bias, an activation or a residual are instances of steps.
#include <mylib/activations.h>
#include <mylib/product.h>

namespace mylib {
namespace {

// Writes the text of steps, and collects their operands.
class Instance {
 public:
  // `value`, plus `addend` if there is one.
  std::string plus(std::string value, const Optional& addend) {
    if (!addend) return value;
    operands_.push_back(*addend);
    return value.append(" + a").append(std::to_string(operands_.size() - 1));
  }

  at::TensorList operands() const { return operands_; }

 private:
  c10::SmallVector<at::Tensor, 2> operands_;
};

at::Tensor layer(const at::Tensor& x, at::TensorList weight, std::string_view format,
                 const Optional& bias, std::string_view activation, const Optional& residual) {
  Instance steps;
  const std::string text = steps.plus(activated(activation, steps.plus("x", bias)), residual);
  return product(x, weight, Steps::parse(text), steps.operands(), format);
}

// With `keep`, both factors follow the result, for a backward pass.
auto gated(const at::Tensor& x, const at::Tensor& gate_weight, const at::Tensor& up_weight,
           const Optional& gate_bias, const Optional& up_bias, std::string_view activation,
           bool keep) {
  Instance steps;
  const std::string gate = steps.plus("x", gate_bias), up = steps.plus("y", up_bias);
  std::string text = activated(activation, gate) + " * (" + up + ")";
  if (keep) text += ", " + gate + ", " + up;
  Product product(x);
  const auto results =
      product.add({Weight::open("float", gate_weight), Weight::open("float", up_weight)},
                  Steps::parse(text), steps.operands());
  product.run();
  return results;
}

Steps with_one_result(std::string_view text) {
  const Steps steps = Steps::parse(text);
  TORCH_CHECK(steps.results() == 1, "the steps must have one result");
  return steps;
}

}  // namespace
}  // namespace mylib

at::Tensor linear_steps(const at::Tensor& x, at::TensorList weight, std::string_view steps,
                        at::TensorList operands, std::string_view format) {
  return mylib::product(x, weight, mylib::Steps::parse(steps), operands, format);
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
  product.run();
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
  product.run();
  return out;
}

at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const mylib::Optional& bias,
                  std::string_view activation, const mylib::Optional& residual) {
  return mylib::layer(x, weight, "float", bias, activation, residual);
}

at::Tensor int8_linear(const at::Tensor& x, const at::Tensor& weight, const mylib::Optional& scale,
                       const mylib::Optional& zero_point, const mylib::Optional& bias,
                       std::string_view activation, const mylib::Optional& residual) {
  TORCH_CHECK(scale || !zero_point, "a zero point needs a scale");
  c10::SmallVector<at::Tensor, 3> parts{weight};
  if (scale) parts.push_back(*scale);
  if (zero_point) parts.push_back(*zero_point);
  return mylib::layer(x, parts, "int8", bias, activation, residual);
}

mylib::Tensors<3> qkv_linear(const at::Tensor& x, const at::Tensor& q_weight,
                             const at::Tensor& k_weight, const at::Tensor& v_weight,
                             const mylib::Optional& q_bias, const mylib::Optional& k_bias,
                             const mylib::Optional& v_bias) {
  mylib::Instance q, k, v;
  const std::string steps[] = {q.plus("x", q_bias), k.plus("x", k_bias), v.plus("x", v_bias)};
  return qkv_linear_steps(x, q_weight, k_weight, v_weight, steps[0], steps[1], steps[2],
                          q.operands(), k.operands(), v.operands(), "float");
}

at::Tensor gated_linear(const at::Tensor& x, const at::Tensor& gate_weight,
                        const at::Tensor& up_weight, const mylib::Optional& gate_bias,
                        const mylib::Optional& up_bias, std::string_view activation) {
  return mylib::gated(x, gate_weight, up_weight, gate_bias, up_bias, activation, false)[0];
}

mylib::Tensors<3> gated_linear_saving(const at::Tensor& x, const at::Tensor& gate_weight,
                                      const at::Tensor& up_weight, const mylib::Optional& gate_bias,
                                      const mylib::Optional& up_bias, std::string_view activation) {
  const auto all = mylib::gated(x, gate_weight, up_weight, gate_bias, up_bias, activation, true);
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
  const auto product = [](const at::Tensor& left, const at::Tensor& right, const Optional& addend) {
    // With nothing to sum over, ATen gives the zeros.
    return left.size(-1) ? linear(left, right.t(), {}, "none", addend) : left.matmul(right);
  };
  const auto of_weight = [&](const at::Tensor& y) {
    return product(as_rows(y).t(), as_rows(x), {});
  };
  return {needs[0] ? product(up, up_weight, product(gate, gate_weight, {})) : absent(),
          needs[1] ? of_weight(gate) : absent(), needs[2] ? of_weight(up) : absent(),
          needs[3] ? as_rows(gate).sum(0) : absent(), needs[4] ? as_rows(up).sum(0) : absent()};
}
