// Two indices into a table a byte, with a scale for each group of a row: see table4.py.
#include <mylib/integers.h>
#include <mylib/weight.h>

namespace mylib {
namespace {

constexpr int64_t kUnit = 32;  // values that are looked up at once

class Table {
 public:
  explicit Table(const at::Tensor& table) {
    TORCH_CHECK(table.dim() == 1 && table.size(0) == 16 && is_float(table.scalar_type()),
                "the table must be 16 floats");
    copy_to_floats({table.const_data_ptr(), table.scalar_type(), 1, 16, 0, table.stride(0)},
                   values_, 0);
    for (int i = 0; i < 64; ++i) planes_[i % 4][i / 4] = reinterpret_cast<uint8_t*>(values_)[i];
  }

  MYLIB_INLINE void look_up(const uint8_t* from, Vec scale, float* to) const {
#if defined(CPU_CAPABILITY_AVX512)
    for (int64_t i = 0; i < kUnit; i += kLanes) {
      const __m512i indices = __m512i(load_nibbles<true>(from + i / 2));
      store_vec(to + i, Vec(_mm512_permutexvar_ps(indices, load_vec(values_))) * scale);
    }
#elif defined(CPU_CAPABILITY_AVX2)
    // Each byte of the floats is looked up apart. The first shuffle undoes the unpacking's order.
    const auto both_halves = [](const uint8_t* at) {
      return _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)at));
    };
    const __m256i order = _mm256_setr_epi16(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    const __m256i bytes =
        _mm256_shuffle_epi8(both_halves(from), order | _mm256_set1_epi16(-0x8000));
    const __m256i indices =
        (_mm256_srli_epi16(bytes, 4) | _mm256_slli_epi16(bytes, 8)) & _mm256_set1_epi8(15);
    const auto plane = [&](int i) { return _mm256_shuffle_epi8(both_halves(planes_[i]), indices); };
    const auto write = [&](float* at, __m256i low, __m256i high) {
      store_vec(at, Vec(_mm256_castsi256_ps(_mm256_unpacklo_epi16(low, high))) * scale);
      store_vec(at + kLanes, Vec(_mm256_castsi256_ps(_mm256_unpackhi_epi16(low, high))) * scale);
    };
    const __m256i a = plane(0), b = plane(1), c = plane(2), d = plane(3);
    write(to, _mm256_unpacklo_epi8(a, b), _mm256_unpacklo_epi8(c, d));
    write(to + 2 * kLanes, _mm256_unpackhi_epi8(a, b), _mm256_unpackhi_epi8(c, d));
#else
    for (int64_t i = 0; i < kUnit; ++i) to[i] = values_[from[i / 2] >> (i % 2 ? 0 : 4) & 15];
    for (int64_t i = 0; i < kUnit; i += kLanes) store_vec(to + i, load_vec(to + i) * scale);
#endif
  }

 private:
  float values_[16];
  uint8_t planes_[4][16];
};

class TableWeight final : public Weight {
 public:
  explicit TableWeight(at::TensorList parts)
      : Weight(checked(parts)[0].contiguous()), scale_(parts[1].contiguous()), table_(parts[2]) {
    TORCH_CHECK(stored.dtype == at::kByte && is_float(scale_.scalar_type()) && scale_.dim() == 2 &&
                    scale_.size(0) == stored.rows && scale_.size(1) > 0 &&
                    depth() % (kUnit * scale_.size(1)) == 0,
                "the weight must be bytes, with a scale for each group of a multiple of 32");
    scales_ = Matrix::of(scale_);
  }

  int64_t depth() const override { return 2 * stored.cols; }

  void decode(int64_t row, int64_t rows, int64_t k, int64_t depth, float* to,
              int64_t stride) const override {
    const int64_t group = 2 * stored.cols / scales_.cols, first = k / group;
    const Table table = table_;  // a store could otherwise change it
    with_float_type(scales_.dtype, [&]<class T>(T) {
      for (int64_t r = row; r < row + rows; ++r) {
        const uint8_t* from = static_cast<const uint8_t*>(stored.data) + r * stored.cols + k / 2;
        const T* scale = static_cast<const T*>(scales_.data) + r * scales_.cols + first;
        float* at = to + (r - row) * stride;
        for (int64_t done = k, end = first * group; done < k + depth; ++scale) {
          const Vec factor(float{*scale});
          __builtin_prefetch(from + kLead, 0, 2);
          for (end = std::min(end + group, k + depth); done < end; done += kUnit)
            table.look_up(from, factor, at), from += kUnit / 2, at += kUnit;
        }
      }
    });
  }

  bool has_dot() const override { return true; }

  void dot(FewRows x, int64_t row, int64_t rows, float* out, int64_t stride) const override {
    const int64_t at_once = dot_cols(x.rows), pitch = depth() + kLanes;
    thread_local Scratch scratch;
    float* const floats = scratch.get(at_once * pitch);
    for (int64_t r = 0; r < rows; r += at_once) {
      const int64_t count = std::min(at_once, rows - r);
      decode(row + r, count, 0, depth(), floats, pitch);
      dot_rows<float>(x, {floats, at::kFloat, count, depth(), pitch, 1}, out + r, stride);
    }
  }

 private:
  static constexpr int64_t kLead = 2048;  // bytes to prefetch ahead

  static at::TensorList checked(at::TensorList parts) {
    TORCH_CHECK(parts.size() == 3, "the weight must be indices, scales and a table");
    return parts;
  }

  at::Tensor scale_;
  Matrix scales_;
  Table table_;
};

}  // namespace
}  // namespace mylib

MYLIB_FORMAT(table4, mylib::TableWeight)
