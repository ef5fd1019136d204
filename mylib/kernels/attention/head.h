// The operands of one attention head, and how its raw scores become weights.
#pragma once

#include <mylib/math.h>
#include <mylib/matrix.h>

#include <cmath>
#include <limits>
#include <optional>

namespace mylib {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
// Running maxima start here and not at minus infinity, so that subtracting them never gives NaN.
constexpr float kLowest = std::numeric_limits<float>::lowest();

constexpr int64_t kUnbounded = int64_t{1} << 60;
// A score this far below its row's peak has a weight of zero. As in band.py.
constexpr float kErasing = 104;
// A mask that is added hides only scores up to this size. As in band.py.
constexpr float kModerate = 1e12f;

// The Frobenius norm, for contiguous rows. It is not finite if an element is not.
inline float norm_of(const Matrix& m) {
  Vec total(0.f);
  m.visit([&](auto* data) {
    const int64_t cols = m.cols, whole = cols / kLanes * kLanes;
    for (int64_t r = 0; r < m.rows; ++r, data += m.row_stride) {
      Vec sum(0.f);
      const auto add = [&](Vec value) { sum = fmadd(value, value, sum); };
      for (int64_t c = 0; c < whole; c += kLanes) add(load_vec(data + c));
      if (whole < cols) add(load_vec(data + whole, cols - whole));
      total = total + sum;
    }
  });
  return std::sqrt(sum_of_lanes(total));
}

// NaN if a value is not finite. In eager, that spreads from behind a mask as a key's NaN does.
inline float norm_of_keys(const Matrix& key, const Matrix& value) {
  return is_finite(value) ? norm_of(key) : NAN;
}

struct Span {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  Span within(int64_t from, int64_t to) const {
    from = std::clamp(from, begin, end);
    return {from, std::clamp(to, from, end)};
  }
};

class ScoreSteps;

struct Head {
  Matrix query, key, value;
  Matrix bias, keep;  // [queries, keys], or without data
  Matrix seeds;       // [queries, 2] for dropout, or without data
  Matrix out;
  float* statistics;        // each query's peak and the inverse of its total, or null
  const ScoreSteps* steps;  // or null
  int64_t item, index;
  Matrix sink{};  // [queries, 1], or without data

  // The sink's part of a query's total. An infinite one gives NaN, as in a softmax.
  float sunk(int64_t query, float peak) const {
    if (!sink.data) return 0;
    float score;
    sink.visit([&](auto* scores) { score = scores[query * sink.row_stride]; });
    return score == kInfinity ? NAN : std::exp(score - peak);
  }

  void write(int64_t top, int64_t rows, const float* values, int64_t stride) const {
    store_floats(values, stride, out.block(top, rows, 0, out.cols));
  }
};

struct Scoring {
  bool causal;
  float before, after;  // the scale applies before any steps, and otherwise as late as it can
  std::optional<float> fill;
  double dropout;
  // Unless first <= key - query <= last, no score is above the ceiling.
  int64_t first = -kUnbounded, last = kUnbounded;
  float ceiling = -kInfinity;
  // Whether moderate products give no NaN and nothing huge, so that a mask which is added hides
  // them.
  bool is_tame = true;

  Span band(Span queries, Span keys) const {
    return keys.within(queries.begin + first, queries.end + last);
  }

  // Whether all products are moderate, scaled or not, for queries and keys of these norms.
  bool are_moderate(float queries, float keys) const {
    return queries * keys * std::max(std::abs(before * after), 1.f) <= kModerate;
  }

  // Whether only the band has weight in a row whose maximum is at least `peak`.
  bool band_suffices(float peak) const { return ceiling < peak - kErasing; }

  // `keep` holds 0 and 1. Without a fill, the mask adds minus infinity and so lets a NaN through.
  MYLIB_INLINE Vec masked(Vec score, Vec keep) const {
    return Vec::blendv(score, fill ? Vec(*fill) : score - Vec(kInfinity), keep == Vec(0.f));
  }

  // Whether a masked score has no weight in a row whose maximum is at least `peak`.
  bool mask_erases(float peak) const { return fill ? *fill < peak - kErasing : is_tame; }

  // What divides a row whose weights sum to `total`. An empty row gives zeros or NaN.
  MYLIB_INLINE Vec inverse(Vec total) const {
    const Vec inverse = Vec(1.f) / total;
    return fill ? inverse : Vec::blendv(inverse, Vec(0.f), total == Vec(0.f));
  }
};

struct MaskSummary {
  int64_t first = 0, last = 0;  // the columns outside [first, last) are false in every row
  int64_t mixed = 0;            // those in [first, mixed) are true in every row
};

// For at most `Widest` columns.
template <int64_t Widest>
MaskSummary summarize(const Matrix& keep) {
  using Bytes = at::vec::Vectorized<uint8_t>;
  uint8_t any[Widest] = {}, all[Widest];
  std::fill_n(all, Widest, 1);
  const auto* row = static_cast<const uint8_t*>(keep.data);
  for (int64_t r = 0; r < (keep.row_stride ? keep.rows : 1); ++r, row += keep.row_stride) {
    int64_t c = 0;
    for (; keep.col_stride == 1 && c + Bytes::size() <= keep.cols; c += Bytes::size()) {
      const Bytes flags = Bytes::loadu(row + c);
      (Bytes::loadu(any + c) | flags).store(any + c);
      (Bytes::loadu(all + c) & flags).store(all + c);
    }
    for (; c < keep.cols; ++c)
      any[c] |= row[c * keep.col_stride], all[c] &= row[c * keep.col_stride];
  }
  MaskSummary summary{0, keep.cols};
  while (summary.last > 0 && !any[summary.last - 1]) --summary.last;
  while (summary.first < summary.last && !any[summary.first]) ++summary.first;
  summary.mixed = std::find(all + summary.first, all + summary.last, 0) - all;
  return summary;
}

}  // namespace mylib
