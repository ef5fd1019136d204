// A mixture of experts: the entry points.
#include <ATen/ops/zeros_like.h>

#include "backward.h"
#include "forward.h"

at::Tensor experts(const at::Tensor& x, const at::Tensor& chosen, const at::Tensor& shares,
                   at::TensorList up, at::TensorList down, at::TensorList gate,
                   const mylib::Optional& up_bias, const mylib::Optional& down_bias,
                   std::string_view steps, std::string_view format, bool interleaved, bool drops) {
  const mylib::Layer layer(x, chosen, shares, up, down, gate, steps, format, interleaved, drops);
  return mylib::forward(layer, up_bias, down_bias, x.sizes());
}

mylib::Tensors<2> experts_saving(const at::Tensor& x, const at::Tensor& chosen,
                                 const at::Tensor& shares, at::TensorList up, at::TensorList down,
                                 at::TensorList gate, const mylib::Optional& up_bias,
                                 const mylib::Optional& down_bias, std::string_view steps,
                                 std::string_view format, bool interleaved, bool drops) {
  const mylib::Layer layer(x, chosen, shares, up, down, gate, steps, format, interleaved, drops);
  c10::SmallVector<int64_t, 4> shape(chosen.sizes());
  shape.push_back(layer.projected);
  const at::Tensor kept = mylib::new_output(shape, x.scalar_type());
  if (layer.routing.rows() < chosen.numel()) kept.zero_();
  return {mylib::forward(layer, up_bias, down_bias, x.sizes(), kept), kept};
}

mylib::Tensors<8> experts_backward(const at::Tensor& grad, const at::Tensor& x,
                                   const at::Tensor& chosen, const at::Tensor& shares,
                                   at::TensorList up, at::TensorList down, at::TensorList gate,
                                   const mylib::Optional& up_bias, const mylib::Optional& down_bias,
                                   std::string_view steps, std::string_view format,
                                   bool interleaved, bool drops, const mylib::Optional& kept,
                                   int64_t needs_grad) {
  using namespace mylib;
  TORCH_CHECK(format == "float", "only float experts have a backward kernel");
  const Layer layer(x, chosen, shares, up, down, gate, steps, format, interleaved, drops);
  const Needs needs(needs_grad);
  const auto gradient = [&](int parameter, const Optional& like) {
    return Gradient(like && needs[parameter], like.value_or(at::Tensor()), layer.routing);
  };
  Wanted wanted{needs[0], {}, gradient(4, down[0]), gradient(6, up_bias), gradient(7, down_bias)};
  if (!gate.empty()) wanted.first.push_back(gradient(5, gate[0]));
  wanted.first.push_back(gradient(3, up[0]));
  const auto [of_x, of_shares] =
      Backward(layer, grad, kept.value(), down_bias, steps, wanted).run(x.sizes());
  return {of_x,
          absent(),
          needs[2] ? of_shares.to(shares.scalar_type()) : absent(),
          wanted.first.back().result(),
          wanted.down.result(),
          gate.empty() ? absent() : wanted.first[0].result(),
          wanted.up_bias.result(),
          wanted.down_bias.result()};
}
