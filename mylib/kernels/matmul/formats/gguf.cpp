// Products with GGUF's blocks, where they lie.
#include <mylib/math.h>
#include <mylib/weight.h>

#include "gguf_blocks.h"

namespace mylib {
namespace {

// A few streams of memory side by side arrive faster than one.
class NextRows {
 public:
  // For the rows that follow the tile at `row`.
  NextRows(const Matrix& stored, int64_t row)
      : next_(static_cast<const char*>(stored.data) + (row + kLanes) * stored.row_stride) {}

  template <int Bytes>
  MYLIB_INLINE void step() {
    MYLIB_UNROLL
    for (int i = 0; i < Bytes; i += kCacheLine) __builtin_prefetch(next_ + i, 0, 2);
    next_ += Bytes;
  }

 private:
  const char* next_;
};

template <class Block>
class BlockWeight final : public Weight {
 public:
  // With `in_halves`, each step of the decoding rounds to float16.
  BlockWeight(at::TensorList parts, bool in_halves)
      : Weight(parts[0].contiguous()), in_halves_(in_halves) {
    TORCH_CHECK(parts.size() == 1 && stored.dtype == at::kByte && stored.cols % Block::kBytes == 0,
                "the weight must be one tensor of bytes, with whole blocks in each row");
  }

  int64_t depth() const override { return stored.cols / Block::kBytes * Block::kSize; }
  bool reads_in_place() const override { return true; }

  void decode(int64_t row, int64_t rows, int64_t k, int64_t depth, float* to,
              int64_t stride) const override {
    for (int64_t r = 0; r < rows; r += kLanes) {
      for_each_run(row + r, k, depth, [&](const Block& block, int run, int64_t done) {
        const auto write = in_halves_ ? write_floats<true> : write_floats<false>;
        write(block, run, std::min(kLanes, rows - r), to + r * stride + done, stride);
      });
    }
  }

  bool has_integers() const override { return !in_halves_; }
  int64_t group() const override { return Block::kRun; }

  void write_runs(int64_t row, int64_t rows, int64_t k, int64_t count, int64_t size,
                  WeightRuns& to) const override {
    to.are_nibbles = WeightRuns::can_be_nibbles(size) && Block::kBits <= 5;
    const int raised = to.are_nibbles ? 0 : 128 - Block::kMiddle;
    const int shift = to.middle() - Block::kMiddle - raised;
    to.decoding = Block::kHasOffsets ? to.kScaledAndOffset
                  : shift            ? to.kShiftedAndScaled
                                     : to.kScaled;
    for (int64_t r = 0; r < rows; r += kLanes) {
      for_each_run(row + r, k, count * size, [&](const Block& block, int run, int64_t done) {
        MYLIB_UNROLL
        for (int word = 0; word < kWords; ++word) {
          const Ints codes = add_to_bytes(block.codes(run, word), raised);
          std::memcpy(&to.words[done / 4 + word][r], &codes, sizeof(codes));
        }
        auto& own = to.runs[done / Block::kRun];
        store_vec(own.scales + r, block.scale(run));
        if (Block::kHasOffsets) {
          store_vec(own.offsets + r, fmadd(Vec(shift), block.scale(run), block.offset(run)));
        } else {
          store_vec(own.shifts + r, Vec(shift));
        }
      });
    }
  }

  bool has_dot() const override { return true; }

  void dot(FewRows x, int64_t row, int64_t rows, float* out, int64_t stride) const override {
    const int64_t at_once = in_halves_ ? 1 : kMostRows;
    for (int64_t c = 0; c < rows; c += kLanes) {
      for (int64_t r = 0; r < x.rows; r += at_once) {
        with_constant<kMostRows>(std::min(at_once, x.rows - r), [&](auto count) {
          constexpr int kRows = count.value;
          const float* const floats = x.data + r * x.stride;
          Register sums[kRows];
          if (x.runs) {
            dot_integers<kRows>(*x.runs, r, row + c, sums);
          } else if (in_halves_) {
            dot_floats<1, true>(floats, x.stride, row + c, sums);
          } else {
            dot_floats<kRows, false>(floats, x.stride, row + c, sums);
          }
          for (int i = 0; i < kRows; ++i) store_vec(out + (r + i) * stride + c, sums[i], rows - c);
        });
      }
    }
  }

 private:
  static constexpr int kWords = Block::kRun / 4, kMostRows = 3;
  // So many runs in a row make each shift of the codes a constant.
  static constexpr int kUnrolled = std::min(Block::kRuns, Block::kRun == 16 ? 8 : 2);

  // Calls body(block, its run, how many values came before).
  MYLIB_INLINE void for_each_run(int64_t row, int64_t k, int64_t depth, const auto& body) const {
    const LaneRows rows(stored, row);
    for (int64_t done = 0; done < depth;) {
      const Block block(rows, (k + done) / Block::kSize * Block::kBytes);
      for (int run = (k + done) % Block::kSize / Block::kRun; run < Block::kRuns && done < depth;
           ++run, done += Block::kRun)
        body(block, run, done);
    }
  }

  // Calls body(block, its run) along whole rows, and flush() now and then: summing in two levels
  // keeps the error of a long product small.
  MYLIB_INLINE void stream(int64_t row, const auto& body, const auto& flush) const {
    constexpr int64_t kSpan = 512 / Block::kSize * Block::kBytes;
    const LaneRows rows(stored, row);
    NextRows ahead(stored, row);
    for (int64_t at = 0, bytes = stored.cols; at < bytes; flush()) {
      for (const int64_t end = std::min(bytes, at + kSpan); at < end; at += Block::kBytes) {
        const Block block(rows, at);
#pragma GCC unroll 1
        for (int first = 0; first < Block::kRuns; first += kUnrolled) {
          int run = first / kUnrolled * kUnrolled;
          repeat<kUnrolled>([&]() MYLIB_ALWAYS {
            ahead.step<ceil_div(kLanes * Block::kBytes, Block::kRuns)>();
            body(block, run++);
          });
        }
      }
    }
  }

  // The value at `k` within a run.
  template <bool InHalves>
  static MYLIB_INLINE Vec decoded(const Block& block, int run, int k) {
    const Ints codes = add_to_bytes(block.codes(run, k / 4), -Block::kMiddle);
    const Vec code = to_floats(signed_byte(codes, k % 4));
    const Vec scale = block.scale(run), offset = block.offset(run);
    if (!InHalves) return Block::kHasOffsets ? fmadd(code, scale, offset) : code * scale;
    const auto round = [](Vec value) { return rounded_to<at::Half>(value); };
    const Vec product = round(code * round(scale));
    return Block::kHasOffsets ? round(product + round(offset)) : product;
  }

  template <bool InHalves>
  static void write_floats(const Block& block, int run, int64_t rows, float* to, int64_t stride) {
    MYLIB_UNROLL
    for (int first = 0; first < Block::kRun; first += kLanes) {
      Register square[kLanes];
      MYLIB_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = decoded<InHalves>(block, run, first + i);
      transpose(square);
      MYLIB_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (i < rows) store_vec(to + i * stride + first, square[i]);
      }
    }
  }

  template <int Rows, bool InHalves>
  __attribute__((noinline)) void dot_floats(const float* x, int64_t x_stride, int64_t row,
                                            Register* totals) const {
    constexpr int kChains = Rows == 1 ? 4 : 2;
    Register sums[Rows * kChains];
    std::fill_n(totals, Rows, Vec(0.f)), std::fill_n(sums, Rows * kChains, Vec(0.f));
    const auto add_run = [&](const Block& block, int run) MYLIB_ALWAYS {
      MYLIB_UNROLL
      for (int k = 0; k < Block::kRun; ++k) {
        const Vec weight = decoded<InHalves>(block, run, k);
        int r = 0;
        repeat<Rows>([&]() MYLIB_ALWAYS {
          Register& sum = sums[r * kChains + k % kChains];
          sum = add_product(sum, weight, Vec(x[r++ * x_stride + k]));
        });
      }
      x += Block::kRun;
    };
    stream(row, add_run, [&]() MYLIB_ALWAYS {
      MYLIB_UNROLL
      for (int i = 0; i < Rows * kChains; i += 2) {
        totals[i / kChains] = Vec(totals[i / kChains]) + (Vec(sums[i]) + Vec(sums[i + 1]));
        sums[i] = sums[i + 1] = Vec(0.f);
      }
    });
  }

  template <int Rows>
  __attribute__((noinline)) void dot_integers(const InputRuns& input, int64_t first, int64_t row,
                                              Register* totals) const {
    // No pair of the input adds up to more than 127, so 16 bits hold half of such a run's sum.
    constexpr bool kInHalves = kAddsPairs && (127 * Block::kRun / 4 << Block::kBits) < 1 << 15;
    static_assert(kTileCols % kMostRows == 0, "the rows of a call must lie in one tile");
    const int8_t* bytes = input.bytes_at(first, 0);
    const InputRun* runs = &input.at(first, 0);
    Register sums[Rows];
    std::fill_n(totals, Rows, Vec(0.f)), std::fill_n(sums, Rows, Vec(0.f));
    const auto add_run = [&](const Block& block, int run) MYLIB_ALWAYS {
      int r = 0;
      repeat<Rows>([&]() MYLIB_ALWAYS {
        Ints sum{};
        MYLIB_UNROLL
        for (int word = 0; word < kWords; ++word) {
          const int8_t* const unit = bytes + word / 4 * InputRuns::kUnitStride + r * kRunUnit;
          const Ints values = bits_of(Vec(reinterpret_cast<const float*>(unit)[word % 4]));
          sum = kInHalves ? add_nibble_products(sum, block.codes(run, word), values)
                          : add_byte_products(sum, block.codes(run, word), values);
        }
        const Vec products = to_floats(kInHalves ? add_halves(sum) : sum), inputs(runs[r].sum);
        const Vec value = Block::kHasOffsets
                              ? fmadd(products, block.scale(run), inputs * block.offset(run))
                              : fmadd(inputs, Vec(-Block::kMiddle), products) * block.scale(run);
        sums[r] = fmadd(value, Vec(runs[r].scale), Vec(sums[r]));
        ++r;
      });
      bytes += kTileCols * Block::kRun, runs += kTileCols;
    };
    stream(row, add_run, [&]() MYLIB_ALWAYS {
      for (int r = 0; r < Rows; ++r) totals[r] = Vec(totals[r]) + Vec(sums[r]), sums[r] = Vec(0.f);
    });
  }

  const bool in_halves_;
};

}  // namespace

#define MYLIB_GGUF(name, Block)                                                  \
  MYLIB_EXPORT Weight* mylib_format_##name(const at::TensorList& parts) {        \
    return new BlockWeight<Block>(parts, false);                                 \
  }                                                                              \
  MYLIB_EXPORT Weight* mylib_format_##name##_half(const at::TensorList& parts) { \
    return new BlockWeight<Block>(parts, true);                                  \
  }

MYLIB_GGUF(q4_0, Q4_0)
MYLIB_GGUF(q5_0, Q5_0)
MYLIB_GGUF(q8_0, Q8_0)
MYLIB_GGUF(q4_k, Q4_K)
MYLIB_GGUF(q5_k, Q5_K)
MYLIB_GGUF(q6_k, Q6_K)

}  // namespace mylib
