// ATen's packed int4 for the CPU, as int4.py describes it. Vectors run along the features.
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

// In each lane, those of four depths as they are stored.
template <Nibbles Which>
MYLIB_INLINE Ints load_four_codes(const uint8_t* from, int64_t step) {
  Ints bytes{};
  MYLIB_UNROLL
  for (int i = 0; i < 4; ++i, from += step)
    bytes |= (Which == Nibbles::kBoth ? load_nibbles<false>(from) : load_bytes(from) & 255)
             << 8 * i;
  return bytes >> 4 * (Which == Nibbles::kHigh) & 0x0f0f0f0f;
}

#ifdef MYLIB_X86
// A run of 32 values times a split block's codes less 8. No value is -128, so 16 bits hold that.
MYLIB_INLINE void multiply_run(const int8_t* run, int sum, const uint8_t* block, int16_t* sums) {
  constexpr int64_t kStep = kBlock / 2, kSteps = 8;
  // Each half of a vector has every other depth.
  const __m256i pairs = _mm256_setr_m128i(_mm_set1_epi16(0x0200), _mm_set1_epi16(0x0301));
  const __m256i nibble = _mm256_set1_epi8(15);
  const __m128i middle = _mm_set1_epi16(-8 * sum);
  MYLIB_UNROLL
  for (int column = 0; column < kStep; column += 16) {
    const auto two_depths = [&](int64_t k) {
      const auto* const from = reinterpret_cast<const __m128i*>(block + k * kStep + column);
      return MYLIB_X86(_mm256_loadu2_m128i(from + 2, from), _mm256_loadu_si256((__m256i*)from));
    };
    __m256i halves[4] = {};
    MYLIB_UNROLL
    for (int i = 0; i < kSteps; ++i) {
      const __m256i values = _mm256_shuffle_epi8(
          __m256i(
              _mm256_broadcast_ss((const float*)(run + i / 4 * InputRuns::kUnitStride) + i % 4)),
          pairs);
      __builtin_prefetch(block + kLead + (column / 16 * kSteps + i) * kCacheLine, 0, 2);
      const __m256i a = two_depths(4 * i), b = two_depths(4 * i + 2);
      const __m256i low = _mm256_unpacklo_epi8(a, b), high = _mm256_unpackhi_epi8(a, b);
      const __m256i codes[] = {low, high, _mm256_srli_epi16(low, 4), _mm256_srli_epi16(high, 4)};
      MYLIB_UNROLL
      for (int v = 0; v < 4; ++v) {
        halves[v] = _mm256_add_epi16(halves[v], _mm256_maddubs_epi16(codes[v] & nibble, values));
        asm volatile("" : "+v"(halves[v]));  // or GCC would multiply all first, and spill
      }
    }
    MYLIB_UNROLL
    for (int v = 0; v < 4; ++v) {
      const __m128i both =
          _mm_add_epi16(_mm256_castsi256_si128(halves[v]), _mm256_extracti128_si256(halves[v], 1));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(sums + column + v % 2 * 8 + v / 2 * kStep),
                       _mm_add_epi16(both, middle));
    }
  }
}
#endif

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
  bool reads_in_place() const override { return true; }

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
          transpose(square);
          MYLIB_UNROLL
          for (int i = 0; i < kLanes; ++i) store_vec(at + i * stride, square[i]);
        }
      }
    });
  }

  bool has_integers() const override { return true; }
  int64_t group() const override { return group_; }

  void write_runs(int64_t row, int64_t rows, int64_t k, int64_t count, int64_t size,
                  WeightRuns& to) const override {
    to.are_nibbles = WeightRuns::can_be_nibbles(size);
    to.decoding = to.kScaledAndOffset;
    const int raised = to.middle() - 8;
    for_each_vector(row, rows, k, [&](auto which, int64_t col, const uint8_t* from, int64_t step) {
      for (int64_t i = 0; i < count * size / 4; ++i, from += 4 * step) {
        const Ints codes = add_to_bytes(load_four_codes<which.value>(from, step), raised);
        std::memcpy(&to.words[i][col - row], &codes, sizeof(codes));
      }
      for (int64_t i = 0; i < count; ++i) {
        const auto [scale, offset] = load_pairs(pairs_ahead(k + i * size, col));
        store_vec(to.runs[i].scales + col - row, scale);
        store_vec(to.runs[i].offsets + col - row, offset);
      }
    });
  }

  bool has_dot() const override { return true; }

  void dot(FewRows x, int64_t row, int64_t rows, float* out, int64_t stride) const override {
#ifdef MYLIB_X86
    if (const int64_t whole = x.runs ? rows / kBlock * kBlock : 0) {
      for (int64_t c = 0; c < whole; c += kBlock) {
        for (int64_t r = 0; r < x.rows; ++r) dot_runs(*x.runs, r, row + c, out + r * stride + c);
      }
      row += whole, rows -= whole, out += whole;
    }
#endif
    if (rows == 0) return;
    if (x.runs) return dot_runs_by_vector(*x.runs, x.rows, row, rows, out, stride);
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

  static MYLIB_INLINE void prefetch_next_block(const T* pairs) {
    MYLIB_UNROLL
    for (int64_t i = 0; i < 2 * kBlock; i += kCacheLine / sizeof(T))
      __builtin_prefetch(pairs + 2 * kBlock + i, 0, 2);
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

#ifdef MYLIB_X86
  // One row of a quantised input times a split block.
  void dot_runs(const InputRuns input, int64_t row, int64_t col, float* out) const {
    constexpr int64_t kRun = 2 * kRunUnit, kRunBytes = kRun * kBlock / 2;
    const int64_t to_next_group = 2 * stored.rows, runs_in_group = group_ / kRun;
    const T* pairs = pairs_at(0, col);
    const uint8_t* block = bytes_at(0, col);
    const int8_t* bytes = input.bytes_at(row, 0);
    const InputRun* run = &input.at(row, 0);
    for (int64_t i = 0, left = runs_in_group; i < input.count; ++i) {
      prefetch_next_block(pairs);
      alignas(kCacheLine) int16_t sums[kBlock];
      multiply_run(bytes, run->sum, block, sums);
      const Vec sum(run->sum), factor(run->scale);
      MYLIB_UNROLL
      for (int64_t c = 0; c < kBlock; c += kLanes) {
        const auto [scale, offset] = load_pairs(pairs + 2 * c);
        const Vec product = MYLIB_X86(
            _mm512_cvtepi32_ps(_mm512_cvtepi16_epi32(_mm256_load_si256((__m256i*)(sums + c)))),
            _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(_mm_load_si128((__m128i*)(sums + c)))));
        store_vec(out + c, fmadd(fmadd(product, scale, sum * offset), factor, load_vec(out + c)));
      }
      block += kRunBytes, bytes += kTileCols * kRun, run += kTileCols;
      if (--left == 0) pairs += to_next_group, left = runs_in_group;
    }
  }
#endif

  // The same for any block. As floats, a quantised input would be rounded in every term.
  void dot_runs_by_vector(const InputRuns input, int64_t count, int64_t row, int64_t rows,
                          float* out, int64_t stride) const {
    for_each_vector(row, rows, 0, [&](auto which, int64_t col, const uint8_t* from, int64_t step) {
      for (int64_t i = 0; i < input.count; ++i) {
        Ints codes[2 * kRunUnit];
        for (Ints& own : codes) own = load_codes<which.value>(from), from += step;
        const auto [scale, offset] = load_pairs(pairs_at(i * input.size, col));
        for (int64_t r = 0; r < count; ++r) {
          const int8_t* const bytes = input.bytes_at(r, i);
          Ints sums{};
          for (int64_t k = 0; k < 2 * kRunUnit; ++k) sums += codes[k] * bytes[input.offset(0, k)];
          const InputRun& run = input.at(r, i);
          const Vec product = fmadd(to_floats(sums), scale, Vec(run.sum) * offset);
          float* const to = out + r * stride + col - row;
          store_vec(to, fmadd(product, Vec(run.scale), load_vec(to)));
        }
      }
    });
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
      prefetch_next_block(pairs);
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
