// The operands of one call of attention, checked, and cut into heads.
#pragma once

#include "score_steps.h"

namespace mylib {

struct Operands {
  Stacked query, key, value, bias, keep, seeds;
  Scoring scoring;
  std::optional<ScoreSteps> steps;
  Stacked sink{std::nullopt};

  // With `softcap`, the steps are the soft cap's.
  static Operands checked(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const Optional& bias, const Optional& keep, bool causal,
                          std::optional<double> scale, std::optional<double> softcap,
                          std::optional<double> fill, std::optional<std::string_view> steps = {},
                          at::TensorList operands = {}, const Optional& seeds = {},
                          double dropout = 0) {
    TORCH_CHECK(is_float(query.scalar_type()) && key.dtype() == query.dtype() &&
                    value.dtype() == query.dtype(),
                "query, key and value must all be float32, bfloat16 or float16");
    TORCH_CHECK(
        query.dim() >= 2 && key.dim() >= 2 && value.dim() >= 2 && key.numel() && value.numel(),
        "query, key and value need two axes, and there must be a key");
    TORCH_CHECK(
        (!bias || is_float(bias->scalar_type())) && (!keep || keep->scalar_type() == at::kBool),
        "`bias` must hold floats and `keep` booleans");
    TORCH_CHECK(!seeds || (is_float(seeds->scalar_type()) && dropout >= 0 && dropout <= 1),
                "`seeds` must hold floats, and `dropout` must lie between 0 and 1");
    const float factor = scale.value_or(1 / std::sqrt(query.size(-1)));
    Operands in{Stacked::with_contiguous_rows(query),
                Stacked::with_contiguous_rows(key),
                Stacked::with_contiguous_rows(value),
                Stacked(bias),
                Stacked(keep),
                Stacked(seeds),
                {causal, 1, factor, fill, dropout}};
    if (softcap) {
      in.steps.emplace(SoftCap{*softcap, factor});
      in.scoring.after = 1;
    } else if (steps && (*steps != "x" || !operands.empty())) {
      in.steps.emplace(*steps, operands, factor);
      in.scoring.before = std::exchange(in.scoring.after, 1);
    }
    in.check_shapes();
    if (in.steps) in.steps->settle(in.scoring, in.bias, in.keep);
    return in;
  }

  int64_t batch() const { return query.sizes[0]; }
  int64_t heads() const { return query.sizes[1]; }
  int64_t queries() const { return query.sizes[2]; }
  int64_t keys() const { return key.sizes[2]; }
  int64_t group() const { return heads() / key.sizes[1]; }

  // `statistics` holds two floats for each query, or is null.
  Head head(int64_t item, int64_t index, const Stacked& out, float* statistics) const {
    return {query.at(item, index),
            key.at(item, index / group()),
            value.at(item, index / group()),
            bias.at(item, index),
            keep.at(item, index),
            seeds.at(item, index),
            out.at(item, index),
            statistics ? statistics + (item * heads() + index) * queries() * 2 : nullptr,
            steps ? &*steps : nullptr,
            item,
            index,
            sink.at(item, index)};
  }

  void add_sink(const at::Tensor& scores) {
    sink = Stacked(scores);
    TORCH_CHECK(
        is_float(scores.scalar_type()) && sink.broadcasts_to({batch(), heads(), queries(), 1}),
        "the sink must be one float for each query");
  }

 private:
  void check_shapes() const {
    const std::array scores{batch(), heads(), queries(), keys()};
    TORCH_CHECK(key.sizes[3] == query.sizes[3] &&
                    std::equal(key.sizes, key.sizes + 3, value.sizes) &&
                    heads() % key.sizes[1] == 0 && (key.sizes[0] == 1 || key.sizes[0] == batch()),
                "the shapes of query, key and value do not fit");
    TORCH_CHECK(bias.broadcasts_to(scores) && keep.broadcasts_to(scores),
                "a mask does not broadcast to the scores");
    TORCH_CHECK(
        !seeds.tensor.defined() ||
            std::ranges::equal(seeds.sizes, std::array<int64_t, 4>{batch(), heads(), queries(), 2}),
        "there must be two seeds for each query");
    for (size_t i = 0; steps && i < steps->operands().size(); ++i)
      TORCH_CHECK(steps->operands()[i].broadcasts_to(scores), "an operand does not broadcast");
  }
};

}  // namespace mylib
