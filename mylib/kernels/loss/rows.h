// Cross entropy of logits that are given, one token at a time.
#pragma once

#include <mylib/tasks.h>

#include "labels.h"

namespace mylib {

class LogitRows {
 public:
  LogitRows(const at::Tensor& logits, Labels& labels) : logits_(logits), labels_(labels) {}

  // Records each loss, and writes each token's peak and total.
  void measure(float* saved) const {
    for_each_token([&](int64_t token, float* values) {
      Statistics row;
      float picked = 0;
      for_each_piece(token, values, [&](int64_t first, int64_t count) {
        if (labels_.steps.any()) labels_.steps.apply(1, count, 0, values, values);
        row.merge(statistics_of(values, first, count));
        const int64_t at = labels_.label(token) - first;
        if (at >= 0 && at < count) picked = values[at];
      });
      labels_.record(token, row, picked);
      saved[2 * token] = row.peak, saved[2 * token + 1] = row.total;
    });
  }

  template <class T>
  void differentiate(const float* saved, const float* factors, T* out) const {
    for_each_token([&](int64_t token, float* values) {
      const Vec peak(saved[2 * token]), factor(factors[token]), soft(labels_.soft());
      const Vec mass(labels_.mass(token) / saved[2 * token + 1]), hard(labels_.hard(token));
      const bool has_steps = labels_.steps.any();
      alignas(kCacheLine) float slopes[kPiece];
      for_each_piece(token, values, [&](int64_t first, int64_t count) {
        if (has_steps)
          labels_.steps.differentiate(1, count, 0, values, values, slopes, factors[token]);
        const int64_t label = labels_.label(token) - first;
        const float* weights = labels_.weights() + first;
        T* to = out + token * labels_.classes + first;
        for (int64_t c = 0; c < count; c += kLanes) {
          const Vec z = load_vec(values + c);
          Vec result = exp_negative(z - peak) * mass - soft * load_vec(weights + c);
          if (label >= c && label < c + kLanes) [[unlikely]] {
            result = result - (hard & (Vec::arange(0.f, 1.f) == Vec(label - c)));
          }
          store_vec(to + c, result * (has_steps ? load_vec(slopes + c) : factor), count - c);
        }
      });
    });
  }

 private:
  static constexpr int64_t kPiece = 1024;

  template <class Body>
  void for_each_token(const Body& body) const {
    run_ranges(labels_.count, 16 * labels_.classes, [&](int64_t begin, int64_t end) {
      alignas(kCacheLine) float values[kPiece];
      for (int64_t token = begin; token < end; ++token) body(token, values);
    });
  }

  // Fills `values` with logits before each call.
  template <class Body>
  void for_each_piece(int64_t token, float* values, const Body& body) const {
    for (int64_t first = 0; first < labels_.classes; first += kPiece) {
      const int64_t count = std::min(kPiece, labels_.classes - first);
      copy_to_floats(logits_.block(token, 1, first, count), values, 0);
      body(first, count);
    }
  }

  Statistics statistics_of(const float* values, int64_t first, int64_t count) const {
    Statistics part;
    const auto lanes = [&](int64_t c, Vec value, float otherwise) {
      return count - c >= kLanes ? value : Vec::set(Vec(otherwise), value, count - c);
    };
    Vec peaks(part.peak), total(0.f), below(0.f), weight(0.f);
    for (int64_t c = 0; c < count; c += kLanes)
      peaks = clamp_min(lanes(c, load_vec(values + c), part.peak), peaks);
    float each[kLanes];
    peaks.store(each);
    part.peak = *std::max_element(each, each + kLanes);
    for (int64_t c = 0; c < count; c += kLanes)
      total = total + lanes(c, exp_negative(load_vec(values + c) - Vec(part.peak)), 0);
    for (int64_t c = 0; labels_.settings.smoothing && c < count; c += kLanes) {
      const Vec own = lanes(c, load_vec(labels_.weights() + first + c), 0);
      below = fmadd(own, lanes(c, Vec(part.peak) - load_vec(values + c), 0), below);
      weight = weight + own;
    }
    return {part.peak, sum_of_lanes(total), sum_of_lanes(below), sum_of_lanes(weight)};
  }

  const Rows logits_;
  Labels& labels_;
};

}  // namespace mylib
