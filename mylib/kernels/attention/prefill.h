// Attention for many queries: one panel of queries against blocks of keys, with a running softmax.
//
// Everything is held transposed, with vectors along the queries. So keys and values are read where
// they lie, the softmax needs no sum across lanes, and its weights are already a packed operand.
#pragma once

#include <mylib/tile.h>

#include "dropout.h"
#include "keys.h"
#include "score_steps.h"

namespace mylib {

class Panel {
 public:
  Panel(const Head& head, Keys& keys, const Scoring& scoring, int64_t top, int64_t rows)
      : head_(head),
        keys_(keys),
        scoring_(scoring),
        top_(top),
        rows_(rows),
        vectors_(ceil_div(rows, kLanes)),
        width_(vectors_ * kLanes) {
    thread_local Scratch scratch;
    const int64_t features = round_up(std::max(head.key.cols, head.value.cols), kLanes);
    queries_ = scratch.get((2 * features + 3 * kKeys) * width_ + kKeys * features);
    sums_ = queries_ + features * width_;
    scores_ = sums_ + features * width_;
    bias_ = scores_ + kKeys * width_;
    keep_ = bias_ + kKeys * width_;
    staging_ = keep_ + kKeys * width_;
    std::fill_n(peak_, kTileVectors, Vec(kLowest));
    std::fill_n(total_, kTileVectors, Vec(0.f));
  }

  void run() {
    copy_to_floats(queries().transposed(), queries_, width_);
    head_.out.block(top_, rows_, 0, head_.out.cols).prefetcher(1).step();
    std::fill_n(sums_, keys_.value.cols * width_, 0.f);
    int64_t end = keys_.key.rows;
    if (scoring_.causal && top_ + rows_ < end && std::isfinite(keys_.norm())) end = top_ + rows_;
    const Span band = scoring_.band({top_, top_ + rows_}, {0, end});
    sweep(band);
    if (band.size() < end && !(scoring_.band_suffices(least_peak()) && can_skip()))
      sweep({0, band.begin}), sweep({band.end, end});
    if (head_.sink.data) add_sinks();
    write();
  }

 private:
  static constexpr int64_t kKeys = kManyRegisters ? 128 : 192, kDeepest = 128;
  // Weights are summed in groups. Skipping whole ones leaves the bits as they are.
  static constexpr int64_t kSummed = 16;

  Matrix queries() const { return head_.query.block(top_, rows_, 0, head_.query.cols); }
  static Matrix keys(const Matrix& m, int64_t first, int64_t last) {
    return m.block(first, last - first, 0, m.cols);
  }
  Matrix part(const Matrix& mask, int64_t first, int64_t last) const {
    return mask.block(top_, rows_, first, last - first);
  }

  void sweep(Span keys) {
    for (int64_t first = keys.begin; first < keys.end; first += kKeys)
      attend(first, std::min(first + kKeys, keys.end));
  }

  void attend(int64_t first, int64_t last) {
    int64_t first_masked = last;
    if (head_.keep.data) {
      const MaskSummary mask = summarize<kKeys>(part(head_.keep, first, last));
      const int64_t from = first + mask.first, to = first + mask.last, mixed = first + mask.mixed;
      if ((from > first || to < last) && scoring_.mask_erases(least_peak()) && can_skip() &&
          keep_hides_bias(first, last))
        first += mask.first / kSummed * kSummed, last = to;
      first_masked = first == from ? mixed : first;
    }
    if (head_.bias.data && first < last) {
      load_mask(part(head_.bias, first, last), bias_);
      const int64_t live = live_bias_columns(last - first);
      if (first + live < last && can_skip()) last = first + live;
    }
    if (first == last) return;
    const int64_t unmasked = std::min(first_masked, last) - first;
    if (first_masked < last)
      load_mask(part(head_.keep, first_masked, last), keep_ + unmasked * width_);

    score(first, last);
    if (head_.steps)
      head_.steps->apply({head_, {top_, top_ + rows_}, {first, last}}, scores_, width_);
    with_constant<kTileVectors>(
        vectors_, [&](auto v) { to_weights<v.value>(first, last - first, unmasked); });
    if (head_.seeds.data)
      drop(head_, scoring_.dropout, {top_, top_ + rows_}, {first, last}, scores_, width_);
    add_values(first, last);
    has_sums_ = true;
  }

  void score(int64_t first, int64_t last) {
    Prefetcher values = prefetcher(keys(keys_.value, first, last), last - first, keys_.key.cols);
    const Matrix key = as_floats(keys(keys_.key, first, last));
    for (int64_t d = 0; d < key.cols; d += kDeepest) {
      const Tile tile{queries_ + d * width_,
                      width_,
                      floats(key) + d,
                      key.row_stride,
                      1,
                      std::min(kDeepest, key.cols - d),
                      scores_,
                      width_,
                      d > 0};
      multiply_panel(tile, vectors_, key.rows, values);
    }
  }

  void add_values(int64_t first, int64_t last) {
    const Matrix next_keys = keys(keys_.key, last, std::min(last + kKeys, keys_.key.rows));
    Prefetcher next = prefetcher(next_keys, keys_.value.cols, last - first);
    const Matrix value = as_floats(keys(keys_.value, first, last));
    const Tile tile{scores_,    width_, floats(value), 1,   value.row_stride,
                    value.rows, sums_,  width_,        true};
    multiply_panel(tile, vectors_, value.cols, next);
  }

  // To fetch `m` during a product of these sizes. A head's last panel runs first, and leaves keys
  // and values in the cache for the others if they fit.
  Prefetcher prefetcher(const Matrix& m, int64_t cols, int64_t depth) const {
    const int64_t bytes = keys_.key.rows * (keys_.key.cols + keys_.value.cols) * m.item_size();
    if (top_ + rows_ < head_.query.rows && bytes <= second_level_cache_bytes() / 2) return {};
    return m.prefetcher(ceil_div(cols, kTileCols) * ceil_div(depth, kStepsPerPrefetch));
  }

  // Whether leaving out masked keys would hide no NaN, and no product that outweighs its mask.
  bool can_skip() {
    if (!can_skip_) {
      const Matrix queries{queries_, at::kFloat, keys_.key.cols, width_, width_, 1};
      can_skip_ = scoring_.are_moderate(norm_of(queries), keys_.norm());
    }
    return *can_skip_;
  }

  // Without a fill the mask is added, so a NaN or an infinity in the bias comes through it.
  bool keep_hides_bias(int64_t first, int64_t last) const {
    if (!head_.bias.data || scoring_.fill) return true;
    const Matrix bias = part(head_.bias, first, last);
    return bias.col_stride == 1 && is_finite(bias);
  }

  float least_peak() const {
    float peaks[kTileRows];
    for (int64_t v = 0; v < vectors_; ++v) store_vec(peaks + v * kLanes, peak_[v]);
    return *std::min_element(peaks, peaks + rows_);
  }

  // Models also mask by adding the lowest float, which erases a key once every row has a real
  // score.
  int64_t live_bias_columns(int64_t count) const {
    if ((head_.keep.data && scoring_.fill) || !scoring_.is_tame) return count;
    const float erased = least_peak() > -1e20f ? -1e30f : -kInfinity;
    const auto is_erased = [&](float bias) { return bias <= erased; };
    while (count > 0 && std::all_of(bias_ + (count - 1) * width_,
                                    bias_ + (count - 1) * width_ + rows_, is_erased))
      --count;
    return count;
  }

  void load_mask(const Matrix& mask, float* to) const {
    if (mask.row_stride != 0) return copy_to_floats(mask.transposed(), to, width_);
    mask.visit([&](auto* data) {
      for (int64_t k = 0; k < mask.cols; ++k) {
        const Vec shared(static_cast<float>(data[k * mask.col_stride]));
        for (int64_t q = 0; q < width_; q += kLanes) store_vec(to + k * width_ + q, shared);
      }
    });
  }

  Matrix as_floats(const Matrix& m) const { return is_compact(m) ? m : compact_copy(m, staging_); }

  static const float* floats(const Matrix& m) { return static_cast<const float*>(m.data); }

  // Turns the block's raw scores into weights, and rescales what earlier blocks have summed.
  template <int Vectors>
  void to_weights(int64_t first, int64_t count, int64_t unmasked) {
    constexpr int64_t kWidth = Vectors * kLanes;
    const Scoring scoring = scoring_;
    float *const scores = scores_, *const sums = sums_;
    const float *const bias = head_.bias.data ? bias_ : nullptr, *const keep = keep_;
    const int64_t diagonal = scoring.causal ? top_ - first : count;
    Vec peak[Vectors], total[Vectors];

    const float scale = scoring.after;
    // Where nothing but the scale applies, it can wait until the maximum is subtracted.
    const int64_t plain = !bias && scale > 0 ? std::clamp<int64_t>(diagonal + 1, 0, unmasked) : 0;
    std::fill_n(peak, Vectors, Vec(-kInfinity));
    for (int64_t k = 0; k < plain; ++k) {
      MYLIB_UNROLL
      for (int v = 0; v < Vectors; ++v)
        peak[v] = clamp_min(load_vec(scores + k * kWidth + v * kLanes), peak[v]);
    }
    for (int v = 0; v < Vectors; ++v)
      peak[v] = clamp_min(plain ? peak[v] * Vec(scale) : peak[v], peak_[v]);
    for (int64_t k = plain; k < count; ++k) {
      MYLIB_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const int64_t at = k * kWidth + v * kLanes;
        Vec score = load_vec(scores + at) * Vec(scale);
        if (bias) score = score + load_vec(bias + at);
        if (k >= unmasked) score = scoring.masked(score, load_vec(keep + at));
        if (k > diagonal) {
          const Vec later = Vec::arange(0.f, 1.f) < Vec(k - diagonal - v * kLanes);
          score = Vec::blendv(score, Vec(-kInfinity), later);
        }
        store_vec(scores + at, score);
        peak[v] = clamp_min(score, peak[v]);  // a NaN score reaches the total either way
      }
    }
    std::fill_n(total, Vectors, Vec(0.f));
    for (int64_t start = 0; start < count;
         start += kSummed) {  // in two levels, to bound the rounding
      Vec part[Vectors];
      MYLIB_UNROLL
      for (int v = 0; v < Vectors; ++v) part[v] = Vec(0.f);
      for (int64_t k = start; k < std::min(start + kSummed, count); ++k) {
        const Vec factor(k < plain ? scale : 1.f);
        MYLIB_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          float* at = scores + k * kWidth + v * kLanes;
          // Not fused with the subtraction: the largest score must give exactly zero.
          const Vec weight = exp_negative(in_register(load_vec(at) * factor) - peak[v]);
          store_vec(at, weight);
          part[v] = part[v] + weight;
        }
      }
      MYLIB_UNROLL
      for (int v = 0; v < Vectors; ++v) total[v] = total[v] + part[v];
    }
    for (int v = 0; v < Vectors; ++v) {
      const Vec decay = exp_negative(peak_[v] - peak[v]);
      peak_[v] = peak[v];
      total_[v] = fmadd(total_[v], decay, total[v]);
      for (int64_t d = 0; has_sums_ && d < keys_.value.cols; ++d) {
        store_vec(sums + d * kWidth + v * kLanes, load_vec(sums + d * kWidth + v * kLanes) * decay);
      }
    }
  }

  void add_sinks() {
    float terms[kTileRows];
    for (int64_t v = 0; v < vectors_; ++v) store_vec(terms + v * kLanes, peak_[v]);
    for (int64_t q = 0; q < rows_; ++q) terms[q] = head_.sunk(top_ + q, terms[q]);
    for (int64_t v = 0; v < vectors_; ++v) total_[v] = total_[v] + load_vec(terms + v * kLanes);
  }

  void write() const {
    const int64_t features = keys_.value.cols, stride = round_up(features, kLanes);
    for (int64_t v = 0; v < vectors_; ++v) {
      const Vec inverse = scoring_.inverse(total_[v]);
      float* column = sums_ + v * kLanes;
      if (head_.statistics) {
        const auto [low, high] = at::vec::interleave2(peak_[v], inverse);
        float* to = head_.statistics + 2 * (top_ + v * kLanes);
        const int64_t count = 2 * (rows_ - v * kLanes);
        store_vec(to, low, count);
        if (count > kLanes) store_vec(to + kLanes, high, count - kLanes);
      }
      for (int64_t d = 0; d < features; ++d)
        store_vec(column + d * width_, load_vec(column + d * width_) * inverse);
      copy_to_floats({column, at::kFloat, kLanes, features, 1, width_}, staging_, stride);
      head_.write(top_ + v * kLanes, std::min(kLanes, rows_ - v * kLanes), staging_, stride);
    }
  }

  const Head& head_;
  Keys& keys_;
  const Scoring& scoring_;
  const int64_t top_, rows_, vectors_, width_;
  float *queries_, *sums_, *scores_, *bias_, *keep_, *staging_;
  bool has_sums_ = false;
  std::optional<bool> can_skip_;
  Vec peak_[kTileVectors], total_[kTileVectors];
};

}  // namespace mylib
