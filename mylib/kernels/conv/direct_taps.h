// The part of a 3 x 3 filter that Winograd's transforms must not touch.
//
// They add a pixel to one sum and take it from another, which leaves a rounding error of the
// pixel's size. That shows where a zero tap should hide the pixel, and where all terms have one
// sign. So those taps are taken out of the transforms and multiplied directly.
#pragma once

#include <mylib/blocks.h>

#include <vector>

namespace mylib {

// For `Width` output channels and one slice of the input channels.
template <int64_t Width>
class DirectTaps {
 public:
  void start(bool is_first_slice) {
    taken_.clear();
    if (is_first_slice) std::fill_n(signs_, Width / kLanes, Signs());
  }

  // `taps` join one input channel to a vector of output channels. Those that it takes become zero.
  MYLIB_INLINE void screen(Register (&taps)[9], int64_t channel, int64_t col) {
    const auto [positive, negative] = nearest_to_zero(taps);
    const int zeros = positive.zero_mask() | negative.zero_mask();
    int mixed = kAll & ~(positive - negative).zero_mask(), used = kAll;
    if (zeros || !mixed) [[unlikely]] {
      Vec low(0.f), high(0.f);
      MYLIB_UNROLL
      for (int t = 0; t < 9; ++t)
        low = at::vec::clamp_max(low, Vec(taps[t])), high = at::vec::clamp_min(high, Vec(taps[t]));
      mixed = kAll & ~(low.zero_mask() | high.zero_mask());
      // Nine zeros stay zeros under the transforms. Trained filters have such, in half precision.
      used = kAll & ~(low.zero_mask() & high.zero_mask());
      if (mixed ? used & zeros : used) {
        Taken& taken = taken_.emplace_back(Taken{channel, col});
        MYLIB_UNROLL
        for (int t = 0; t < 9; ++t) store_vec(taken.taps[t], taps[t]), taps[t] = Vec(0.f);
        used = 0;
      }
    }
    signs_[col / kLanes].mixed |= mixed, signs_[col / kLanes].used |= used;
  }

  // In vectors of output channels.
  int64_t count() const { return taken_.size(); }

  // After the last slice: whether an output channel has taps of one sign for each of its inputs.
  bool has_output_of_one_sign() const {
    return std::ranges::any_of(signs_, [](Signs signs) { return signs.used & ~signs.mixed; });
  }

  // From the 4 x 4 pixels of a patch. Each corner of its 4 x 4 sums reaches one output alone, and
  // two of them are subtracted there.
  void add_products(const float* const (&pixels)[16], float* const (&corners)[4]) const {
    for (const Taken& taken : taken_) {
      Register sums[4];
      MYLIB_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] = Vec(0.f);
      MYLIB_UNROLL
      for (int t = 0; t < 9; ++t) {
        const Vec tap = in_register(load_vec(taken.taps[t]));
        MYLIB_UNROLL
        for (int i = 0; i < 4; ++i) {
          const float* const pixel = pixels[(t / 3 + i / 2) * 4 + t % 3 + i % 2];
          sums[i] = fmadd(tap, Vec(pixel[taken.channel]), Vec(sums[i]));
        }
      }
      MYLIB_UNROLL
      for (int i = 0; i < 4; ++i) {
        float* const to = corners[i] + taken.col;
        store_vec(to, i == 1 || i == 2 ? load_vec(to) - Vec(sums[i]) : load_vec(to) + Vec(sums[i]));
      }
    }
  }

 private:
  struct Taken {
    int64_t channel, col;
    alignas(kCacheLine) float taps[9][kLanes];
  };

  // A bit for each lane: whether some nine taps had both signs, and whether the transforms got any.
  struct Signs {
    int mixed = 0, used = 0;
  };
  static constexpr int kAll = (1 << kLanes) - 1;

  // The positive and the negative tap nearest to zero, or twice the same if all have one sign.
  // They are the least when read as unsigned and as signed integers.
  static MYLIB_INLINE std::pair<Vec, Vec> nearest_to_zero(const Register (&taps)[9]) {
    typedef uint32_t Unsigned __attribute__((vector_size(sizeof(Vec))));
    typedef int32_t Signed __attribute__((vector_size(sizeof(Vec))));
    Unsigned positive = ~Unsigned{};
    Signed negative = Signed{} + INT32_MAX;
    MYLIB_UNROLL
    for (int t = 0; t < 9; ++t) {
      Unsigned bits;
      std::memcpy(&bits, taps + t, sizeof(bits));
      positive = bits < positive ? bits : positive;
      negative = Signed(bits) < negative ? Signed(bits) : negative;
    }
    return {Vec::loadu(&positive), Vec::loadu(&negative)};
  }

  std::vector<Taken> taken_;
  Signs signs_[Width / kLanes];
};

}  // namespace mylib
