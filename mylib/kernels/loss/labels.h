// The labels and settings of a cross entropy, and each token's loss from its row's statistics.
#pragma once

#include <mylib/math.h>
#include <mylib/matrix.h>

#include <cmath>
#include <numeric>
#include <optional>
#include <vector>

#include "logit_steps.h"

namespace mylib {

// Of the logits z of one token, or of a part of them.
struct Statistics {
  float peak = std::numeric_limits<float>::lowest();
  double total = 0;  // of exp(z - peak)
  double below = 0;  // of class weight * (peak - z), where the labels are smoothed
  double weight = 0;

  void merge(const Statistics& other) {
    const float higher = std::max(peak, other.peak);
    const auto raised = [&](const Statistics& part) {
      return part.weight ? part.below + part.weight * (double(higher) - part.peak) : part.below;
    };
    *this = {higher, total * std::exp(peak - higher) + other.total * std::exp(other.peak - higher),
             raised(*this) + raised(other), weight + other.weight};
  }
};

struct Settings {
  const std::optional<at::Tensor>& class_weight;
  int64_t ignore_index;
  std::string_view reduction;
  double smoothing;
  std::string_view steps;
  at::TensorList operands;
  bool upcast;

  bool per_token() const { return reduction == "none"; }
};

class Labels {
 public:
  Labels(const at::Tensor& target, const at::Tensor& input, int64_t classes,
         const Settings& settings, bool differentiates)
      : settings(settings),
        classes(classes),
        count(target.numel()),
        steps(settings.steps, settings.operands, differentiates),
        target_(target.contiguous()),
        dtype_(settings.upcast ? at::kFloat : input.scalar_type()),
        weights_(round_up(classes, kLanes), 1.f),
        losses_(count) {
    TORCH_CHECK(target.scalar_type() == at::kLong &&
                    target.sizes() == input.sizes().slice(0, input.dim() - 1),
                "the target must hold one int64 class index for each row");
    labels_ = target_.const_data_ptr<int64_t>();
    for (int64_t token = 0; token < count; ++token) {
      TORCH_CHECK_INDEX(!counts(token) || (labels_[token] >= 0 && labels_[token] < classes),
                        "Target ", labels_[token], " is out of bounds.");
    }
    if (const auto& given = settings.class_weight) {
      TORCH_CHECK(given->dim() == 1 && given->size(0) == classes && is_float(given->scalar_type()),
                  "the class weights must be ", classes, " floats");
      copy_to_floats(Matrix::of(given->unsqueeze(0)), weights_.data(), 0);
    }
    everyone_ = settings.smoothing ? weight_of(0, classes) : 0;
  }

  bool counts(int64_t token) const { return labels_[token] != settings.ignore_index; }
  // Negative if the token is ignored.
  int64_t label(int64_t token) const { return counts(token) ? labels_[token] : -1; }
  const float* weights() const { return weights_.data(); }
  double weight_of(int64_t first, int64_t count) const {
    return std::accumulate(weights() + first, weights() + first + count, 0.0);
  }

  // A token's gradient is softmax * mass - soft * class weights, less `hard` at its label.
  double hard(int64_t token) const { return (1 - settings.smoothing) * own_weight(token); }
  double soft() const { return settings.smoothing / classes; }
  double mass(int64_t token) const { return hard(token) + soft() * everyone_; }

  void record(int64_t token, const Statistics& row, float picked) {
    if (!counts(token)) return;
    const double logarithm = std::log(row.total);
    losses_[token] = hard(token) * (double(row.peak) - picked + logarithm);
    const double below = std::isinf(everyone_) ? 0 : row.below;  // which holds infinity times zero
    if (settings.smoothing) losses_[token] += soft() * (below + everyone_ * logarithm);
  }

  // The loss, and what divided it.
  std::pair<at::Tensor, at::Tensor> result() const {
    double divisor = settings.reduction == "mean" ? 0 : 1;
    for (int64_t token = 0; settings.reduction == "mean" && token < count; ++token)
      divisor += own_weight(token);
    at::Tensor loss =
        new_output(settings.per_token() ? target_.sizes() : at::IntArrayRef(), at::kFloat);
    if (settings.per_token()) {
      std::copy(losses_.begin(), losses_.end(), loss.data_ptr<float>());
    } else {
      *loss.data_ptr<float>() = std::accumulate(losses_.begin(), losses_.end(), 0.0) / divisor;
    }
    return {loss.to(dtype_), new_output({}, at::kFloat).fill_(divisor)};
  }

  // What multiplies each token's gradient.
  std::vector<float> factors(const at::Tensor& grad, double divisor) const {
    const at::Tensor given = grad.to(at::kFloat).expand(target_.sizes()).contiguous();
    std::vector<float> found(given.const_data_ptr<float>(), given.const_data_ptr<float>() + count);
    for (int64_t token = 0; token < count; ++token)
      found[token] = counts(token) ? found[token] / divisor : 0;
    return found;
  }

  const Settings settings;
  const int64_t classes, count;
  const LogitSteps steps;

 private:
  double own_weight(int64_t token) const { return counts(token) ? weights_[labels_[token]] : 0; }

  const at::Tensor target_;
  const at::ScalarType dtype_;
  const int64_t* labels_;
  std::vector<float> weights_;
  std::vector<double> losses_;
  double everyone_;
};

}  // namespace mylib
