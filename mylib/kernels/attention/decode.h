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
    const int64_t count = rows.size();
    thread_local Scratch scratch;
    queries_ = scratch.get(count * (features_ + length_) + room(count, value_.cols));
    scores_ = queries_ + count * features_;
    for (int64_t r = 0; r < count; ++r) {
      copy_to_floats(rows_[r].head.query.block(rows_[r].index, 1, 0, key_.cols),
                     queries_ + r * features_, features_);
    }
    const auto [top, bottom] = std::ranges::minmax_element(rows_, {}, &QueryRow::index);
    const Span all{0, key_.rows}, band = scoring_.band({top->index, bottom->index + 1}, all);
    const bool narrows = band.size() < all.size() &&
                         is_finite({queries_, at::kFloat, count, key_.cols, features_, 1});
    keys_ = narrows ? band : all;
  }

  // The floats that a share's results take: for each row its sums, its peak and its total weight.
  static int64_t room(int64_t rows, int64_t values) {
    return rows * (round_up(values, kLanes) + kLanes);
  }

  void run() {
    float* const results = scores_ + rows_.size() * length_;
    attend(0, 1, results);
    finish(1, results);
  }

  // To one of `shares` equal parts of the keys that can be seen.
  void attend(int64_t share, int64_t shares, float* results) {
    const int64_t count = rows_.size(), pitch = room(1, value_.cols);
    live_.clear();
    for (int64_t first = keys_.begin; first < keys_.end; first += kKeys) {
      if (!is_hidden(first)) live_.push_back(first);
    }
    const int64_t blocks = live_.size();
    live_.resize(blocks * (share + 1) / shares);
    live_.erase(live_.begin(), live_.begin() + blocks * share / shares);
    for (const int64_t first : live_) {
      dot_rows({queries_, count, features_}, block(key_, first), scores_ + first, length_);
    }
    std::fill_n(results, count * pitch, 0.f);
    for (int64_t r = 0; r < count; ++r) {
      if (rows_[r].head.steps) apply_steps(rows_[r], scores_ + r * length_);
      weighing_of(results + r * pitch) = to_weights(rows_[r], scores_ + r * length_);
    }
    for (const int64_t first : live_) {
      combine_rows({scores_ + first, count, length_}, block(value_, first), value_.cols, results,
                   pitch);
    }
  }

  // From the results of all shares, in a row.
  void finish(int64_t shares, float* results) {
    const int64_t count = rows_.size(), pitch = room(1, value_.cols);
    for (float* sums = results; sums < results + count * pitch; sums += pitch) {
      for (int64_t share = 1; share < shares; ++share) merge(sums, sums + share * count * pitch);
      if (keys_.size() < key_.rows && !scoring_.band_suffices(weighing_of(sums).peak)) {
        keys_ = {0, key_.rows};
        return run();
      }
    }
    for (const QueryRow& row : rows_) {
      const auto [peak, total] = weighing_of(results);
      const Vec inverse = scoring_.inverse(Vec(total + row.head.sunk(row.index, peak)));
      for (int64_t d = 0; d < value_.cols; d += kLanes)
        store_vec(results + d, load_vec(results + d) * inverse);
      row.head.write(row.index, 1, results, 0);
      results += pitch;
    }
  }

 private:
  static constexpr int64_t kKeys = 64;

  int64_t width_at(int64_t first) const { return std::min(kKeys, keys_.end - first); }
  Matrix block(const Matrix& m, int64_t first) const {
    return m.block(first, width_at(first), 0, m.cols);
  }

  struct Weighing {
    float peak, total;
  };

  Weighing& weighing_of(float* sums) const {
    return *reinterpret_cast<Weighing*>(sums + round_up(value_.cols, kLanes));
  }

  void merge(float* sums, float* others) const {
    Weighing &own = weighing_of(sums), other = weighing_of(others);
    const float peak = std::max(own.peak, other.peak);
    const float keep = std::exp(own.peak - peak), take = std::exp(other.peak - peak);
    for (int64_t d = 0; d < value_.cols; d += kLanes)
      store_vec(sums + d, fmadd(load_vec(sums + d), Vec(keep), load_vec(others + d) * Vec(take)));
    own = {peak, own.total * keep + other.total * take};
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

  Weighing to_weights(const QueryRow& row, float* scores) const {
    const Head& head = row.head;
    const int64_t visible = scoring_.causal ? std::min(row.index + 1, keys_.end) : keys_.end;
    alignas(kCacheLine) float bias[kKeys], keep[kKeys];
    Vec peaks(kLowest);
    for (const int64_t first : live_) {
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
    const Vec peak(highest);
    Vec total(0.f);
    for (const int64_t first : live_) {
      Vec own(0.f);
      for (int64_t k = first; k < first + width_at(first); k += kLanes) {
        const Vec weight = exp_negative(load_vec(scores + k) - peak);
        store_vec(scores + k, weight);
        own = own + weight;
      }
      total = total + own;
    }
    return {highest, sum_of_lanes(total)};
  }

  const std::span<const QueryRow> rows_;
  const Scoring& scoring_;
  const Matrix key_, value_;
  const int64_t features_, length_;
  float *queries_, *scores_;
  Span keys_;
  c10::SmallVector<int64_t, 64> live_;  // where each block of keys starts
};

}  // namespace mylib
