// A value a byte, with a scale and perhaps a zero point for each group of a row.
#include <mylib/weight.h>

namespace mylib {
namespace {

struct Groups {
  struct Decoder {
    Vec scale, offset;
    MYLIB_INLINE Vec operator()(Vec stored) const { return fmadd(stored, scale, offset); }
  };

  const float* scales = nullptr;
  const int8_t* zeros = nullptr;
  int64_t size = 0, per_row = 0;

  int64_t group(int64_t) const { return size; }

  MYLIB_INLINE Decoder decoder(int64_t row, int64_t index) const {
    const int64_t at = row * per_row + index;
    return {Vec(scales[at]), Vec(zeros ? -scales[at] * zeros[at] : 0.f)};
  }

  Groups from_row(int64_t row) const {
    return {scales + row * per_row, zeros ? zeros + row * per_row : nullptr, size, per_row};
  }
};

class Int8Weight final : public Weight {
 public:
  explicit Int8Weight(at::TensorList parts) : Weight(parts[0]) {
    TORCH_CHECK(stored.dtype == at::kChar && parts.size() <= 3,
                "the weight must be int8 values, a scale and a zero point");
    if (parts.size() == 1) return;
    const at::Tensor& scale = parts[1];
    const int64_t groups = scale.dim() == 2 ? scale.size(1) : 1;
    const bool by_row = groups == 1 && parts.size() == 2;
    TORCH_CHECK(
        (scale.dim() == 1 || scale.dim() == 2) && scale.size(0) == stored.rows && groups > 0 &&
            (by_row || stored.cols % (groups * kLanes) == 0),
        "the scale must have one row for each row of the weight, in groups of whole vectors");
    scale_ =
        scale.scalar_type() == at::kFloat ? scale.contiguous() : scale.to(at::kFloat).contiguous();
    if (by_row) return;
    groups_ = {scale_.const_data_ptr<float>(), nullptr, stored.cols / groups, groups};
    if (parts.size() == 2) return;
    TORCH_CHECK(parts[2].sizes() == scale.sizes(), "the zero point must have the scale's shape");
    zero_point_ = parts[2].contiguous();
    groups_.zeros = zero_point_.const_data_ptr<int8_t>();
  }

  bool only_converts() const override { return !groups_.scales; }

  const float* row_scales() const override {
    return scale_.defined() && !groups_.scales ? scale_.const_data_ptr<float>() : nullptr;
  }

  void decode(int64_t row, int64_t rows, int64_t k, int64_t depth, float* to,
              int64_t stride) const override {
    copy_to_floats(stored.block(row, rows, k, depth), to, stride);
    const Groups groups = groups_;
    for (int64_t r = row; groups.scales && r < row + rows; ++r, to += stride) {
      for (int64_t c = 0, index = k / groups.size; c < depth; ++index) {
        const Groups::Decoder decoder = groups.decoder(r, index);
        for (const int64_t end = std::min(depth, (index + 1) * groups.size - k); c < end;
             c += kLanes)
          store_vec(to + c, decoder(load_vec(to + c)));
      }
    }
  }

  bool has_dot() const override { return stored.col_stride == 1; }

  void dot(FewRows x, int64_t row, int64_t rows, float* out, int64_t stride) const override {
    const Matrix part = stored.block(row, rows, 0, stored.cols);
    if (only_converts()) return dot_rows<int8_t>(x, part, out, stride);
    dot_rows<int8_t>(x, part, out, stride, groups_.from_row(row));
  }

 private:
  at::Tensor scale_, zero_point_;
  Groups groups_;
};

}  // namespace
}  // namespace mylib

MYLIB_FORMAT(int8, mylib::Int8Weight)
