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

  bool has_integers() const override { return true; }
  int64_t group() const override { return groups_.per_row > 1 ? groups_.size : 0; }

  void widen(int64_t row, int64_t rows, int64_t first, int64_t count, Runs runs, float* to,
             int64_t stride) const override {
    const Groups groups = groups_;
    for (int64_t r = 0; r < rows; ++r) {
      const int8_t* const from = static_cast<const int8_t*>(stored.block(row + r, 1, 0, 0).data);
      float* at = to + r * stride;
      const float* const end = at + count * runs.words();
      int64_t k = first * runs.size, index = groups.scales ? k / groups.size : 0;
      for (; at < end; at += runs.words(), k += runs.size) {
        index += groups.per_row > 1 && k >= (index + 1) * groups.size;
        const int64_t place = (row + r) * groups.per_row + index;
        widen_run(from + k * stored.col_stride, std::min(runs.size, stored.cols - k), runs.size,
                  groups.zeros ? groups.zeros[place] : 0, reinterpret_cast<int16_t*>(at));
        at[runs.size / 2] = groups.scales ? groups.scales[place] : 1;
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
  // `count` values less `zero`, and then zeros up to `size`.
  MYLIB_INLINE void widen_run(const int8_t* from, int64_t count, int64_t size, int16_t zero,
                              int16_t* to) const {
    const int64_t stride = stored.col_stride;
    int64_t i = 0;
#ifdef MYLIB_X86
    for (; stride == 1 && i + 16 <= count; i += 16) {
      const __m256i wide = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)(from + i)));
      _mm256_storeu_si256((__m256i*)(to + i), _mm256_sub_epi16(wide, _mm256_set1_epi16(zero)));
    }
#endif
    for (; i < size; ++i) to[i] = i < count ? from[i * stride] - zero : 0;
  }

  at::Tensor scale_, zero_point_;
  Groups groups_;
};

}  // namespace
}  // namespace mylib

MYLIB_FORMAT(int8, mylib::Int8Weight)
