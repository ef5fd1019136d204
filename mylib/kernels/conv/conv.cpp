// Convolutions along one or two axes, and their gradients.
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>

#include "mean.h"
#include "pooling.h"
#include "transposed.h"
#include "weight_gradient.h"

namespace mylib {
namespace {

// One number stands for all axes.
int64_t number_for(at::IntArrayRef values, int64_t axis, size_t axes) {
  TORCH_CHECK(values.size() == 1 || values.size() == axes, "expected a number for each axis");
  return values[values.size() == 1 ? 0 : axis];
}

// `padding` may also have two for each, before and after.
Axis axis_of(const at::Tensor& x, at::IntArrayRef weight, int64_t axis, at::IntArrayRef stride,
             at::IntArrayRef padding, at::IntArrayRef dilation) {
  if (axis < 0) return {};
  const size_t axes = x.dim() - 2;
  const auto own = [&](at::IntArrayRef values) { return number_for(values, axis, axes); };
  const bool is_pairs = padding.size() == 2 * axes;
  Axis found{x.size(2 + axis), weight[2 + axis], own(stride), own(dilation),
             is_pairs ? padding[2 * axis] : own(padding)};
  const int64_t after = is_pairs ? padding[2 * axis + 1] : found.before;
  const int64_t room = found.before + found.size + after - found.span();
  TORCH_CHECK(std::min({found.size, found.taps, found.stride, found.dilation}) > 0 &&
                  std::min({found.before, after, room}) >= 0,
              "the window does not fit the padded input");
  found.outputs = room / found.stride + 1;
  return found;
}

// The axes of a call, once its tensors are known to fit.
std::pair<Axis, Axis> axes_of(const at::Tensor& x, at::IntArrayRef weight, at::IntArrayRef stride,
                              at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups) {
  TORCH_CHECK(
      (x.dim() == 3 || x.dim() == 4) && weight.size() == x.dim() && is_float(x.scalar_type()),
      "the input must hold floats, and it and the weight must have three axes or four");
  TORCH_CHECK(std::min({groups, weight[0], weight[1]}) > 0 && weight[0] % groups == 0 &&
                  weight[1] * groups == x.size(1),
              "the weight's channels do not fit the input's and the groups");
  return {axis_of(x, weight, x.dim() - 4, stride, padding, dilation),
          axis_of(x, weight, x.dim() - 3, stride, padding, dilation)};
}

Sizes shape_of(const at::Tensor& x, int64_t channels, const Axis& rows, const Axis& cols) {
  return sizes_like(x, x.size(0), channels, rows.outputs, cols.outputs);
}

const at::Tensor& like(const at::Tensor& x, const at::Tensor& other) {
  TORCH_CHECK(other.scalar_type() == x.scalar_type() && other.dim() == x.dim(),
              "the tensors of a convolution must have the same dtype and number of axes");
  return other;
}

void check_gradient(const at::Tensor& grad, at::IntArrayRef shape) {
  TORCH_CHECK(grad.sizes() == shape, "the gradient must have the shape ", shape);
}

}  // namespace
}  // namespace mylib

at::Tensor conv(const at::Tensor& x, const at::Tensor& weight, const mylib::Optional& bias,
                at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
                int64_t groups, at::TensorList norm, double eps, std::string_view steps,
                at::TensorList operands) {
  using namespace mylib;
  const auto [rows, cols] = axes_of(x, like(x, weight).sizes(), stride, padding, dilation, groups);
  Result result(shape_of(x, weight.size(0), rows, cols), x.scalar_type(), steps, operands);
  result.normalise(bias, norm, eps);
  if (x.size(0) > 0) {
    const Image image(x);
    convolve({image, rows, cols, x.size(0), groups, weight.size(1), weight.size(0) / groups},
             Filter(weight), result);
  }
  return result.tensor();
}

at::Tensor conv_frozen_weight(const at::Tensor& weight) { return mylib::Frozen::copy_of(weight); }

at::Tensor conv_pooled(const at::Tensor& x, const at::Tensor& weight, const mylib::Optional& bias,
                       at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
                       int64_t groups, std::string_view pool, at::IntArrayRef pool_window,
                       at::IntArrayRef pool_stride, at::IntArrayRef pool_padding,
                       at::TensorList norm, double eps, std::string_view steps,
                       at::TensorList operands) {
  using namespace mylib;
  TORCH_CHECK(x.dim() == 4 && operands.empty(),
              "pooling takes an image, and steps without operands");
  const auto [rows, cols] = axes_of(x, like(x, weight).sizes(), stride, padding, dilation, groups);
  const auto pooling = [&](int64_t axis, int64_t size) {
    const auto own = [&](at::IntArrayRef values) { return number_for(values, axis, 2); };
    Axis found{size, own(pool_window), own(pool_stride), 1, own(pool_padding)};
    const int64_t room = size + 2 * found.before - found.taps;
    TORCH_CHECK(found.stride > 0 && std::min(room, found.before) >= 0 && found.taps > 0 &&
                    2 * found.before <= found.taps,
                "the pooling's window does not fit");
    found.outputs = room / found.stride + 1;
    return found;
  };
  const Axis down = pooling(0, rows.outputs), across = pooling(1, cols.outputs);
  Result sums({0, weight.size(0), 1, 1}, x.scalar_type(), steps, {});
  sums.normalise(bias, norm, eps);
  const Result result(shape_of(x, weight.size(0), down, across), sums.tensor().scalar_type(), "x",
                      {});
  if (x.size(0) > 0) {
    const Image image(x);
    const Convolution conv{
        image, rows, cols, x.size(0), groups, weight.size(1), weight.size(0) / groups};
    PooledConvolution(conv, Filter(weight), sums, down, across, pool == "max").run(result);
  }
  return result.tensor();
}

at::Tensor conv_pointwise(const at::Tensor& x, const at::Tensor& weight,
                          const mylib::Optional& bias, const mylib::Optional& gate, bool mean,
                          at::TensorList norm, double eps, std::string_view steps,
                          at::TensorList operands) {
  using namespace mylib;
  auto [rows, cols] = axes_of(x, like(x, weight).sizes(), {1}, {0}, {1}, 1);
  TORCH_CHECK(rows.taps * cols.taps == 1, "the window must be one pixel");
  if (mean) rows = cols = {};
  Result result(shape_of(x, weight.size(0), rows, cols), x.scalar_type(), steps, operands);
  result.normalise(bias, norm, eps);
  if (x.size(0) == 0) return result.tensor();
  const at::Tensor source = mean ? mean_over_pixels(x) : x;
  const Image image(source);
  Convolution conv{image, rows, cols, x.size(0), 1, weight.size(1), weight.size(0)};
  std::vector<float> factors;
  if (gate) {
    TORCH_CHECK(
        like(x, *gate).sizes() == at::IntArrayRef(sizes_like(x, x.size(0), x.size(1), 1, 1)),
        "the gate must have a factor for each channel of each image");
    factors.resize(x.size(0) * Block::stride_for(x.size(1)));
    conv.gate = {factors.data(), Block::stride_for(x.size(1))};
    conv.gate.load({gate->const_data_ptr(), gate->scalar_type(), x.size(0), x.size(1),
                    gate->stride(0), gate->stride(1)});
  }
  convolve(conv, Filter(weight), result);
  return result.tensor();
}

at::Tensor conv_transposed(const at::Tensor& x, const at::Tensor& weight,
                           const mylib::Optional& bias, at::IntArrayRef stride,
                           at::IntArrayRef padding, at::IntArrayRef output_padding,
                           at::IntArrayRef dilation, at::TensorList norm, double eps,
                           std::string_view steps, at::TensorList operands) {
  using namespace mylib;
  TORCH_CHECK((x.dim() == 3 || x.dim() == 4) && is_float(x.scalar_type()) &&
                  like(x, weight).size(0) == x.size(1) && weight.numel() > 0,
              "the input must hold floats on three axes or four, and have the weight's channels");
  const auto axis_at = [&](int64_t axis) -> Axis {
    if (axis < 0) return {};
    const auto own = [&](at::IntArrayRef values) { return number_for(values, axis, x.dim() - 2); };
    Axis found{
        0, weight.size(2 + axis), own(stride), own(dilation), own(padding), x.size(2 + axis)};
    found.size = found.span(found.outputs) - 2 * found.before + own(output_padding);
    TORCH_CHECK(std::min({found.size, found.outputs, found.stride, found.dilation}) > 0 &&
                    std::min(found.before, own(output_padding)) >= 0,
                "the padding leaves no result");
    return found;
  };
  const Axis rows = axis_at(x.dim() - 4), cols = axis_at(x.dim() - 3);
  Result result(sizes_like(x, x.size(0), weight.size(1), rows.size, cols.size), x.scalar_type(),
                steps, operands);
  result.normalise(bias, norm, eps);
  TransposedConvolution(x, weight, rows, cols).run(result, [&] {
    return at::convolution(x, weight, {}, stride, padding, dilation, true, output_padding, 1);
  });
  return result.tensor();
}

at::Tensor conv_input_gradient(const at::Tensor& grad, const at::Tensor& x,
                               const at::Tensor& weight, at::IntArrayRef stride,
                               at::IntArrayRef padding, at::IntArrayRef dilation) {
  using namespace mylib;
  const auto [rows, cols] = axes_of(x, like(x, weight).sizes(), stride, padding, dilation, 1);
  check_gradient(like(x, grad), shape_of(x, weight.size(0), rows, cols));
  const Result result(x.sizes(), x.scalar_type(), "x", {});
  TransposedConvolution(grad, weight, rows, cols).run(result, [&] {
    return std::get<0>(at::convolution_backward(grad, x, weight, {}, stride, padding, dilation,
                                                false, {0}, 1, {true, false, false}));
  });
  return result.tensor();
}

at::Tensor conv_weight_gradient(const at::Tensor& grad, const at::Tensor& x, at::IntArrayRef taps,
                                at::IntArrayRef stride, at::IntArrayRef padding,
                                at::IntArrayRef dilation) {
  using namespace mylib;
  Sizes weight{like(x, grad).size(1), x.size(1)};
  weight.append(taps.begin(), taps.end());
  const auto [rows, cols] = axes_of(x, weight, stride, padding, dilation, 1);
  check_gradient(grad, shape_of(x, weight[0], rows, cols));
  const Image image(x);
  return WeightGradient({image, rows, cols, x.size(0), 1, weight[1], weight[0]}, grad).run();
}
