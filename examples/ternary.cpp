// The format of ternary.py. The matmul asks for one small block of floats at a time.
#include <mylib/weight.h>

class Ternary final : public mylib::Weight {
 public:
  explicit Ternary(at::TensorList parts)
      : Weight(parts[0]), packed_(parts[0].contiguous()), scale_(parts[1].to(at::kFloat)) {}

  int64_t depth() const override { return 4 * packed_.size(1); }

  void decode(int64_t row, int64_t rows, int64_t k, int64_t depth, float* to,
              int64_t stride) const override {
    const auto bytes = packed_.accessor<const uint8_t, 2>();
    const auto scales = scale_.accessor<const float, 1>();
    for (int64_t r = row; r < row + rows; ++r, to += stride) {
      const uint8_t* from = bytes[r].data() + k / 4;
      const float scale = scales[r];
      for (int64_t byte = 0; byte < depth / 4; ++byte) {
        for (int i = 0; i < 4; ++i) to[4 * byte + i] = ((from[byte] >> 2 * i & 3) - 1) * scale;
      }
      std::fill(to + depth, to + mylib::round_up(depth, mylib::kLanes), 0.f);
    }
  }

 private:
  at::Tensor packed_, scale_;
};

MYLIB_FORMAT(ternary, Ternary)
