// ATen's packed int4 for the CPU, as int4.py describes it. Vectors run along the features.
#include <mylib/integers.h>
#include <mylib/weight.h>

#include <numeric>

namespace mylib {
namespace {

constexpr int64_t kBlock = 4 * kLanes;  // features
constexpr int64_t kLead = 1024;         // bytes to prefetch ahead
#ifdef MYLIB_X86
constexpr bool kSplitsBlocks = true;
#else
constexpr bool kSplitsBlocks = false;
#endif

// Where a vector of features lies in its bytes.
enum class Nibbles { kLow, kHigh, kBoth };

// Less 8.
template <Nibbles Which>
MYLIB_INLINE Ints load_codes(const uint8_t* from) {
  if constexpr (Which == Nibbles::kLow) return (load_bytes(from) & 15) - 8;
  if constexpr (Which == Nibbles::kHigh) return (load_bytes(from) ^ -128) >> 4;
  return load_nibbles<false>(from) - 8;
}

// The scales and the offsets, which alternate.
template <class T>
MYLIB_INLINE std::pair<Vec, Vec> load_pairs(const T* from) {
  if constexpr (std::is_same_v<T, at::BFloat16>) {
    const Ints words = bits_of(Vec::loadu(from)), halves[] = {words << 16, words & -0x10000};
    return {Vec::loadu(&halves[0]), Vec::loadu(&halves[1])};
#ifdef CPU_CAPABILITY_AVX2
  } else if constexpr (std::is_same_v<T, float>) {  // with no shuffle across the halves
    const __m256 a = _mm256_loadu2_m128(from + 8, from),
                 b = _mm256_loadu2_m128(from + 12, from + 4);
    return {_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xdd)};
#endif
  } else {
    return at::vec::deinterleave2(load_vec(from), load_vec(from + kLanes));
  }
}

MYLIB_INLINE void store_transposed(Register (&square)[kLanes], float* to, int64_t stride) {
  transpose(square);
  MYLIB_UNROLL
  for (int i = 0; i < kLanes; ++i) store_vec(to + i * stride, square[i]);
}

template <class T>
class Int4Weight final : public Weight {
 public:
  explicit Int4Weight(at::TensorList parts)
      : Weight(parts[0].contiguous()), scales_(parts[1].contiguous()) {
    TORCH_CHECK(stored.dtype == at::kByte && stored.rows % 16 == 0,
                "the weight must be bytes, for a multiple of 16 features");
    TORCH_CHECK(scales_.dim() == 3 && scales_.size(0) > 0 && scales_.size(1) == stored.rows &&
                    scales_.size(2) == 2 && depth() % (32 * scales_.size(0)) == 0,
                "the scales must be [groups, features, 2], for groups of a multiple of 32");
    group_ = depth() / scales_.size(0), pairs_ = scales_.const_data_ptr<T>();
  }

  int64_t depth() const override { return 2 * stored.cols; }
  int64_t row_unit() const override { return kBlock; }

  void decode(int64_t row, int64_t rows, int64_t k, int64_t depth, float* to,
              int64_t stride) const override {
    for_each_vector(row, rows, k, [&](auto which, int64_t col, const uint8_t* from, int64_t step) {
      float* at = to + (col - row) * stride;
      for (int64_t done = k; done < k + depth;) {
        const auto [scale, offset] = load_pairs(pairs_ahead(done, col));
        for (const int64_t end = std::min(k + depth, round_up(done + 1, group_)); done < end;
             done += kLanes, at += kLanes) {
          Register square[kLanes];
          MYLIB_UNROLL
          for (int i = 0; i < kLanes; ++i, from += step)
            square[i] = fmadd(to_floats(load_codes<which.value>(from)), scale, offset);
          store_transposed(square, at, stride);
        }
      }
    });
  }

  bool has_integers() const override { return true; }
  bool has_offsets() const override { return true; }
  int64_t group() const override { return group_; }

  void widen(int64_t row, int64_t rows, int64_t first, int64_t count, Runs runs, float* to,
             int64_t stride) const override {
    const int64_t k = first * runs.size;
    for_each_vector(row, rows, k, [&](auto which, int64_t col, const uint8_t* from, int64_t step) {
      float* at = to + (col - row) * stride;
      for (int64_t done = k; done < k + count * runs.size; done += runs.size, at += 2) {
        for (const float* const end = at + runs.size / 2; at < end; at += kLanes) {
          Register square[kLanes];
          MYLIB_UNROLL
          for (int i = 0; i < kLanes; ++i, from += 2 * step) {
            const Ints even = load_codes<which.value>(from);
            const Ints pair = (even & 0xffff) | load_codes<which.value>(from + step) << 16;
            square[i] = Vec::loadu(&pair);
          }
          store_transposed(square, at, stride);
        }
        const T* const pairs = pairs_ahead(done, col);
        for (int64_t i = 0; i < kLanes; ++i)
          at[i * stride] = pairs[2 * i], at[i * stride + 1] = pairs[2 * i + 1];
      }
    });
  }

  bool has_dot() const override { return true; }

  void dot(FewRows x, int64_t row, int64_t rows, float* out, int64_t stride) const override {
    thread_local Scratch scratch;
    const int64_t groups = depth() / group_;
    float* const totals = scratch.get(x.rows * groups);
    for (int64_t i = 0; i < x.rows * groups; ++i) {
      const float* const from = x.data + i / groups * x.stride + i % groups * group_;
      Vec total(0.f);
      for (int64_t k = 0; k < group_; k += kLanes) total = total + load_vec(from + k);
      totals[i] = sum_of_lanes(total);
    }
    if (!is_finite({totals, at::kFloat, 1, x.rows * groups, 0, 1}))
      return dot_decoded(x, row, rows, out, stride);
    const int64_t most = ceil_div(x.rows, ceil_div(x.rows, kRowsAtOnce));
    for (int64_t col = row; col < row + rows; col += kBlock) {
      for (int64_t r = 0; r < x.rows; r += most) {
        const Part part{x.data + r * x.stride, x.stride, totals + r * groups,
                        out + r * stride - row, stride};
        with_constant<kRowsAtOnce>(std::min(most, x.rows - r),
                                   [&](auto count) { dot_block<count.value>(part, col); });
      }
    }
  }

 private:
  // Some rows of the input, with the sum of each of their groups, and their results.
  struct Part {
    const float* x;
    int64_t x_stride;
    const float* totals;
    float* out;
    int64_t out_stride;
  };

  int64_t width_at(int64_t col) const {
    return std::min(kBlock, stored.rows - col / kBlock * kBlock);
  }
  bool is_split(int64_t col) const { return kSplitsBlocks && width_at(col) == kBlock; }

  const uint8_t* bytes_at(int64_t k, int64_t col) const {
    const int64_t within = is_split(col) ? col % (kBlock / 2) : col % kBlock / 2;
    return static_cast<const uint8_t*>(stored.data) + col / kBlock * kBlock * stored.cols +
           k * width_at(col) / 2 + within;
  }

  const T* pairs_at(int64_t k, int64_t col) const {
    return pairs_ + 2 * (k / group_ * stored.rows + col);
  }

  // Each group's scales lie in another page, where the processor would not look for the next ones.
  const T* pairs_ahead(int64_t k, int64_t col) const {
    const T* const pairs = pairs_at(k, col);
    __builtin_prefetch(pairs + 2 * kBlock, 0, 2);
    return pairs;
  }

  // Calls body(which nibbles, feature, its bytes at the depth `k`, their step along the depth).
  template <class Body>
  void for_each_vector(int64_t row, int64_t rows, int64_t k, const Body& body) const {
    for (int64_t col = row; col < row + rows; col += kLanes) {
      const auto call = [&]<Nibbles Which>() {
        body(std::integral_constant<Nibbles, Which>(), col, bytes_at(k, col), width_at(col) / 2);
      };
      if (!is_split(col)) {
        call.template operator()<Nibbles::kBoth>();
      } else if (col % kBlock < kBlock / 2) {
        call.template operator()<Nibbles::kLow>();
      } else {
        call.template operator()<Nibbles::kHigh>();
      }
    }
  }

  // An infinity times the scale and times the offset may cancel, where times their sum it does not.
  void dot_decoded(FewRows x, int64_t row, int64_t rows, float* out, int64_t stride) const {
    std::vector<float> weights(kLanes * depth());
    for (int64_t c = 0; c < rows; c += kLanes) {
      decode(row + c, kLanes, 0, depth(), weights.data(), depth());
      for (int64_t i = 0; i < x.rows * kLanes; ++i) {
        const float* const input = x.data + i / kLanes * x.stride;
        const float* const weight = weights.data() + i % kLanes * depth();
        out[i / kLanes * stride + c + i % kLanes] =
            std::inner_product(input, input + depth(), weight, 0.0);
      }
    }
  }

  template <int Rows>
  void dot_block(const Part& part, int64_t col) const {
    if (!is_split(col)) {
      for (int64_t c = 0; c < width_at(col); c += kLanes) dot_vectors<Rows, 1>(part, col + c);
    } else if constexpr (2 * Rows <= kRowsAtOnce) {
      dot_vectors<Rows, 4>(part, col);
    } else {
      dot_vectors<Rows, 2>(part, col), dot_vectors<Rows, 2>(part, col + kLanes);
    }
  }

  // One vector, or several of low nibbles and then those that share their bytes.
  template <int Rows, int Count>
  __attribute__((noinline)) void dot_vectors(const Part& part, int64_t col) const {
    constexpr int kLoads = (Count + 1) / 2, kUnrolled = 2 * kCacheLine / kBlock;
    const int64_t step = Count > 1 ? kBlock / 2 : width_at(col) / 2, groups = depth() / group_;
    const int64_t x_stride = part.x_stride;
    const uint8_t* from = bytes_at(0, col);
    const T* pairs = pairs_at(0, col);
    const float* x = part.x;
    for (int64_t g = 0; g < groups; ++g, pairs += 2 * stored.rows) {
      for (int64_t i = 0; i < 2 * kBlock; i += kCacheLine / sizeof(T))  // as `pairs_ahead`
        __builtin_prefetch(pairs + 2 * kBlock + i, 0, 2);
      Register sums[Rows][Count];
      MYLIB_UNROLL
      for (int i = 0; i < Rows * Count; ++i) sums[i / Count][i % Count] = Vec(0.f);
      for (const float* const end = x + group_; x < end;) {
        __builtin_prefetch(from + kLead, 0, 2);
        MYLIB_UNROLL
        for (int i = 0; i < kUnrolled; ++i, ++x, from += step) {
          MYLIB_UNROLL
          for (int v = 0; v < kLoads; ++v) {
            constexpr Nibbles kFirst = Count > 1 ? Nibbles::kLow : Nibbles::kBoth;
            const Vec low = to_floats(load_codes<kFirst>(from + v * kLanes));
            const Vec high =
                Count > 1 ? to_floats(load_codes<Nibbles::kHigh>(from + v * kLanes)) : low;
            MYLIB_UNROLL
            for (int r = 0; r < Rows; ++r) {
              const Vec element(x[r * x_stride]);
              sums[r][v] = add_product(sums[r][v], element, low);
              if constexpr (Count > 1)
                sums[r][kLoads + v] = add_product(sums[r][kLoads + v], element, high);
            }
          }
        }
      }
      MYLIB_UNROLL
      for (int v = 0; v < Count; ++v) {
        const int64_t c = v % kLoads * kLanes + v / kLoads * kBlock / 2;
        const auto [scale, offset] = load_pairs(pairs + 2 * c);
        MYLIB_UNROLL
        for (int r = 0; r < Rows; ++r) {
          float* const to = part.out + r * part.out_stride + col + c;
          const Vec total(part.totals[r * groups + g]);
          store_vec(to, load_vec(to) + fmadd(Vec(sums[r][v]), scale, total * offset));
        }
      }
    }
  }

  at::Tensor scales_;
  const T* pairs_;
  int64_t group_;
};

}  // namespace

MYLIB_EXPORT Weight* mylib_format_int4(const at::TensorList& parts) {
  TORCH_CHECK(parts.size() == 2 && is_float(parts[1].scalar_type()),
              "the weight must be packed values and float scales");
  Weight* weight;
  with_float_type(parts[1].scalar_type(), [&]<class T>(T) { weight = new Int4Weight<T>(parts); });
  return weight;
}

}  // namespace mylib
