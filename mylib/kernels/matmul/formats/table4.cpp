// Two indices into a table a byte, with a scale for each group of a row: see table4.py and bnb.py.
#include <mylib/weight.h>

namespace mylib {
namespace {

constexpr int64_t kUnit = 32;  // values that are looked up at once

class Table {
 public:
  explicit Table(const Matrix& values) {
    copy_to_floats(values, values_, 0);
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
#elif defined(MYLIB_NEON)
    // Each byte of the floats is looked up apart.
    const uint8x16_t bytes = vld1q_u8(from);
    const uint8x16x2_t indices = vzipq_u8(bytes >> 4, bytes & 15);
    MYLIB_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto plane = [&](int i) { return vqtbl1q_u8(vld1q_u8(planes_[i]), indices.val[half]); };
      const uint8x16x2_t low = vzipq_u8(plane(0), plane(1)), high = vzipq_u8(plane(2), plane(3));
      MYLIB_UNROLL
      for (int i = 0; i < 2; ++i, to += 2 * kLanes) {
        const uint16x8x2_t floats = vzipq_u16(uint16x8_t(low.val[i]), uint16x8_t(high.val[i]));
        store_vec(to, Vec(float32x4_t(floats.val[0])) * scale);
        store_vec(to + kLanes, Vec(float32x4_t(floats.val[1])) * scale);
      }
    }
#else
    for (int64_t i = 0; i < kUnit; ++i) to[i] = values_[from[i / 2] >> (i % 2 ? 0 : 4) & 15];
    for (int64_t i = 0; i < kUnit; i += kLanes) store_vec(to + i, load_vec(to + i) * scale);
#endif
  }

 private:
  float values_[16];
  uint8_t planes_[4][16];
};

Matrix vector_of(const at::Tensor& tensor, int64_t least, const char* name) {
  TORCH_CHECK(tensor.dim() == 1 && tensor.size(0) >= least && is_float(tensor.scalar_type()), name,
              " must be ", least, " floats");
  return {tensor.const_data_ptr(), tensor.scalar_type(), 1, least, 0, tensor.stride(0)};
}

// Scales that are bytes themselves, as bitsandbytes nests them.
struct NestedScales {
  static constexpr int64_t kBlock = 256;
  at::Tensor outer;
  float table[256], offset;

  NestedScales(at::TensorList parts, int64_t count) : offset(parts[2].item<float>()) {
    vector_of(parts[0], ceil_div(count, kBlock), "the scales' scales");
    outer = parts[0].to(at::kFloat).contiguous();
    copy_to_floats(vector_of(parts[1], 256, "the scales' table"), table, 0);
  }
};

class TableWeight final : public Weight {
 public:
  // The bytes, the scales, and perhaps the three tensors that decode those.
  TableWeight(at::TensorList parts, const Matrix& table)
      : Weight(parts[0].contiguous()), scale_(parts[1].contiguous()), table_(table) {
    const bool is_nested = parts.size() == 5;
    TORCH_CHECK(
        stored.dtype == at::kByte && scale_.dim() == 2 &&
            (is_nested ? scale_.scalar_type() == at::kByte : is_float(scale_.scalar_type())) &&
            scale_.size(0) == stored.rows && scale_.size(1) > 0 &&
            depth() % (kUnit * scale_.size(1)) == 0,
        "the weight must be bytes, with a scale for each group of a multiple of 32");
    scales_ = Matrix::of(scale_);
    if (is_nested) nested_.emplace(parts.slice(2), scale_.numel());
  }

  int64_t depth() const override { return 2 * stored.cols; }

  void decode(int64_t row, int64_t rows, int64_t k, int64_t depth, float* to,
              int64_t stride) const override {
    const int64_t group = 2 * stored.cols / scales_.cols, first = k / group;
    const Table table = table_;  // a store could otherwise change it
    with_scales([&](const auto& scale_at) {
      for (int64_t r = row; r < row + rows; ++r) {
        const uint8_t* from = static_cast<const uint8_t*>(stored.data) + r * stored.cols + k / 2;
        uint64_t place = r * scales_.cols + first;
        float* at = to + (r - row) * stride;
        for (int64_t done = k, end = first * group; done < k + depth; ++place) {
          const Vec factor(scale_at(place));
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

  template <class Body>
  void with_scales(const Body& body) const {
    if (nested_) {
      const float* const outer = nested_->outer.const_data_ptr<float>();
      return body([&, codes = static_cast<const uint8_t*>(scales_.data)](uint64_t i) {
        return nested_->table[codes[i]] * outer[i / NestedScales::kBlock] + nested_->offset;
      });
    }
    with_float_type(scales_.dtype, [&]<class T>(T) {
      body([scales = static_cast<const T*>(scales_.data)](uint64_t i) { return float{scales[i]}; });
    });
  }

  at::Tensor scale_;
  Matrix scales_;
  std::optional<NestedScales> nested_;
  Table table_;
};

Weight* with_own_table(at::TensorList parts, const float (&table)[16]) {
  TORCH_CHECK(parts.size() == 2 || parts.size() == 5, "the weight must be indices and scales");
  return new TableWeight(parts, {table, at::kFloat, 1, 16, 0, 1});
}

}  // namespace

MYLIB_EXPORT Weight* mylib_format_table4(const at::TensorList& parts) {
  TORCH_CHECK(parts.size() == 3, "the weight must be indices, scales and a table");
  return new TableWeight(parts.slice(0, 2), vector_of(parts[2], 16, "the table"));
}

MYLIB_EXPORT Weight* mylib_format_nf4(const at::TensorList& parts) {
  return with_own_table(
      parts, {-1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
              -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0,
              0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
              0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1});
}

MYLIB_EXPORT Weight* mylib_format_fp4(const at::TensorList& parts) {
  float table[16] = {0, 0.0625, 8, 12, 4, 6, 2, 3};
  for (int i = 0; i < 8; ++i) table[i + 8] = -(table[i] /= 12);
  return with_own_table(parts, table);
}

}  // namespace mylib
