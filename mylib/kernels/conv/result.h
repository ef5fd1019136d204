// What happens to a convolution's sums: the bias, a batch norm, the steps, and the store.
#pragma once

#include <mylib/blocks.h>
#include <mylib/gradients.h>
#include <mylib/product/epilogue.h>

#include "image.h"

namespace mylib {

// The part of an epilogue that a tile applies to its registers.
struct Tail {
  enum { kOffset, kScale, kShift };

  Block affine{};  // those three rows, or no data
  const float* residual = nullptr;
  int64_t residual_stride = 0;
  bool relu = false;

  template <int Pixels, int Vectors>
  MYLIB_INLINE void apply(Register (&sums)[Pixels][Vectors], int64_t top, int64_t channel) const {
    const auto each = [&](const auto& function) MYLIB_ALWAYS {
      MYLIB_UNROLL
      for (int i = 0; i < Pixels * Vectors; ++i) {
        Register& sum = sums[i % Pixels][i / Pixels];
        sum = function(Vec(sum), top + i % Pixels, channel + i / Pixels * kLanes);
      }
    };
    if (affine.data) each([&](Vec sum, int64_t, int64_t c) MYLIB_ALWAYS { return scaled(sum, c); });
    if (residual) {
      each([&](Vec sum, int64_t pixel, int64_t c)
               MYLIB_ALWAYS { return sum + load_vec(residual + pixel * residual_stride + c); });
    }
    if (relu)
      each([&](Vec sum, int64_t, int64_t) MYLIB_ALWAYS { return clamp_min(sum, Vec(0.f)); });
  }

  MYLIB_INLINE Vec scaled(Vec sum, int64_t c) const {
    return fmadd(sum + load_vec(affine[kOffset] + c), load_vec(affine[kScale] + c),
                 load_vec(affine[kShift] + c));
  }
};

// Every `stride`-th output of an axis from `first` on, `count` in all.
struct Comb {
  int64_t first, stride, count;
};

// The tensor has its channels last, so to the epilogue it is a matrix with a row for each pixel.
class Result {
 public:
  // As many floats as the steps take in one piece.
  static constexpr int64_t kBatch = 1536;

  Result(at::IntArrayRef shape, at::ScalarType dtype, std::string_view text,
         at::TensorList operands)
      : epilogue_{Steps::parse(text), {}, {}, 1}, channels_(shape[1]) {
    const Steps& steps = epilogue_.steps;
    TORCH_CHECK(steps.results() == 1 && steps.operands() <= int(operands.size()) &&
                    !steps.reads(kY) && !steps.reads(kG) && !steps.reads(kRow) &&
                    !steps.reads(kCol),
                "the steps must have one result, and read only x and the call's operands");
    const Sizes in_memory = channels_last(shape);
    for (const at::Tensor& operand : operands)
      epilogue_.operands.emplace_back(with_channels_last(operand, shape.size()), in_memory);
    tensor_ = new_output(in_memory, steps.dtype(dtype));
    epilogue_.outputs.push_back({tensor_.data_ptr(), tensor_.scalar_type(), channels_});
    Sizes strides(tensor_.strides());
    std::rotate(strides.begin() + 1, strides.end() - 1, strides.end());
    tensor_.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides);
    find_tail(text);
  }

  // `norm` is empty, or has the mean and the variance, and perhaps a weight and then a bias.
  void normalise(const Optional& bias, at::TensorList norm, float eps) {
    TORCH_CHECK(norm.size() != 1 && norm.size() <= 4, "a norm has two to four tensors");
    if (!bias && norm.empty()) return;
    enum { kMean = Tail::kShift + 1, kVariance };
    const int64_t padded = round_up(channels_, kLanes) + kLanes;
    floats_ = std::make_shared<std::vector<float>>(5 * padded);
    const Block rows = affine_.affine = tail_.affine = {floats_->data(), padded};
    std::fill_n(rows[Tail::kScale], padded, 1.f);
    if (bias) load(*bias, Tail::kOffset);
    constexpr int kRows[] = {kMean, kVariance, Tail::kScale, Tail::kShift};
    for (size_t i = 0; i < norm.size(); ++i) load(norm[i], kRows[i]);
    for (int64_t c = 0; !norm.empty() && c < channels_; c += kLanes) {
      const auto value = [&](int row) { return load_vec(rows[row] + c); };
      store_vec(rows[Tail::kOffset] + c, value(Tail::kOffset) - value(kMean));
      store_vec(rows[Tail::kScale] + c, value(Tail::kScale) / (value(kVariance) + Vec(eps)).sqrt());
    }
  }

  const at::Tensor& tensor() const { return tensor_; }

  // Only these pixels, which are then numbered as an image of their own.
  Result part(Comb rows, Comb cols) const {
    Result part = *this;
    if (rows.stride * cols.stride > 1) part.combs_ = {rows, cols}, part.is_all_in_tail_ = false;
    return part;
  }

  // The same epilogue, with other memory.
  Result into(float* floats) const {
    Result other = *this;
    other.epilogue_.outputs[0] = {floats, at::kFloat, channels_};
    return other;
  }

  // Whether a tile can write these channels to the tensor by itself.
  bool is_all_in_tail(int64_t width) const {
    return is_all_in_tail_ && epilogue_.outputs[0].dtype == at::kFloat && width % kLanes == 0;
  }

  Block output(int64_t pixel, int64_t channel) const {
    return Block{static_cast<float*>(epilogue_.outputs[0].data), channels_}.from(pixel, channel);
  }

  // For a tile that writes to `output`, or else one whose sums go on to `run_steps`.
  const Tail& tail(bool is_whole) const { return is_whole ? tail_ : affine_; }

  // For `count` pixels that follow one another. It overwrites `sums`.
  void finish(int64_t pixel, int64_t count, int64_t channel, int64_t width, Block sums) const {
    const Tail tail = affine_;
    for (int64_t c = 0; tail.affine.data && c < width; c += kLanes) {
      for (float *at = sums.data + c, *end = sums[count]; at < end; at += sums.stride)
        store_vec(at, tail.scaled(load_vec(at), channel + c));
    }
    run_steps(pixel, count, channel, width, sums);
  }

  void run_steps(int64_t pixel, int64_t count, int64_t channel, int64_t width, Block sums) const {
    if (!combs_) return epilogue_.finish(pixel, count, channel, width, sums.data, {}, sums.stride);
    const auto [rows, cols] = *combs_;
    for (int64_t done = 0, run; done < count; done += run) {
      const int64_t line = (pixel + done) / cols.count, col = (pixel + done) % cols.count;
      const int64_t row =
          line / rows.count * height_of(tensor_) + rows.first + line % rows.count * rows.stride;
      run = std::min(count - done, cols.count - col);
      run_strided(row * tensor_.size(-1) + cols.first + col * cols.stride, cols.stride, run,
                  channel, width, sums.from(done));
    }
  }

  MYLIB_INLINE void prefetch(int64_t pixel, int64_t count, int64_t channel, int64_t width) const {
    if (!combs_) epilogue_.prefetch(pixel, count, channel, width);
  }

 private:
  static Sizes channels_last(at::IntArrayRef values) {
    Sizes moved(values);
    std::rotate(moved.begin() + 1, moved.begin() + 2, moved.end());
    return moved;
  }

  static at::Tensor with_channels_last(const at::Tensor& operand, int64_t rank) {
    TORCH_CHECK(operand.dim() <= rank, "an operand has more axes than the result");
    Sizes sizes(rank - operand.dim(), 1), strides(rank - operand.dim(), 0);
    sizes.append(operand.sizes().begin(), operand.sizes().end());
    strides.append(operand.strides().begin(), operand.strides().end());
    return operand.as_strided(channels_last(sizes), channels_last(strides));
  }

  // A residual and a ReLU are most of what follows a convolution.
  void find_tail(std::string_view text) {
    const bool has_relu = text.starts_with("relu(") && text.ends_with(")");
    const std::string_view inner = has_relu ? text.substr(5, text.size() - 6) : text;
    if ((inner == "x + a0" || inner == "a0 + x") && tensor_.numel() > 0) {
      const Operand& operand = epilogue_.operands[0];
      const Source source = operand.at(0, 0);
      const bool is_even = operand.rows_from(0) == tensor_.numel() / channels_;
      if (source.dtype != at::kFloat || source.col_stride != 1 || !is_even) return;
      tail_.residual = static_cast<const float*>(source.data);
      tail_.residual_stride = source.row_stride;
    } else if (inner != "x") {
      return;
    }
    tail_.relu = has_relu, is_all_in_tail_ = true;
  }

  // Within one line of the image.
  void run_strided(int64_t pixel, int64_t step, int64_t count, int64_t channel, int64_t width,
                   Block sums) const {
    const auto input = [&](int slot) {
      if (slot == kX) return Source::floats(sums.data, sums.stride);
      Source source = epilogue_.operands[slot - kOperands].at(pixel, channel);
      source.row_stride *= step;
      return source;
    };
    Target to = epilogue_.outputs[0];
    to.data = static_cast<char*>(to.data) + (pixel * channels_ + channel) * tensor_.itemsize();
    to.stride *= step;
    epilogue_.steps.run(count, width, input, {&to, 1});
  }

  void load(const at::Tensor& values, int row) {
    TORCH_CHECK(values.dim() == 1 && values.size(0) == channels_ && is_float(values.scalar_type()),
                "a bias or a norm's tensor must have a float for each of ", channels_, " channels");
    tail_.affine.from(row).load(Rows(values));
  }

  Epilogue epilogue_;
  const int64_t channels_;
  at::Tensor tensor_;
  std::shared_ptr<std::vector<float>> floats_;
  Tail tail_, affine_;
  bool is_all_in_tail_ = false;
  std::optional<std::pair<Comb, Comb>> combs_;
};

}  // namespace mylib
