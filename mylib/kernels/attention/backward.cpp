// Attention's gradients: blocks of queries against blocks of keys, with the weights computed again.
//
// A first sweep over the keys keeps the weights and their gradients. Each row's total and mean come
// from those very values, so that their roundings cancel as they do in eager.
//
// Tiles are held as [keys, queries], as in the forward pass. A task sums its own part of the keys'
// and values' gradients, and the parts are added in a fixed order afterwards.
#include <ATen/ops/cat.h>
#include <mylib/blocks.h>
#include <mylib/tasks.h>

#include "dropout.h"
#include "operands.h"
#include "parts.h"
#include "term_gradient.h"

namespace mylib {
namespace {

constexpr int64_t kQueries = round_up(64, kTileRows), kKeys = 96,
                  kStride = Block::stride_for(kQueries);

// As `multiply`, but rounded once. For a few queries, eager's products
// are far more accurate than a chain of float additions.
constexpr int64_t kFewQueries = 4;

void multiply_in_double(const Matrix& left, Block right, int64_t width, Block out,
                        bool accumulate) {
  for (int64_t r = 0; r < left.rows; ++r) {
    const float* row = static_cast<const float*>(left.data) + r * left.row_stride;
    for (int64_t c = 0; c < round_up(width, kLanes); ++c) {
      double sum = accumulate ? out[r][c] : 0;
      for (int64_t k = 0; c < width && k < left.cols; ++k)
        sum += double(row[k * left.col_stride]) * right[k][c];
      out[r][c] = sum;
    }
  }
}

// Where one task's results go. Those that are not needed have no data.
struct Targets {
  Matrix query;
  Block key, value;
  TermSums bias;
  c10::SmallVector<TermSums, 2> operands;
};

class HeadBackward {
 public:
  // Scratch space grows with the keys. Where it is too large to keep, `for_this_call` provides it.
  HeadBackward(const Head& head, const Matrix& grad, const Scoring& scoring, const Targets& targets,
               Scratch& for_this_call)
      : head_(head),
        grad_(grad),
        scoring_(scoring),
        to_(targets),
        features_(head.key.cols),
        values_(head.value.cols) {
    const int64_t widest = std::max(features_, values_), wide = Block::stride_for(widest);
    const int64_t keys = head.key.rows;
    const int64_t learned = to_.operands.size() * kKeys;
    const int64_t floats =
        (2 * keys + 3 * kQueries) * wide + (3 * widest + 4 * keys + learned) * kStride;
    thread_local Scratch kept;
    float* next = (floats > Scratch::kMostKept ? for_this_call : kept).get(floats);
    const auto take = [&](int64_t rows, int64_t stride) {
      return Block{std::exchange(next, next + rows * stride), stride};
    };
    for (Block* block : {&key_, &value_}) *block = take(keys, wide);
    for (Block* block : {&query_, &upstream_, &staging_}) *block = take(kQueries, wide);
    for (Block* block : {&query_t_, &upstream_t_, &of_query_t_}) *block = take(widest, kStride);
    for (Block* block : {&weights_, &of_scores_, &slopes_, &keep_}) *block = take(keys, kStride);
    of_operands_ = take(learned, kStride);
    key_.load(head.key), value_.load(head.value);
    for (const Block& sums : {to_.key, to_.value}) {
      if (sums.data) std::fill_n(sums.data, keys * sums.stride, 0.f);
    }
  }

  void run(int64_t top) {
    top_ = top, rows_ = std::min(kQueries, head_.query.rows - top);
    load_queries();
    can_skip_.reset();
    Span keys{0, head_.key.rows};
    if (scoring_.causal && top + rows_ < keys.end && can_skip()) keys.end = top + rows_;
    if (head_.steps && can_skip() &&
        scoring_.band_suffices(*std::min_element(peak_, peak_ + rows_)))
      keys = scoring_.band(queries(), keys);
    live_.clear();
    for (int64_t first = keys.begin; first < keys.end; first += kKeys)
      live_.push_back(weigh(first, std::min(kKeys, keys.end - first)));
    for (int64_t q = 0; q < rows_; ++q) {
      correction_[q] = total_[q] == 0 ? 0 : 1 / total_[q];
      mean_[q] *= correction_[q];
    }
    for (size_t block = 0; block < live_.size(); ++block) {
      if (live_[block] > 0) differentiate(keys.begin + block * kKeys, live_[block]);
    }
    if (!to_.query.data) return;
    staging_.load(of_query_t_.matrix(features_, rows_).transposed());
    store_floats(staging_.data, staging_.stride, own_rows(to_.query));
  }

 private:
  Matrix own_rows(const Matrix& m) const { return m.block(top_, rows_, 0, m.cols); }

  Span queries() const { return {top_, top_ + rows_}; }
  Place place(int64_t first, int64_t count) const {
    return {head_, queries(), {first, first + count}};
  }

  // Whether leaving out masked keys would hide no NaN, and no product that outweighs its mask. A
  // row whose weights are NaN has them at those keys too, as in eager.
  bool can_skip() const {
    if (!key_norm_) {
      const int64_t keys = head_.key.rows;
      key_norm_ = norm_of_keys(key_.matrix(keys, features_), value_.matrix(keys, values_));
    }
    if (!can_skip_) {
      can_skip_ = is_finite({inverse_, at::kFloat, 1, rows_, 0, 1}) &&
                  is_finite(upstream_.matrix(rows_, values_)) &&
                  scoring_.are_moderate(norm_of(query_.matrix(rows_, features_)), *key_norm_);
    }
    return *can_skip_;
  }

  // Whether the first sweep keeps the steps' slopes. Otherwise it keeps x, and the second runs the
  // steps again: a slope of zero would not stop a NaN, as a fill does.
  bool keeps_slopes() const { return can_skip() && to_.operands.empty() && !head_.steps->rounds(); }

  void load_queries() {
    query_.load(own_rows(head_.query)), upstream_.load(own_rows(grad_));
    query_t_.load(query_.matrix(rows_, features_).transposed());
    upstream_t_.load(upstream_.matrix(rows_, values_).transposed());
    for (float* column : {peak_, inverse_, total_, correction_, mean_})
      std::fill_n(column, kQueries, 0.f);
    for (int64_t r = 0; r < rows_; ++r) {
      peak_[r] = head_.statistics[2 * (top_ + r)];
      inverse_[r] = head_.statistics[2 * (top_ + r) + 1];
    }
    std::fill_n(of_query_t_.data, features_ * kStride, 0.f);
  }

  // [keys, queries] from an operand of the keys and a transposed one of the queries.
  void against_queries(const Matrix& keys, Block queries, Block out) const {
    if (head_.query.rows <= kFewQueries)
      return multiply_in_double(keys, queries, rows_, out, false);
    // The exponential magnifies a score's rounding, so sums are short. For few queries, eager's are
    // shorter still.
    const int64_t deepest = head_.query.rows < 16 ? 8 : 32;
    for (int64_t d = 0; d < keys.cols; d += deepest) {
      const Matrix part = keys.block(0, keys.rows, d, std::min(deepest, keys.cols - d));
      multiply(part, queries.from(d), rows_, out, d > 0);
    }
  }

  bool needs_scores() const {
    return to_.query.data || to_.key.data || to_.bias.data || !to_.operands.empty();
  }

  // Returns how many of the keys count.
  int64_t weigh(int64_t first, int64_t count) {
    const Block weights = weights_.from(first), of_weights = of_scores_.from(first);
    against_queries(key_.from(first).matrix(count, features_), query_t_, weights);
    if (head_.steps) apply_steps(first, count);
    const int64_t live = to_weights(first, count);
    if (live < count && can_skip()) count = live;
    if (count > 0 && needs_scores()) {
      against_queries(value_.from(first).matrix(count, values_), upstream_t_, of_weights);
      apply_dropout(first, count, of_weights);
    }
    for (int64_t q = 0; q < rows_; q += kLanes) {
      Vec total(0.f), mean(0.f);
      for (int64_t start = 0; start < count; start += 8) {  // in levels, to bound the rounding
        Vec some_total(0.f), some_mean(0.f);
        for (int64_t k = start; k < std::min(start + 8, count); ++k) {
          const Vec weight = load_vec(weights[k] + q);
          some_total = some_total + weight;
          some_mean = fmadd(weight, load_vec(of_weights[k] + q), some_mean);
        }
        total = total + some_total, mean = mean + some_mean;
      }
      store_vec(total_ + q, load_vec(total_ + q) + total);
      store_vec(mean_ + q, load_vec(mean_ + q) + mean);
    }
    return count;
  }

  void differentiate(int64_t first, int64_t count) {
    const Block weights = weights_.from(first), of_scores = of_scores_.from(first);
    to_score_gradients(first, count);
    if (to_.value.data) {
      apply_dropout(first, count, weights);
      multiply(weights.matrix(count, rows_), upstream_, values_, to_.value.from(first), true);
    }
    if (to_.query.data) {
      const Matrix keys = key_.from(first).matrix(count, features_);
      if (head_.query.rows <= kFewQueries) {
        multiply_in_double(keys.transposed(), of_scores, rows_, of_query_t_, true);
      } else {
        multiply(keys.transposed(), of_scores, rows_, of_query_t_, true);
      }
    }
    if (to_.key.data) {
      multiply(of_scores.matrix(count, rows_), query_, features_, to_.key.from(first), true);
    }
  }

  void apply_dropout(int64_t first, int64_t count, Block block) const {
    if (head_.seeds.data)
      drop(head_, scoring_.dropout, queries(), {first, first + count}, block.data, block.stride);
  }

  void apply_steps(int64_t first, int64_t count) const {
    float *const scores = weights_[first], *const x = keeps_slopes() ? scores : slopes_[first];
    head_.steps->scale(place(first, count), scores, x, kStride);
    c10::SmallVector<float*, 4> results(2 + to_.operands.size(), nullptr);
    results[0] = scores, results[1] = keeps_slopes() ? slopes_[first] : nullptr;
    head_.steps->run(place(first, count), kStride, x, nullptr, results);
  }

  // Turns the scores' gradients into those of x, and adds to those of the operands.
  void differentiate_steps(int64_t first, int64_t count) const {
    c10::SmallVector<float*, 4> results{nullptr, of_scores_[first]};
    for (size_t i = 0; i < to_.operands.size(); ++i) results.push_back(of_operands_[i * kKeys]);
    head_.steps->run(place(first, count), kStride, slopes_[first], of_scores_[first], results);
    for (size_t i = 0; i < to_.operands.size(); ++i) {
      for (int64_t k = 0; k < count; ++k)
        to_.operands[i].add(top_, first + k, of_operands_[i * kKeys + k], rows_);
    }
  }

  // Returns how many keys are left without the trailing ones that no query attends to.
  int64_t to_weights(int64_t first, int64_t count) {
    const Scoring scoring = scoring_;
    const bool biased = head_.bias.data, masked = head_.keep.data;
    const Block weights = weights_.from(first), keep = keep_.from(first);
    const Block bias = of_scores_.from(first);  // free until the next product
    if (biased) bias.load(head_.bias.block(top_, rows_, first, count).transposed());
    if (masked) keep.load(head_.keep.block(top_, rows_, first, count).transposed());
    const int64_t rows = rows_, diagonal = scoring.causal ? top_ - first : count;
    int64_t live = 0;
    for (int64_t k = 0; k < count; ++k) {
      Vec any(0.f);
      for (int64_t q = 0; q < rows; q += kLanes) {
        Vec score = in_register(load_vec(weights[k] + q) * Vec(scoring.after));
        if (biased) score = score + load_vec(bias[k] + q);
        if (masked) score = scoring.masked(score, load_vec(keep[k] + q));
        if (k > diagonal) {
          const Vec later = Vec::arange(0.f, 1.f) < Vec(k - diagonal - q);
          score = Vec::blendv(score, Vec(-kInfinity), later);
        }
        const Vec weight = exp_negative(score - load_vec(peak_ + q)) * load_vec(inverse_ + q);
        store_vec(weights[k] + q, weight);
        any = any + weight;
      }
      if (!all_lanes(any == Vec(0.f))) live = k + 1;
    }
    return live;
  }

  void to_score_gradients(int64_t first, int64_t count) const {
    const bool filled = head_.keep.data && scoring_.fill, sloped = head_.steps && keeps_slopes();
    const Vec scale(scoring_.before * scoring_.after);
    const int64_t rows = rows_, diagonal = scoring_.causal ? top_ : first + count;
    for (int64_t k = first; k < first + count; ++k) {
      float* row = of_scores_[k];
      for (int64_t q = 0; q < rows; q += kLanes) {
        const Vec weight = load_vec(weights_[k] + q) * load_vec(correction_ + q);
        store_vec(weights_[k] + q, weight);
        const Vec value = weight * (load_vec(row + q) - load_vec(mean_ + q));
        store_vec(row + q, filled ? value & (load_vec(keep_[k] + q) != Vec(0.f)) : value);
      }
      // A hidden score has no gradient, even in a row of NaN.
      if (k > diagonal) std::fill_n(row, std::min(k - diagonal, rows), 0.f);
      if (to_.bias.data) to_.bias.add(top_, k, row, rows);
    }
    if (head_.steps && !sloped) differentiate_steps(first, count);
    for (int64_t k = first; k < first + count; ++k) {
      float* const row = of_scores_[k];
      const float* const slopes = slopes_[k];
      for (int64_t q = 0; q < rows; q += kLanes)
        store_vec(row + q, load_vec(row + q) * (sloped ? scale * load_vec(slopes + q) : scale));
    }
  }

  const Head& head_;
  const Matrix grad_;
  const Scoring& scoring_;
  const Targets& to_;
  const int64_t features_, values_;
  int64_t top_, rows_;
  Block key_, value_, query_, upstream_, staging_;
  Block query_t_, upstream_t_, of_query_t_;  // [features, queries]
  Block weights_, of_scores_, slopes_, keep_, of_operands_;
  mutable std::optional<float> key_norm_;
  mutable std::optional<bool> can_skip_;      // for the present queries
  std::vector<int64_t> live_;                 // for each block of keys, how many count
  float peak_[kQueries], inverse_[kQueries];  // from the forward pass
  float total_[kQueries], correction_[kQueries], mean_[kQueries];
};

// As the gradients of a list travel: end to end, in their common type.
at::Tensor packed(std::span<const TermGradient> gradients) {
  if (gradients.empty()) return absent();
  std::vector<at::Tensor> parts;
  for (const TermGradient& each : gradients) parts.push_back(each.total().reshape({-1}));
  return at::cat(parts);
}

Tensors<7> gradients(const at::Tensor& grad, const at::Tensor& query, const at::Tensor& key,
                     const at::Tensor& value, Operands in, const at::Tensor& output,
                     const Optional& statistics, Needs needs) {
  const int64_t stacks = in.batch() * in.heads(), queries = in.queries(), keys = in.keys();
  const at::Tensor saved = statistics.value().contiguous();
  TORCH_CHECK(grad.sizes() == output.sizes() && grad.dtype() == query.dtype() &&
                  output.dtype() == query.dtype() && grad.dim() == query.dim() &&
                  grad.size(-1) == value.size(-1) &&
                  grad.sizes().slice(0, grad.dim() - 1) == query.sizes().slice(0, grad.dim() - 1) &&
                  saved.numel() == 2 * stacks * queries,
              "the gradient, the output and the statistics do not fit the query");
  const bool of_bias = needs[3], of_operands = needs[8];
  TORCH_CHECK(!of_bias || in.bias.tensor.defined(), "there is no bias to give a gradient for");
  std::vector<const Stacked*> learned(of_bias, &in.bias);
  if (in.steps) {
    in.steps->differentiate(of_operands);
    for (const Stacked& operand : in.steps->operands()) {
      if (of_operands && is_float(operand.first.dtype)) learned.push_back(&operand);
    }
  }
  const Stacked upstream(grad), out(output);
  const Stacked of_query(needs[0] ? Optional(heads_like(query, query.sizes())) : std::nullopt);

  const int64_t threads = threads_for(stacks * queries * keys * query.size(-1));
  const int64_t blocks = ceil_div(queries, kQueries);
  const Split split(in, learned, blocks, threads);
  const int64_t parts = split.parts;
  const Parts of_key(key, stacks * parts, needs[1]), of_value(value, stacks * parts, needs[2]);
  std::vector<TermGradient> of_terms;
  for (const Stacked* term : learned) of_terms.emplace_back(*term, in, split);
  const auto of_list = std::span(of_terms).subspan(of_bias);
  std::vector<Scratch> scratch(threads);
  run_tasks(split.tasks(), threads, [&](int64_t task) {
    split.for_each_head(task, [&](const Share& share) {
      const auto [item, index, copy, part] = share;
      const Head head = in.head(item, index, out, saved.data_ptr<float>());
      const int64_t own = (item * in.heads() + index) * parts + part;
      Targets targets{of_query.at(item, index), of_key[own], of_value[own]};
      if (of_bias) targets.bias = of_terms[0][share];
      for (const TermGradient& each : of_list) targets.operands.push_back(each[share]);
      HeadBackward backward(head, upstream.at(item, index), in.scoring, targets,
                            scratch[threads > 1 ? at::get_thread_num() : 0]);
      // Blocks are dealt out in turn, which evens out a causal mask.
      for (int64_t block = part; block < blocks; block += parts) backward.run(block * kQueries);
    });
  });
  return {or_absent(of_query.tensor),
          of_key.total(in.group() * parts),
          of_value.total(in.group() * parts),
          of_bias ? of_terms[0].total() : absent(),
          absent(),
          packed(of_list),
          absent()};
}

}  // namespace
}  // namespace mylib

mylib::Tensors<5> attention_backward(const at::Tensor& grad, const at::Tensor& query,
                                     const at::Tensor& key, const at::Tensor& value,
                                     const mylib::Optional& bias, const mylib::Optional& keep,
                                     bool causal, std::optional<double> scale,
                                     std::optional<double> softcap, std::optional<double> fill,
                                     const at::Tensor& output, const mylib::Optional& statistics,
                                     int64_t needs_grad) {
  using namespace mylib;
  auto in = Operands::checked(query, key, value, bias, keep, causal, scale, softcap, fill);
  const auto [of_query, of_key, of_value, of_bias, of_keep, of_operands, of_seeds] =
      gradients(grad, query, key, value, std::move(in), output, statistics, needs_grad);
  return {of_query, of_key, of_value, of_bias, of_keep};
}

mylib::Tensors<7> attention_backward_steps(const at::Tensor& grad, const at::Tensor& query,
                                           const at::Tensor& key, const at::Tensor& value,
                                           const mylib::Optional& bias, const mylib::Optional& keep,
                                           bool causal, std::optional<double> scale,
                                           std::string_view steps, at::TensorList operands,
                                           std::optional<double> fill, const mylib::Optional& seeds,
                                           double dropout, const at::Tensor& output,
                                           const mylib::Optional& statistics, int64_t needs_grad) {
  using namespace mylib;
  auto in = Operands::checked(query, key, value, bias, keep, causal, scale, {}, fill, steps,
                              operands, seeds, dropout);
  return gradients(grad, query, key, value, std::move(in), output, statistics, needs_grad);
}
