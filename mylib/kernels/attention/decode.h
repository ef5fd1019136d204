// Attention for a few queries. The heads of a group go together, so the cache is read once, in
// place.
#pragma once

#include <mylib/few_rows.h>

#include <span>

#include "score_steps.h"

namespace mylib {

// One query of one head. All rows of a call share their keys and values.
struct QueryRow {
  Head head;
  int64_t index;
};

class Decoding {
 public:
  Decoding(std::span<const QueryRow> rows, const Scoring& scoring)
      : rows_(rows),
        scoring_(scoring),
        key_(rows[0].head.key),
        value_(rows[0].head.value),
        features_(round_up(std::max(key_.cols, value_.cols), kLanes)),
        length_(round_up(key_.rows, kKeys) + kLanes) {
    thread_local Scratch scratch;
    queries_ = scratch.get(rows.size() * (2 * features_ + length_));
    sums_ = queries_ + rows.size() * features_;
    scores_ = sums_ + rows.size() * features_;
  }

  void run() {
    const int64_t count = rows_.size();
    for (int64_t r = 0; r < count; ++r) {
      copy_to_floats(rows_[r].head.query.block(rows_[r].index, 1, 0, key_.cols),
                     queries_ + r * features_, features_);
    }
    const auto [top, bottom] = std::ranges::minmax_element(rows_, {}, &QueryRow::index);
    const Span all{0, key_.rows}, band = scoring_.band({top->index, bottom->index + 1}, all);
    const bool narrows = band.size() < all.size() &&
                         is_finite({queries_, at::kFloat, count, key_.cols, features_, 1});
    weigh(narrows ? band : all);
    if (narrows && !scoring_.band_suffices(least_peak_)) weigh(all);
    std::fill_n(sums_, count * features_, 0.f);
    for (const int64_t first : live_) {
      combine_rows({scores_ + first, count, length_}, block(value_, first), sums_, features_);
    }
    for (int64_t r = 0; r < count; ++r) {
      float* sums = sums_ + r * features_;
      const Vec inverse = scoring_.inverse(Vec(totals_[r]));
      for (int64_t d = 0; d < features_; d += kLanes)
        store_vec(sums + d, load_vec(sums + d) * inverse);
      rows_[r].head.write(rows_[r].index, 1, sums, 0);
    }
  }

 private:
  static constexpr int64_t kKeys = 64;

  int64_t width_at(int64_t first) const { return std::min(kKeys, keys_.end - first); }
  Matrix block(const Matrix& m, int64_t first) const {
    return m.block(first, width_at(first), 0, m.cols);
  }

  void weigh(Span keys) {
    const int64_t count = rows_.size();
    keys_ = keys, least_peak_ = kInfinity, live_.clear();
    for (int64_t first = keys.begin; first < keys.end; first += kKeys) {
      if (!is_hidden(first)) live_.push_back(first);
    }
    for (const int64_t first : live_) {
      dot_rows({queries_, count, features_}, block(key_, first), scores_ + first, length_);
    }
    for (int64_t r = 0; r < count; ++r) {
      if (rows_[r].head.steps) apply_steps(rows_[r], scores_ + r * length_);
      totals_[r] = to_weights(rows_[r], scores_ + r * length_, live_);
    }
  }

  // To each run of neighbouring blocks at once.
  void apply_steps(const QueryRow& row, float* scores) const {
    for (size_t i = 0; i < live_.size(); ++i) {
      const int64_t first = live_[i];
      while (i + 1 < live_.size() && live_[i + 1] == live_[i] + kKeys) ++i;
      const Span keys{first, live_[i] + width_at(live_[i])};
      row.head.steps->apply({row.head, {row.index, row.index + 1}, keys, false}, scores + first, 0);
    }
  }

  // The first block always counts, so that a NaN query shows even in a row that is masked whole.
  bool is_hidden(int64_t first) const {
    return first > keys_.begin && std::ranges::all_of(rows_, [&](const QueryRow& row) {
             if (scoring_.causal && first > row.index) return true;
             if (!row.head.keep.data || !scoring_.mask_erases(kLowest)) return false;
             return summarize<kKeys>(row.head.keep.block(row.index, 1, first, width_at(first)))
                        .last == 0;
           });
  }

  // Returns the sum of the weights.
  float to_weights(const QueryRow& row, float* scores, at::IntArrayRef live) {
    const Head& head = row.head;
    const int64_t visible = scoring_.causal ? std::min(row.index + 1, keys_.end) : keys_.end;
    alignas(kCacheLine) float bias[kKeys], keep[kKeys];
    Vec peaks(kLowest);
    for (const int64_t first : live) {
      if (head.bias.data)
        copy_to_floats(head.bias.block(row.index, 1, first, width_at(first)), bias, kKeys);
      if (head.keep.data)
        copy_to_floats(head.keep.block(row.index, 1, first, width_at(first)), keep, kKeys);
      for (int64_t k = 0; k < width_at(first); k += kLanes) {
        Vec score = load_vec(scores + first + k, width_at(first) - k) * Vec(scoring_.after);
        if (head.bias.data) score = score + load_vec(bias + k);
        if (head.keep.data) score = scoring_.masked(score, load_vec(keep + k));
        score =
            Vec::blendv(Vec(-kInfinity), score, Vec::arange(0.f, 1.f) < Vec(visible - first - k));
        store_vec(scores + first + k, score);
        peaks = clamp_min(score, peaks);
      }
    }
    store_vec(bias, peaks);
    const float highest = *std::max_element(bias, bias + kLanes);
    least_peak_ = std::min(least_peak_, highest);
    const Vec peak(highest);
    Vec total(0.f);
    for (const int64_t first : live) {
      Vec own(0.f);
      for (int64_t k = first; k < first + width_at(first); k += kLanes) {
        const Vec weight = exp_negative(load_vec(scores + k) - peak);
        store_vec(scores + k, weight);
        own = own + weight;
      }
      total = total + own;
    }
    return sum_of_lanes(total);
  }

  const std::span<const QueryRow> rows_;
  const Scoring& scoring_;
  const Matrix key_, value_;
  const int64_t features_, length_;
  float *queries_, *sums_, *scores_;
  Span keys_;
  c10::SmallVector<int64_t, 64> live_;  // where each block of keys starts
  float totals_[kFewRows], least_peak_;
};

}  // namespace mylib
