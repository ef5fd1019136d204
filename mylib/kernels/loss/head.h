// Cross entropy of a product, a chunk of tokens at a time.
//
// A chunk's logits are held as [classes, tokens], in blocks of classes. Vectors run along the
// tokens, so the softmax needs no sum across lanes, and a block is the left operand of both
// gradients' products as it lies. Tokens whose labels are ignored are left out.
#pragma once

#include <mylib/blocks.h>
#include <mylib/tasks.h>

#include "labels.h"

namespace mylib {

// In float32. Those that are not needed are undefined.
struct HeadGradients {
  at::Tensor x, weight, bias;
};

class Head {
 public:
  Head(const at::Tensor& x, const at::Tensor& weight, const std::optional<at::Tensor>& bias,
       Labels& labels)
      : x_(x, true),
        weight_(Matrix::of(weight)),
        labels_(labels),
        width_(x_.cols),
        padded_(round_up(width_, kLanes)),
        blocks_(ceil_div(labels.classes, kClasses)),
        threads_(threads_for(labels.count * labels.classes * width_ / 8)),
        stretches_(std::min(blocks_, threads_ > 1 ? std::max<int64_t>(threads_, 8) : 1)),
        bias_(round_up(labels.classes, kLanes), 0.f),
        has_bias_(bias) {
    if (bias) copy_to_floats(Matrix::of(bias->unsqueeze(0)), bias_.data(), 0);
  }

  // Records each loss. `factors` weight the tokens' gradients.
  HeadGradients run(const std::vector<float>& factors, bool of_x, bool of_weight, bool of_bias) {
    const std::vector<int64_t> tokens = tokens_that_matter();
    differentiates_ = of_x || of_weight || of_bias;
    const int64_t count = tokens.size(), chunks = ceil_div(count, longest_chunk());
    const int64_t size = chunks ? round_up(ceil_div(count, chunks), kLanes) : 0;
    const int64_t across = padded_ * size;
    const auto floats = [](int64_t rows, int64_t cols) {
      return new_output({rows, cols}, at::kFloat);
    };
    if (of_x) sums_.x = floats(labels_.count, padded_).zero_();
    if (of_weight) sums_.weight = floats(labels_.classes, padded_);
    if (of_weight && !chunks) sums_.weight.zero_();
    if (of_bias) sums_.bias = floats(1, labels_.classes).zero_();

    stride_ = Block::stride_for(size);
    const at::Tensor logits = floats(differentiates_ ? blocks_ * kClasses : 0, stride_);
    const at::Tensor inputs = floats(1, round_up(size, kTileRows) * padded_ + across);
    const at::Tensor parts = floats(of_x ? stretches_ : 0, across);
    logits_ = logits.data_ptr<float>(), x_parts_ = parts.data_ptr<float>();
    by_feature_ = inputs.data_ptr<float>(), by_token_ = by_feature_ + inputs.numel() - across;
    statistics_.resize(stretches_ * size), picked_.resize(size);

    for (int64_t first = 0; first < count; first += size) {
      tokens_ = tokens.data() + first, count_ = std::min(size, count - first);
      pack_inputs();
      run_tasks(stretches_, threads_, [&](int64_t stretch) { measure(stretch); });
      settle(factors);
      if (!differentiates_) continue;
      run_tasks(stretches_, threads_, [&](int64_t stretch) { differentiate(stretch, first > 0); });
      if (of_x) gather_x_parts();
    }
    for (at::Tensor* sums : {&sums_.x, &sums_.weight}) {
      if (sums->defined() && padded_ != width_) *sums = sums->narrow(1, 0, width_).contiguous();
    }
    if (of_bias) sums_.bias = sums_.bias.view({-1});
    return sums_;
  }

 private:
  static constexpr int64_t kTokens = 256, kClasses = 96, kDeepest = 384,
                           kStrip = round_up(96, kTileRows);

  // One chunk of all logits would take more memory than Inductor does. As in rules.py.
  int64_t longest_chunk() const {
    if (!differentiates_) return kTokens;
    return std::clamp(round_up(ceil_div(labels_.count, 2), 16), kTokens / 4, kTokens);
  }

  // An ignored token still matters if it holds a NaN, which eager spreads to the gradients.
  std::vector<int64_t> tokens_that_matter() const {
    std::vector<int64_t> tokens;
    for (int64_t token = 0; token < labels_.count; ++token) {
      if (labels_.counts(token) || !is_finite(x_.block(token, 1, 0, width_)))
        tokens.push_back(token);
    }
    return tokens;
  }

  // Panels of tokens as [features, tokens], and panels of features as [tokens, features].
  Block token_panel(int64_t token) const { return {by_feature_ + token * padded_, kTileRows}; }
  Panels by_token() const { return {by_token_, count_, width_}; }
  Panels x_part(int64_t stretch) const {
    return {x_parts_ + stretch * padded_ * count_, count_, width_};
  }
  int64_t first_class(int64_t stretch) const {
    return std::min(blocks_ * stretch / stretches_ * kClasses, labels_.classes);
  }
  int64_t features_at(int64_t feature) const { return std::min(kTileRows, width_ - feature); }

  void pack_inputs() const {
    run_ranges(ceil_div(width_, kTileRows), kTileRows * count_, [&](int64_t begin, int64_t end) {
      for (int64_t d = begin * kTileRows; d < end * kTileRows; d += kTileRows) {
        const Block panel = by_token().at(d);
        for (int64_t t = 0; t < count_; ++t)
          panel.from(t).load(x_.block(tokens_[t], 1, d, features_at(d)));
        for (int64_t t = 0; t < count_; t += kTileRows) {
          const Matrix part = panel.from(t).matrix(std::min(kTileRows, count_ - t), features_at(d));
          token_panel(t).from(d).load(part.transposed());
        }
      }
    });
  }

  void measure(int64_t stretch) {
    thread_local Scratch scratch;
    const Block staged{scratch.get(kClasses * (kDeepest + 16 + stride_)), kDeepest + 16};
    const int64_t slice = ceil_div(width_, ceil_div(width_, kDeepest));
    Statistics* statistics = statistics_.data() + stretch * count_;
    std::fill_n(statistics, count_, Statistics());

    for (int64_t first = first_class(stretch); first < first_class(stretch + 1);
         first += kClasses) {
      const int64_t classes = std::min(kClasses, labels_.classes - first);
      const Block z{differentiates_ ? logits_ + first * stride_ : staged[kClasses], stride_};
      for (int64_t d = 0; d < width_; d += slice) {
        Matrix part = weight_.block(first, classes, d, std::min(slice, width_ - d));
        const Matrix next = d + slice < width_ ? weight_.block(first, classes, d + slice, slice)
                                               : weight_.block(first + classes, kClasses, 0, slice);
        Prefetcher prefetcher = next.prefetcher(prefetch_steps(part, count_));
        if (part.dtype != at::kFloat || part.col_stride != 1) {
          staged.load(part);
          part = staged.matrix(part.rows, part.cols);
        }
        for (int64_t t = 0; t < count_; t += kTileRows) {
          multiply(part, token_panel(t).from(d), std::min(kTileRows, count_ - t), z.from(0, t),
                   d > 0, prefetcher);
        }
      }
      summarize(z, {staged[kClasses], stride_}, first, classes, statistics);
    }
  }

  // Adds the bias in place. The steps write to `spare`, since their gradient needs their input.
  void summarize(Block z, Block spare, int64_t first, int64_t classes, Statistics* statistics) {
    alignas(kCacheLine) float peaks[kTokens], totals[kTokens] = {}, below[kTokens] = {};
    std::fill_n(peaks, kTokens, Statistics().peak);
    const bool has_steps = labels_.steps.any(), smoothed = labels_.settings.smoothing;
    const int64_t count = count_;
    for (int64_t c = 0; c < classes && (has_bias_ || !has_steps); ++c) {
      const Vec bias(bias_[first + c]);
      float* row = z[c];
      for (int64_t t = 0; t < count; t += kLanes) {
        const Vec value = load_vec(row + t) + bias;
        store_vec(row + t, value);
        if (!has_steps) store_vec(peaks + t, clamp_min(value, load_vec(peaks + t)));
      }
    }
    if (has_steps) {
      labels_.steps.apply(classes, count, z.stride, z.data, spare.data);
      z = spare;
    }
    for (int64_t c = 0; c < classes && has_steps; ++c) {
      for (int64_t t = 0; t < count; t += kLanes)
        store_vec(peaks + t, clamp_min(load_vec(z[c] + t), load_vec(peaks + t)));
    }
    for (int64_t t = 0; t < count; t += kLanes) {
      const Vec peak = load_vec(peaks + t);
      Vec total(0.f), distance(0.f);
      for (int64_t start = 0; start < classes; start += 16) {  // two levels bound the rounding
        Vec part(0.f), own(0.f);
        for (int64_t c = start; c < std::min(start + 16, classes); ++c) {
          const Vec shifted = load_vec(z[c] + t) - peak;
          part = part + exp_negative(shifted);
          if (smoothed) own = fmadd(Vec(labels_.weights()[first + c]), shifted, own);
        }
        total = total + part, distance = distance - own;
      }
      store_vec(totals + t, total), store_vec(below + t, distance);
    }
    const double weight = smoothed ? labels_.weight_of(first, classes) : 0;
    for (int64_t t = 0; t < count; ++t) {
      statistics[t].merge({peaks[t], totals[t], below[t], weight});
      const int64_t at = labels_.label(tokens_[t]) - first;
      if (at >= 0 && at < classes) picked_[t] = z[at][t];
    }
  }

  void settle(const std::vector<float>& factors) {
    for (float* column : {peak_, mass_, factor_}) std::fill_n(column, kTokens, 0.f);
    for (int64_t t = 0; t < count_; ++t) {
      Statistics row;
      for (int64_t stretch = 0; stretch < stretches_; ++stretch)
        row.merge(statistics_[stretch * count_ + t]);
      labels_.record(tokens_[t], row, picked_[t]);
      factor_[t] = factors[tokens_[t]];
      peak_[t] = row.peak, mass_[t] = factor_[t] * labels_.mass(tokens_[t]) / row.total;
    }
  }

  // Writes the gradient of a block of logits, which it may overwrite.
  void to_gradient(Block z, int64_t first, int64_t classes, Block gradient) const {
    const int64_t count = count_;
    const bool has_steps = labels_.steps.any();
    if (has_steps)  // their slopes take the place of the logits
      labels_.steps.differentiate(classes, count, z.stride, z.data, gradient.data, z.data);
    const Block values = has_steps ? gradient : z;
    for (int64_t c = 0; c < classes; ++c) {
      const Vec soft(-labels_.soft() * labels_.weights()[first + c]);
      for (int64_t t = 0; t < count; t += kLanes) {
        __builtin_prefetch(z[c + 4] + t, 0, 3);
        const Vec share = exp_negative(load_vec(values[c] + t) - load_vec(peak_ + t));
        const Vec result = fmadd(share, load_vec(mass_ + t), soft * load_vec(factor_ + t));
        store_vec(gradient[c] + t, result);
      }
    }
    for (int64_t t = 0; t < count; ++t) {
      if (const int64_t at = labels_.label(tokens_[t]) - first; at >= 0 && at < classes)
        gradient[at][t] -= factor_[t] * labels_.hard(tokens_[t]);
    }
    for (int64_t c = 0; c < classes && has_steps; ++c) {
      for (int64_t t = 0; t < count; t += kLanes)
        store_vec(gradient[c] + t, load_vec(gradient[c] + t) * load_vec(z[c] + t));
    }
  }

  void differentiate(int64_t stretch, bool accumulate) const {
    thread_local Scratch scratch;
    const Block gradient{scratch.get(kClasses * (stride_ + kStrip)), stride_};
    for (int64_t first = first_class(stretch); first < first_class(stretch + 1);
         first += kClasses) {
      const int64_t classes = std::min(kClasses, labels_.classes - first);
      to_gradient({logits_ + first * stride_, stride_}, first, classes, gradient);
      const Matrix by_class = gradient.matrix(classes, count_);
      for (int64_t c = 0; sums_.bias.defined() && c < classes; ++c) {
        sums_.bias.data_ptr<float>()[first + c] +=
            std::accumulate(gradient[c], gradient[c] + count_, 0.0);
      }
      for (int64_t d = 0; d < width_; d += kStrip) {
        const int64_t features = std::min(kStrip, width_ - d);
        const bool last = d + kStrip >= width_;
        if (sums_.x.defined()) {
          const Panels weights{gradient[kClasses], classes, features};
          weights.load(weight_.block(first, classes, d, features));
          const Matrix next = weight_.block(last ? first + classes : first, kClasses,
                                            last ? 0 : d + kStrip, kStrip);
          add_to_x(by_class.transposed(), weights, x_part(stretch).part(d, features),
                   first > first_class(stretch), next);
        }
        if (sums_.weight.defined()) {
          const Block out{sums_.weight.data_ptr<float>(), padded_};
          add_to_weight(by_class, by_token().part(d, features), out.from(first, d), accumulate);
        }
      }
    }
  }

  static void add_to_x(const Matrix& gradient, const Panels& weights, const Panels& out,
                       bool accumulate, const Matrix& next) {
    Prefetcher ahead = next.prefetcher(prefetch_steps(gradient, weights.cols));
    for (int64_t d = 0; d < weights.cols; d += kTileRows) {
      const int64_t width = std::min(kTileRows, weights.cols - d);
      multiply(gradient, weights.at(d), width, out.at(d), accumulate, ahead);
    }
  }

  // A few classes at a time, so that each far row of the result is visited once.
  static void add_to_weight(const Matrix& gradient, const Panels& inputs, Block out,
                            bool accumulate) {
    for (int64_t c = 0; c < gradient.rows; c += kTileCols) {
      const Matrix band =
          gradient.block(c, std::min<int64_t>(kTileCols, gradient.rows - c), 0, gradient.cols);
      Prefetcher ahead = out.from(c + kTileCols)
                             .matrix(kTileCols, inputs.cols)
                             .prefetcher(prefetch_steps(band, inputs.cols));
      multiply(band, inputs, out.from(c), accumulate, ahead);
    }
  }

  void gather_x_parts() const {
    const Block out{sums_.x.data_ptr<float>(), padded_};
    run_ranges(count_, stretches_ * width_, [&](int64_t begin, int64_t end) {
      for (int64_t t = begin; t < end; ++t) {
        for (int64_t d = 0; d < width_; d += kLanes) {
          const int64_t within = d % kTileRows;
          Vec sum(0.f);
          for (int64_t stretch = 0; stretch < stretches_; ++stretch)
            sum = sum + load_vec(x_part(stretch).at(d - within)[t] + within);
          store_vec(out[tokens_[t]] + d, sum);
        }
      }
    });
  }

  const Rows x_;
  const Matrix weight_;
  Labels& labels_;
  // The classes are cut into a fixed list of stretches, so that sums do not depend on timing.
  const int64_t width_, padded_, blocks_, threads_, stretches_;
  std::vector<float> bias_;
  const bool has_bias_;
  HeadGradients sums_;
  bool differentiates_;

  // The present chunk.
  const int64_t* tokens_;
  int64_t count_, stride_;
  float *logits_, *by_feature_, *by_token_, *x_parts_;
  std::vector<Statistics> statistics_;
  std::vector<float> picked_;
  float peak_[kTokens], mass_[kTokens], factor_[kTokens];
};

}  // namespace mylib
