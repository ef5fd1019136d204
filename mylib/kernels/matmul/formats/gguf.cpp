// Products with GGUF's blocks, where they lie.
#include <mylib/math.h>
#include <mylib/weight.h>

#include "gguf_blocks.h"

namespace mylib {
namespace {

// Prefetches the rows after the tile at `row`, in the order in which they lie.
class NextRows {
 public:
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

template <int Rows>
MYLIB_INLINE void for_rows(const auto& body) {
  int row = 0;
  repeat<Rows>([&]() MYLIB_ALWAYS { body(row++); });
}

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
      for_each_run(row + r, k, depth, [&](const Block& block, size_t run, int64_t done) {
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
    const int raised = to.are_nibbles ? 0 : kMiddleOfBytes - Block::kMiddle;
    const int shift = to.middle() - Block::kMiddle - raised;
    to.decoding = Block::kHasOffsets ? to.kScaledAndOffset
                  : shift            ? to.kShiftedAndScaled
                                     : to.kScaled;
    for (int64_t r = 0; r < rows; r += kLanes) {
      for_each_run(row + r, k, count * size, [&](const Block& block, size_t run, int64_t done) {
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
  int64_t row_unit() const override { return kLanes; }

  void dot(FewRows x, int64_t row, int64_t rows, float* out, int64_t stride) const override {
    for (int64_t c = 0; c < rows; c += kLanes) {
      for (int64_t r = 0; r < x.rows; r += kMostRows) {
        const int64_t count = std::min<int64_t>(kMostRows, x.rows - r);
        Register sums[kMostRows];
        with_constant<kMostRows>(count, [&](auto own) {
          if (x.runs) return dot_integers<own.value>(*x.runs, r, row + c, sums);
          if (!in_halves_) dot_floats<own.value>(x.data + r * x.stride, x.stride, row + c, sums);
        });
        for (int64_t i = 0; i < count; ++i) {
          const float* const floats = x.data + (r + i) * x.stride;
          if (in_halves_) {
            sums[i] = dot_decoded<true>(floats, row + c);
          } else if (!x.runs && !all_lanes(Vec(sums[i]).abs() < Vec(INFINITY))) {
            sums[i] = dot_decoded<false>(floats, row + c);
          }
          store_vec(out + (r + i) * stride + c, sums[i], rows - c);
        }
      }
    }
  }

 private:
  static constexpr int kWords = Block::kRun / 4, kMostRows = kMultipliesMatrices ? 2 : 3;
  // So many runs in a row make each shift of the codes a constant.
  static constexpr int kUnrolled = std::min(Block::kRuns, Block::kRun == 16 ? 8 : 2);

  // Calls body(block, its run, how many values came before).
  MYLIB_INLINE void for_each_run(int64_t row, int64_t k, int64_t depth, const auto& body) const {
    const LaneRows rows(stored, row);
    for (int64_t done = 0; done < depth;) {
      const Block block(rows, (k + done) / Block::kSize * Block::kBytes);
      for (size_t run = (k + done) % Block::kSize / Block::kRun; run < Block::kRuns && done < depth;
           ++run, done += Block::kRun)
        body(block, run, done);
    }
  }

  // Calls body(block, its run) along whole rows, for it to add to `sums`. Now and then those move
  // to the totals: summing in two levels keeps the error of a long product small.
  template <int Rows>
  MYLIB_INLINE void stream(int64_t row, Register (&sums)[Rows], Register* totals,
                           const auto& body) const {
    constexpr int64_t kSpan = 512 / Block::kSize * Block::kBytes;
    const LaneRows rows(stored, row);
    NextRows ahead(stored, row);
    std::fill_n(totals, Rows, Vec(0.f));
    for (int64_t at = 0, bytes = stored.cols; at < bytes;) {
      std::fill_n(sums, Rows, Vec(0.f));
      for (const int64_t end = std::min(bytes, at + kSpan); at < end; at += Block::kBytes) {
        const Block block(rows, at);
#pragma GCC unroll 1
        for (size_t turn = 0; turn < Block::kRuns / kUnrolled; ++turn) {
          size_t run = turn * kUnrolled;
          repeat<kUnrolled>([&]() MYLIB_ALWAYS {
            ahead.step<ceil_div(kLanes * Block::kBytes, Block::kRuns)>();
            body(block, run++);
          });
        }
      }
      for (int r = 0; r < Rows; ++r) totals[r] = Vec(totals[r]) + Vec(sums[r]);
    }
  }

  // The value at `k` within a run.
  template <bool InHalves>
  static MYLIB_INLINE Vec decoded(const Block& block, size_t run, int k) {
    const Ints codes = add_to_bytes(block.codes(run, k / 4), -Block::kMiddle);
    const Vec code = to_floats(signed_byte(codes, k % 4));
    const Vec scale = block.scale(run), offset = block.offset(run);
    if (!InHalves) return Block::kHasOffsets ? fmadd(code, scale, offset) : code * scale;
    const auto round = [](Vec value) { return rounded_to<at::Half>(value); };
    const Vec product = round(code * round(scale));
    return Block::kHasOffsets ? round(product + round(offset)) : product;
  }

  template <bool InHalves>
  static void write_floats(const Block& block, size_t run, int64_t rows, float* to,
                           int64_t stride) {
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

  // Slower than `dot_floats`, and right where a sum of that one overflows.
  template <bool InHalves>
  __attribute__((noinline)) Vec dot_decoded(const float* x, int64_t row) const {
    Vec total(0.f);
    for_each_run(row, 0, depth(), [&](const Block& block, size_t run, int64_t done) {
      Vec sums[] = {Vec(0.f), Vec(0.f)};
      MYLIB_UNROLL
      for (int k = 0; k < Block::kRun; ++k)
        sums[k % 2] = fmadd(decoded<InHalves>(block, run, k), Vec(x[done + k]), sums[k % 2]);
      total = total + (sums[0] + sums[1]);
    });
    return total;
  }

  // It scales a run's sum, and not each weight, unless an offset could cancel that sum.
  template <int Rows>
  __attribute__((noinline)) void dot_floats(const float* x, int64_t stride, int64_t row,
                                            Register* totals) const {
    constexpr int kChains = Rows == 1 ? 4 : 2;
    Register sums[Rows];
    stream(row, sums, totals, [&](const Block& block, size_t run) MYLIB_ALWAYS {
      const Vec scale = block.scale(run) * Vec(0x1p-24f), offset = block.offset(run);
      Register chains[Rows][kChains];
      MYLIB_UNROLL
      for (int k = 0; k < Block::kRun; ++k) {
        const Ints codes = add_to_bytes(block.codes(run, k / 4), -Block::kMiddle);
        Vec weight = to_floats(byte_on_top(codes, k % 4));
        if (Block::kHasOffsets) weight = fmadd(weight, scale, offset);
        for_rows<Rows>([&](int r) MYLIB_ALWAYS {
          Register& chain = chains[r][k % kChains];
          const Element value(x[r * stride + k]);
          chain = k < kChains ? Register(weight * Vec(value)) : add_product(chain, weight, value);
        });
      }
      for_rows<Rows>([&](int r) MYLIB_ALWAYS {
        Vec sum = Vec(chains[r][0]) + Vec(chains[r][1]);
        if constexpr (kChains > 2) sum = sum + (Vec(chains[r][2]) + Vec(chains[r][3]));
        sums[r] = Block::kHasOffsets ? sum + Vec(sums[r]) : fmadd(sum, scale, Vec(sums[r]));
      });
      x += Block::kRun;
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
    stream(row, sums, totals, [&](const Block& block, size_t run) MYLIB_ALWAYS {
      for_rows<Rows>([&](int r) MYLIB_ALWAYS {
        const InputRun& own = runs[r];
        constexpr bool kStartsBelow = kInHalves ? Block::kMiddle == 8 : Block::kMiddle == 128;
        const int32_t* const start = kInHalves ? &own.start_of_nibbles : &own.start_of_bytes;
        Ints sum = kStartsBelow ? broadcast_word(start) : Ints{};
        MYLIB_UNROLL
        for (int word = 0; word < kWords; ++word) {
          const Word values = load_word(bytes + InputRuns::offset(r, 4 * word));
          sum = kInHalves ? add_nibble_products(sum, block.codes(run, word), values)
                          : add_byte_products(sum, block.codes(run, word), values);
        }
        Vec value = to_floats(kInHalves ? add_halves(sum) : sum);
        if (Block::kMiddle && !kStartsBelow)
          value = fmadd(Vec(own.sum), Vec(-Block::kMiddle), value);
        value = Block::kHasOffsets
                    ? fmadd(value, block.scale(run), Vec(own.sum) * block.offset(run))
                    : value * block.scale(run);
        sums[r] = fmadd(value, Vec(own.scale), Vec(sums[r]));
      });
      bytes += kTileCols * Block::kRun, runs += kTileCols;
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
