// A weight as a product sees it, whatever its format. Floats are the plainest format.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <mylib/few_rows.h>
#include <mylib/primitive.h>
#include <mylib/runs.h>

#include <map>

namespace mylib {

// A format derives from this, and its file ends in MYLIB_FORMAT(name, Class).
class Weight {
 public:
  // As it lies in memory, with one row for each output column.
  Matrix stored;

  explicit Weight(const at::Tensor& values) : values_(values) {
    TORCH_CHECK(values.dim() == 2, "the weight must be a matrix");
    stored = Matrix::of(values);
  }
  explicit Weight(const Matrix& stored) : stored(stored) {}
  virtual ~Weight() = default;

  // Call it outside any task: a format's first use builds it. A slash ends the weight's name.
  static std::shared_ptr<const Weight> open(std::string_view format, at::TensorList parts);

  virtual int64_t depth() const { return stored.cols; }

  // Whether `stored` holds floats, or at least numbers that `decode` does nothing to but convert.
  // A product may then read it as it likes.
  bool is_plain() const { return only_converts() && is_float(stored.dtype) && !row_scales(); }
  virtual bool only_converts() const { return false; }

  // Writes a block as floats, with each row padded to whole vectors. `k` is a multiple of 32, and
  // `row` of 16.
  virtual void decode(int64_t row, int64_t rows, int64_t k, int64_t depth, float* to,
                      int64_t stride) const = 0;

  // out[r][n] = x[r] . weight[row + n], for `rows` of the weight. `out` starts as zeros.
  virtual void dot(FewRows x, int64_t row, int64_t rows, float* out, int64_t stride) const {}
  virtual bool has_dot() const { return false; }
  virtual int64_t row_unit() const { return 16; }  // of which `dot` gets whole ones

  // As `decode`, but `count` runs of `size`, for the integer tile. No run crosses a `group`.
  virtual void write_runs(int64_t row, int64_t rows, int64_t k, int64_t count, int64_t size,
                          WeightRuns& to) const {}
  virtual bool has_integers() const { return false; }
  virtual int64_t group() const { return 0; }  // for a whole row

  // Whether opening it read no element, other than through ATen. It then sees later writes.
  virtual bool reads_in_place() const { return false; }

  // A factor for each row, which all of these leave for after the sum. Or null.
  virtual const float* row_scales() const { return nullptr; }

 private:
  at::Tensor values_;
};

class FloatWeight final : public Weight {
 public:
  explicit FloatWeight(const at::Tensor& values) : Weight(values) {
    TORCH_CHECK(is_float(stored.dtype), "the weight must be float32, bfloat16 or float16");
  }
  explicit FloatWeight(const Matrix& stored) : Weight(stored) {}

  bool only_converts() const override { return true; }
  bool reads_in_place() const override { return true; }

  void decode(int64_t row, int64_t rows, int64_t k, int64_t depth, float* to,
              int64_t stride) const override {
    copy_to_floats(stored.block(row, rows, k, depth), to, stride);
  }

  bool has_dot() const override { return stored.col_stride == 1 || stored.row_stride == 1; }
  int64_t row_unit() const override { return stored.col_stride == 1 ? 4 : 16; }

  void dot(FewRows x, int64_t row, int64_t rows, float* out, int64_t stride) const override {
    const Matrix part = stored.block(row, rows, 0, stored.cols);
    if (part.col_stride == 1) return dot_rows(x, part, out, stride);
    combine_rows(x, part.transposed(), stored.rows, out, stride);
  }
};

// The format "name.T", for a gradient's product, which sums over the rows of such a weight.
class TransposedWeight final : public Weight {
 public:
  // No stride is 1, so nothing reads `stored` by itself.
  explicit TransposedWeight(std::shared_ptr<const Weight> base)
      : Weight(Matrix{base->stored.data, at::kByte, base->depth(), base->stored.rows, 0, 0}),
        base_(std::move(base)) {}

  void decode(int64_t row, int64_t rows, int64_t k, int64_t depth, float* to,
              int64_t stride) const override {
    const int64_t first = row / 32 * 32;
    const int64_t width = std::min(round_up(row + rows, 32), stored.rows) - first;
    const int64_t pitch = round_up(width, kLanes);
    thread_local Scratch scratch;
    float* const floats = scratch.get(depth * pitch);
    base_->decode(k, depth, first, width, floats, pitch);
    const float* const scales = base_->row_scales();
    for (int64_t r = 0; scales && r < depth; ++r) {
      for (float* at = floats + r * pitch; at < floats + (r + 1) * pitch; at += kLanes)
        store_vec(at, load_vec(at) * Vec(scales[k + r]));
    }
    copy_to_floats({floats + row - first, at::kFloat, rows, depth, 1, pitch}, to, stride);
  }

 private:
  std::shared_ptr<const Weight> base_;
};

inline std::shared_ptr<const Weight> Weight::open(std::string_view format, at::TensorList parts) {
  format = format.substr(0, format.find('/'));
  if (format.ends_with(".T"))
    return std::make_shared<TransposedWeight>(open(format.substr(0, format.size() - 2), parts));
  if (format == "float") {
    TORCH_CHECK(parts.size() == 1, "a float weight is one tensor");
    return std::make_shared<FloatWeight>(parts[0]);
  }
  using Opener = Weight* (*)(const at::TensorList&);
  thread_local std::map<std::string, Opener, std::less<>> known;
  auto found = known.find(format);
  if (found == known.end()) {
    std::vector<c10::IValue> stack{std::string(format)};
    c10::Dispatcher::singleton().findSchemaOrThrow("mylib_runtime::format", "").callBoxed(stack);
    found = known.emplace(format, reinterpret_cast<Opener>(stack[0].toInt())).first;
  }
  TORCH_CHECK(!parts.empty(), "the weight has no tensors");
  return std::shared_ptr<const Weight>(found->second(parts));
}

}  // namespace mylib

#define MYLIB_FORMAT(name, Class)                                                \
  MYLIB_EXPORT mylib::Weight* mylib_format_##name(const at::TensorList& parts) { \
    return new Class(parts);                                                     \
  }
