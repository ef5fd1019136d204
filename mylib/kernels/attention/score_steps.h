// Steps on a block of scores, and the band of keys outside which they rule scores out.
#pragma once

#include <mylib/steps.h>

#include "head.h"
#include "stacked.h"

namespace mylib {

// As `Band` in band.py.
struct Band {
  static constexpr int64_t kLongestAxis = 1 << 22;

  int64_t first, last;
  float ceiling;
  std::vector<int64_t> relies_on;  // slots
  std::string inside;
  bool is_tame;

  // Call it outside any task.
  static const Band& of(std::string_view text) {
    thread_local std::map<std::string, Band, std::less<>> known;
    if (const auto found = known.find(text); found != known.end()) return found->second;
    std::vector<c10::IValue> stack{std::string(text)};
    c10::Dispatcher::singleton().findSchemaOrThrow("mylib_runtime::band", "").callBoxed(stack);
    const auto bound = [&](int index) {
      const int64_t distance = stack[index].toInt();
      return std::abs(distance) < kLongestAxis ? distance : distance / kLongestAxis * kUnbounded;
    };
    if (known.size() >= 1024) known.clear();
    return known[std::string(text)] = {bound(0),
                                       bound(1),
                                       float(stack[2].toDouble()),
                                       stack[3].toIntVector(),
                                       stack[4].toStringRef(),
                                       stack[5].toBool()};
  }
};

// The parameter `softcap` as steps. Its numbers are operands, since they may change with each call.
struct SoftCap {
  static constexpr std::string_view kSteps = "scaled_tanh(x, a0, a1)";

  double cap, scale;

  Source operand(int slot) const { return Source::number(slot == kOperands ? cap : scale / cap); }
};

// Where a block of one head's scores lies.
struct Place {
  const Head& head;
  Span queries, keys;
  bool by_key = true;  // whether the block has a row for each key, or else only one row
};

class ScoreSteps {
 public:
  explicit ScoreSteps(SoftCap cap) : ScoreSteps(SoftCap::kSteps) { cap_ = cap; }

  // They read the products times `before`.
  ScoreSteps(std::string_view text, at::TensorList operands, float before) : ScoreSteps(text) {
    TORCH_CHECK(whole_.results() == 1 && !whole_.reads(kY) && !whole_.reads(kG) &&
                    whole_.operands() <= std::ssize(operands),
                "the steps must have one result, and read only what the call gives");
    for (const at::Tensor& operand : operands) {
      TORCH_CHECK(is_float(operand.scalar_type()) || operand.scalar_type() == at::kBool,
                  "an operand must hold float32, bfloat16, float16 or booleans");
      operands_.emplace_back(operand);
    }
    before_ = before;
  }

  const std::vector<Stacked>& operands() const { return operands_; }

  // A cast to a half type rounds the gradient too, which is then no slope times `g`.
  bool rounds() const { return rounds_; }

  // From now on, `run` also gives the gradient of x, and with `learned` of each float operand.
  void differentiate(bool learned) {
    std::vector<std::string> by{"x"};
    for (size_t i = 0; learned && i < operands_.size(); ++i) {
      if (is_float(operands_[i].first.dtype)) by.push_back("a" + std::to_string(i));
    }
    whole_ = Steps::parse(text_, by);
    inside_ = is_bounded() ? Steps::parse(band_.inside, by) : whole_;
  }

  // Says in `scoring` what may be skipped, given the masks that follow the steps.
  void settle(Scoring& scoring, const Stacked& bias, const Stacked& keep) const {
    const bool biased = bias.tensor.defined(), masked = keep.tensor.defined();
    const auto is_moderate = [&](int64_t slot) {
      if (slot < kOperands || !whole_.reads(slot)) return true;
      const auto [low, high] = extremes(operands_[slot - kOperands]);
      return low >= -kModerate && high <= kModerate;
    };
    if (biased || (masked && !scoring.fill)) {
      scoring.is_tame = band_.is_tame;
      for (size_t i = 0; i < operands_.size(); ++i)
        scoring.is_tame = scoring.is_tame && is_moderate(kOperands + i);
    }
    if (!is_bounded() || !std::ranges::all_of(band_.relies_on, is_moderate)) return;
    const float ceiling = band_.ceiling + (biased ? extremes(bias).second : 0);
    const float fill = masked ? scoring.fill.value_or(-kInfinity) : -kInfinity;
    if (!(ceiling < kInfinity && fill < kInfinity)) return;
    scoring.first = band_.first, scoring.last = band_.last;
    scoring.ceiling = std::max(ceiling, fill);
  }

  // Turns products into x.
  void scale(const Place& place, const float* from, float* to, int64_t stride) const {
    if (before_ == 1 && from == to) return;
    const Vec factor(before_);
    int64_t rows = place.by_key ? place.keys.size() : 1;
    int64_t cols = round_up((place.by_key ? place.queries : place.keys).size(), kLanes);
    if (cols == stride) cols *= std::exchange(rows, 1);
    for (; rows > 0; --rows, from += stride, to += stride) {
#pragma GCC unroll 4
      for (int64_t c = 0; c < cols; c += kLanes) store_vec(to + c, load_vec(from + c) * factor);
    }
  }

  // All blocks have the one stride. Without `g`, it is 1. A result may be null.
  void run(const Place& place, int64_t stride, const float* x, const float* g,
           std::span<float* const> results) const {
    const Span queries = place.queries, keys = place.keys;
    const Span inner = keys.within(queries.end - 1 + band_.first, queries.begin + band_.last + 1);
    const auto run_on = [&](const Steps& steps, Span part) {
      if (part.size() == 0 || (steps.is_identity() && results[0] == x)) return;
      const int64_t offset = (part.begin - keys.begin) * stride;
      c10::SmallVector<Target, 4> targets;
      for (float* to : results) targets.push_back(Target::floats(to ? to + offset : to, stride));
      const auto inputs = [&](int slot) {
        if (slot == kG) return g ? Source::floats(g + offset, stride) : Source::number(1);
        if (slot == kX) return Source::floats(x + offset, stride);
        Source source = by_key(slot, place.head, queries.begin, part.begin);
        if (!place.by_key) source.col_stride = std::exchange(source.row_stride, 0);
        return source;
      };
      place.by_key ? steps.run(part.size(), queries.size(), inputs, targets)
                   : steps.run(1, part.size(), inputs, targets);
    };
    if (inner.size() == keys.size()) return run_on(inside_, keys);
    if (inner.size() == 0 || !place.by_key) return run_on(whole_, keys);
    run_on(whole_, {keys.begin, inner.begin});
    run_on(inside_, inner);
    run_on(whole_, {inner.end, keys.end});
  }

  // Turns products into scores.
  void apply(const Place& place, float* block, int64_t stride) const {
    scale(place, block, block, stride);
    run(place, stride, block, nullptr, {&block, 1});
  }

 private:
  explicit ScoreSteps(std::string_view text)
      : text_(text),
        rounds_(text.find("float16(") != text.npos),
        whole_(Steps::parse(text)),
        band_(Band::of(text)),
        inside_(is_bounded() ? Steps::parse(band_.inside) : whole_) {}

  bool is_bounded() const { return band_.first > -kUnbounded || band_.last < kUnbounded; }

  // Both are NaN if there is one.
  static std::pair<float, float> extremes(const Stacked& x) {
    if (!is_float(x.first.dtype) || x.tensor.numel() == 0) return {0, 1};
    const auto [low, high] = x.without_repeats().aminmax();
    return {low.item().toFloat(), high.item().toFloat()};
  }

  Source by_key(int slot, const Head& head, int64_t query, int64_t key) const {
    if (slot == kRow) return Source::counting_across(query);
    if (slot == kCol) return Source::counting_down(key);
    if (cap_) return cap_->operand(slot);
    const Matrix operand = operands_[slot - kOperands].at(head.item, head.index);
    return Source::of(operand.block(query, 0, key, 0).transposed());
  }

  std::string_view text_;
  bool rounds_;
  Steps whole_;
  Band band_;
  Steps inside_;
  float before_ = 1;
  std::optional<SoftCap> cap_;
  std::vector<Stacked> operands_;
};

}  // namespace mylib
