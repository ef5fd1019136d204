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
  bool reads_in_place() const override { return true; }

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

  void write_runs(int64_t row, int64_t rows, int64_t k, int64_t count, int64_t size,
                  WeightRuns& to) const override {
    const Matrix part = stored.block(row, rows, k, std::min(count * size, stored.cols - k));
    to.are_nibbles = WeightRuns::can_be_nibbles(size) && are_nibbles(part);
    for (int64_t r = 0; r < rows; r += kLanes) {
      for (int64_t c = 0; c < count * size; c += sizeof(Ints))
        write_square(part, r, c, to.middle(), &to.words[c / 4][r]);
    }
    const Groups groups = groups_;
    int zeros = 0;
    for (int64_t i = 0; groups.scales && i < count; ++i) {
      int64_t place = row * groups.per_row + (k + i * size) / groups.size;
      place = std::min(place, (row + 1) * groups.per_row - 1);  // a last run may be padding
      for (int64_t r = 0; r < rows; ++r, place += groups.per_row) {
        const int zero = groups.zeros ? groups.zeros[place] : 0;
        to.runs[i].scales[r] = groups.scales[place], to.runs[i].shifts[r] = -zero, zeros |= zero;
      }
    }
    to.decoding = zeros ? to.kShiftedAndScaled : groups.scales ? to.kScaled : to.kAsTheyAre;
  }

  bool has_dot() const override { return stored.col_stride == 1; }
  int64_t row_unit() const override { return 4; }

  void dot(FewRows x, int64_t row, int64_t rows, float* out, int64_t stride) const override {
    const Matrix part = stored.block(row, rows, 0, stored.cols);
    if (only_converts()) return dot_rows<int8_t>(x, part, out, stride);
    dot_rows<int8_t>(x, part, out, stride, groups_.from_row(row));
  }

 private:
  using Bytes = uint8_t __attribute__((vector_size(kRunUnit), aligned(1)));

  // As torchao stores int4 too.
  static bool are_nibbles(const Matrix& part) {
    if (part.col_stride != 1 || part.cols % kRunUnit) return false;
    for (int64_t r = 0; r < part.rows; ++r) {
      const auto* const from = static_cast<const Bytes*>(part.block(r, 1, 0, 0).data);
      Bytes bits{};
      for (int64_t i = 0; i < part.cols / kRunUnit; ++i) bits |= from[i] + 8;
      const auto halves = std::bit_cast<std::array<uint64_t, 2>>(bits & 0xf0);
      if (halves[0] | halves[1]) return false;
    }
    return true;
  }

  // A vector of bytes from each of kLanes rows, transposed by words. Past the edges lie zeros.
  static MYLIB_INLINE void write_square(const Matrix& part, int64_t row, int64_t col,
                                        uint8_t middle, uint32_t* to) {
    const int8_t* from =
        static_cast<const int8_t*>(part.data) + row * part.row_stride + col * part.col_stride;
    int64_t stride = part.row_stride;
    int8_t copy[kLanes][sizeof(Ints)];
    if (part.col_stride != 1 || row + kLanes > part.rows || col + sizeof(Ints) > part.cols) {
      std::memset(copy, 0, sizeof(copy));
      for (int64_t r = 0; r < std::min(kLanes, part.rows - row); ++r) {
        for (int64_t c = 0; c < std::min<int64_t>(sizeof(Ints), part.cols - col); ++c)
          copy[r][c] = from[r * stride + c * part.col_stride];
      }
      from = copy[0], stride = sizeof(Ints);
    }
    Register square[kLanes];
    MYLIB_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const Ints codes = add_to_bytes(load_ints(from + i * stride), middle);
      square[i] = Vec::loadu(&codes);
    }
    transpose(square);
    MYLIB_UNROLL
    for (int i = 0; i < kLanes; ++i) Vec(square[i]).store(to + i * kTileRows);
  }

  at::Tensor scale_, zero_point_;
  Groups groups_;
};

}  // namespace
}  // namespace mylib

MYLIB_FORMAT(int8, mylib::Int8Weight)
