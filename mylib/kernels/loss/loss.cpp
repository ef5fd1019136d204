// cross_entropy and linear_cross_entropy, with their gradients: argument checks, and what is saved.
#include <mylib/gradients.h>

#include "head.h"
#include "rows.h"

namespace mylib {
namespace {

int64_t checked_classes(const at::Tensor& x, const at::Tensor& weight, const Optional& bias) {
  TORCH_CHECK(weight.dim() == 2 && weight.size(0) > 0 &&
                  weight.size(1) == check_input(x).size(-1) && weight.dtype() == x.dtype(),
              "the weight must be a matrix with the input's dtype and width");
  TORCH_CHECK(
      !bias || (bias->dim() == 1 && bias->size(0) == weight.size(0) && bias->dtype() == x.dtype()),
      "the bias must have the input's dtype and one element for each class");
  return weight.size(0);
}

HeadGradients run_head(const at::Tensor& x, const at::Tensor& weight, const Optional& bias,
                       Labels& labels, const at::Tensor& grad, Needs needs) {
  HeadGradients sums =
      Head(x, weight, bias, labels).run(labels.factors(grad, 1), needs[0], needs[1], needs[3]);
  if (needs[0]) sums.x = sums.x.view(x.sizes());
  return sums;
}

at::Tensor scaled(const at::Tensor& given, float factor, at::ScalarType dtype) {
  TORCH_CHECK(given.scalar_type() == at::kFloat, "a saved gradient must be float32");
  const at::Tensor sums = given.contiguous();
  at::Tensor out = new_output(sums.sizes(), dtype);
  with_float_type(dtype, [&](auto type) {
    const float* from = sums.const_data_ptr<float>();
    auto* to = out.data_ptr<decltype(type)>();
    const int64_t count = sums.numel();
    run_ranges(ceil_div(count, kLanes), kLanes, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin * kLanes; at < end * kLanes; at += kLanes)
        store_vec(to + at, load_vec(from + at, count - at) * Vec(factor), count - at);
    });
  });
  return out;
}

}  // namespace
}  // namespace mylib

using mylib::Optional;
using mylib::Tensors;

Tensors<3> cross_entropy_saving_steps(const at::Tensor& logits, const at::Tensor& target,
                                      const Optional& class_weight, int64_t ignore_index,
                                      std::string_view reduction, double label_smoothing,
                                      std::string_view steps, at::TensorList operands, bool upcast,
                                      int64_t) {
  using namespace mylib;
  Labels labels(target, logits, check_input(logits).size(-1),
                {class_weight, ignore_index, reduction, label_smoothing, steps, operands, upcast},
                false);
  c10::SmallVector<int64_t, 5> shape(logits.sizes());
  shape.back() = 2;
  at::Tensor statistics = new_output(shape, at::kFloat);
  LogitRows(logits, labels).measure(statistics.data_ptr<float>());
  const auto [loss, divisor] = labels.result();
  return {loss, statistics, divisor};
}

at::Tensor cross_entropy_steps(const at::Tensor& logits, const at::Tensor& target,
                               const Optional& class_weight, int64_t ignore_index,
                               std::string_view reduction, double label_smoothing,
                               std::string_view steps, at::TensorList operands, bool upcast) {
  return std::get<0>(cross_entropy_saving_steps(logits, target, class_weight, ignore_index,
                                                reduction, label_smoothing, steps, operands, upcast,
                                                0));
}

Tensors<4> cross_entropy_backward_steps(const at::Tensor& grad, const at::Tensor& logits,
                                        const at::Tensor& target, const Optional& class_weight,
                                        int64_t ignore_index, std::string_view reduction,
                                        double label_smoothing, std::string_view steps,
                                        at::TensorList operands, bool upcast,
                                        const Optional& statistics, const Optional& divisor,
                                        int64_t) {
  using namespace mylib;
  Labels labels(target, logits, check_input(logits).size(-1),
                {class_weight, ignore_index, reduction, label_smoothing, steps, operands, upcast},
                true);
  const at::Tensor saved = statistics.value().contiguous();
  TORCH_CHECK(saved.numel() == 2 * labels.count, "there must be two statistics for each token");
  const std::vector<float> factors = labels.factors(grad, divisor.value().item<double>());
  at::Tensor out = new_output(logits.sizes(), logits.scalar_type());
  with_float_type(logits.scalar_type(), [&](auto type) {
    LogitRows(logits, labels)
        .differentiate(saved.const_data_ptr<float>(), factors.data(),
                       out.data_ptr<decltype(type)>());
  });
  return {out, absent(), absent(), absent()};
}

Tensors<5> linear_cross_entropy_saving_steps(const at::Tensor& x, const at::Tensor& weight,
                                             const at::Tensor& target, const Optional& bias,
                                             const Optional& class_weight, int64_t ignore_index,
                                             std::string_view reduction, double label_smoothing,
                                             std::string_view steps, at::TensorList operands,
                                             bool upcast, int64_t needs_grad) {
  using namespace mylib;
  Labels labels(target, x, checked_classes(x, weight, bias),
                {class_weight, ignore_index, reduction, label_smoothing, steps, operands, upcast},
                needs_grad != 0);
  const Needs now(labels.settings.per_token() ? 0 : needs_grad);
  const HeadGradients sums =
      run_head(x, weight, bias, labels, new_output({}, at::kFloat).fill_(1), now);
  const auto [loss, divisor] = labels.result();
  return {loss, divisor, or_absent(sums.x), or_absent(sums.weight), or_absent(sums.bias)};
}

at::Tensor linear_cross_entropy_steps(const at::Tensor& x, const at::Tensor& weight,
                                      const at::Tensor& target, const Optional& bias,
                                      const Optional& class_weight, int64_t ignore_index,
                                      std::string_view reduction, double label_smoothing,
                                      std::string_view steps, at::TensorList operands,
                                      bool upcast) {
  return std::get<0>(linear_cross_entropy_saving_steps(x, weight, target, bias, class_weight,
                                                       ignore_index, reduction, label_smoothing,
                                                       steps, operands, upcast, 0));
}

Tensors<6> linear_cross_entropy_backward_steps(
    const at::Tensor& grad, const at::Tensor& x, const at::Tensor& weight, const at::Tensor& target,
    const Optional& bias, const Optional& class_weight, int64_t ignore_index,
    std::string_view reduction, double label_smoothing, std::string_view steps,
    at::TensorList operands, bool upcast, const Optional& divisor, const Optional& of_x,
    const Optional& of_weight, const Optional& of_bias, int64_t needs_grad) {
  using namespace mylib;
  const Settings settings{class_weight, ignore_index, reduction, label_smoothing,
                          steps,        operands,     upcast};
  if (settings.per_token()) {
    Labels labels(target, x, checked_classes(x, weight, bias), settings, true);
    const HeadGradients sums = run_head(x, weight, bias, labels, grad, Needs(needs_grad));
    const auto rounded = [&](const at::Tensor& y) {
      return y.defined() ? y.to(x.scalar_type()) : absent();
    };
    return {rounded(sums.x), rounded(sums.weight), absent(), rounded(sums.bias), absent(),
            absent()};
  }
  const double total = divisor.value().item<double>();
  const auto finished = [&](const Optional& sums) {
    return sums ? scaled(*sums, total ? grad.item<double>() / total : 0, x.scalar_type())
                : absent();
  };
  return {finished(of_x), finished(of_weight), absent(), finished(of_bias), absent(), absent()};
}
