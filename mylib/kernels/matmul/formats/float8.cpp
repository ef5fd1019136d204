// An 8-bit float a byte, with perhaps a scale for each row.
#include <mylib/weight.h>

namespace mylib {
namespace {

// Both types become a half by moving their bits, subnormal numbers too.
using Halves = int16_t __attribute__((vector_size(2 * kLanes)));

MYLIB_INLINE Halves load_halves(const void* from) {
#ifdef MYLIB_X86
  return Halves(MYLIB_X86(_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)from)),
                          _mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from))));
#elif defined(MYLIB_NEON)
  uint32_t word;
  std::memcpy(&word, from, sizeof(word));
  return Halves(vget_low_s16(vmovl_s8(vcreate_s8(word))));
#else
  Halves values;
  for (int i = 0; i < kLanes; ++i) values[i] = static_cast<const int8_t*>(from)[i];
  return values;
#endif
}

struct E5M2 {
  static constexpr float kFactor = 1;
  uint8_t bits;
};

// It reads as its value over `kFactor`, since its exponent's bias is 8 less than a half's.
struct E4M3 {
  static constexpr float kFactor = 256;
  uint8_t bits;
};

MYLIB_INLINE Vec load_vec(const E5M2* from) {
  const Halves halves = load_halves(from) << 8;
  return mylib::load_vec(reinterpret_cast<const at::Half*>(&halves));
}

MYLIB_INLINE Vec load_vec(const E4M3* from) {
  // The sign has spread to the exponent's top bit. The sum carries into that only for a NaN.
  Halves halves = load_halves(from) << 7;
  halves ^= (halves + 0x80) & 0x4000;
  return mylib::load_vec(reinterpret_cast<const at::Half*>(&halves));
}

class Float8Weight final : public Weight {
 public:
  explicit Float8Weight(at::TensorList parts) : Weight(parts[0]), scales_(stored.rows, 1.f) {
    TORCH_CHECK((stored.dtype == at::kFloat8_e4m3fn || stored.dtype == at::kFloat8_e5m2) &&
                    parts.size() <= 2,
                "the weight must be 8-bit floats and a scale");
    if (parts.size() == 2) {
      const at::Tensor& scale = parts[1];
      TORCH_CHECK(scale.dim() == 1 && scale.size(0) == stored.rows && is_float(scale.scalar_type()),
                  "the scale must have one float for each row of the weight");
      scales_.resize(round_up(stored.rows, kLanes));
      const Matrix row{scale.const_data_ptr(), scale.scalar_type(), 1, stored.rows, 0,
                       scale.stride(0)};
      copy_to_floats(row, scales_.data(), 0);
    }
    with_type([&](auto type) {
      for (float& scale : scales_) scale *= type.kFactor;
    });
  }

  const float* row_scales() const override { return scales_.data(); }

  void decode(int64_t row, int64_t rows, int64_t k, int64_t depth, float* to,
              int64_t stride) const override {
    const Matrix part = stored.block(row, rows, k, depth);
    with_type([&]<class T>(T) {
      const T* from = static_cast<const T*>(part.data);
      for (int64_t r = 0; r < part.rows; ++r, from += part.row_stride, to += stride) {
        int64_t c = 0;
        for (; part.col_stride == 1 && c + kLanes <= part.cols; c += kLanes)
          store_vec(to + c, load_vec(from + c));
        for (; c < part.cols; c += kLanes) {
          T lanes[kLanes] = {};
          for (int64_t i = 0; i < std::min(kLanes, part.cols - c); ++i)
            lanes[i] = from[(c + i) * part.col_stride];
          store_vec(to + c, load_vec(lanes));
        }
      }
    });
  }

  bool has_dot() const override { return stored.col_stride == 1; }

  void dot(FewRows x, int64_t row, int64_t rows, float* out, int64_t stride) const override {
    const Matrix part = stored.block(row, rows, 0, stored.cols);
    with_type([&]<class T>(T) { dot_rows<T>(x, part, out, stride); });
  }

 private:
  template <class Body>
  void with_type(const Body& body) const {
    stored.dtype == at::kFloat8_e5m2 ? body(E5M2{}) : body(E4M3{});
  }

  std::vector<float> scales_;
};

}  // namespace
}  // namespace mylib

MYLIB_FORMAT(float8, mylib::Float8Weight)
