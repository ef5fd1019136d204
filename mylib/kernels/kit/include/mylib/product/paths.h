// Choosing the path for a product.
#pragma once

#include <mylib/product/integer.h>
#include <mylib/product/packed_weight.h>
#include <mylib/product/streamed.h>
#include <mylib/product/tiled.h>

#include <vector>

namespace mylib {

// Tall inputs go in bands, which bounds the memory for their copy.
template <class Path>
void in_bands(const Matrix& x, std::span<const Problem> problems, auto... others) {
  constexpr int64_t kBandFloats = 1 << 20;
  const int64_t bands = ceil_div(x.rows, std::max<int64_t>(256, kBandFloats / x.cols));
  const int64_t band = round_up(ceil_div(x.rows, bands), kLanes);
  for (int64_t row = 0; row < x.rows; row += band)
    Path(x.block(row, std::min(band, x.rows - row), 0, x.cols), problems, row, others...).run();
}

#ifdef __AVX512BF16__
// Reads a bfloat16 matrix as half as many 32-bit words, if its layout allows.
inline bool pair_up(Matrix& m) {
  if (m.dtype != at::kBFloat16 || m.col_stride != 1 || m.cols % 2 || m.row_stride % 2) return false;
  if (reinterpret_cast<uintptr_t>(m.data) % sizeof(float)) return false;
  m = {m.data, at::kFloat, m.rows, m.cols / 2, m.row_stride / 2, 1};
  return true;
}

inline bool multiply_in_pairs(Matrix x, std::vector<Problem> problems) {
  if (!pair_up(x)) return false;
  for (Problem& problem : problems) {
    if (!problem.is_plain() ||
        !std::all_of(problem.stored, problem.stored + problem.count(), pair_up))
      return false;
  }
  in_bands<TiledProduct<PairProduct>>(x, problems);
  return true;
}
#endif

// No size may be zero. Within a task, it stays on that task's thread.
inline void solve(const Matrix& x, std::span<const Problem> problems) {
  if (can_stream(x, problems)) return multiply_streamed(as_few_rows(x), problems);
#ifdef __AVX512BF16__
  if (multiply_in_pairs(x, {problems.begin(), problems.end()})) return;
#endif
  if (PackedWeightProduct::suits(x, problems)) return in_bands<PackedWeightProduct>(x, problems);
  in_bands<TiledProduct<FloatProduct>>(x, problems);
}

inline void solve(const Matrix& x, std::span<const Problem> problems,
                  const std::optional<Quantiser>& quantiser) {
  if (!quantiser) return solve(x, problems);
  if (x.rows > kRowsAtOnce || !can_stream(x, problems))
    return in_bands<IntegerProduct>(x, problems, *quantiser);
  // Memory bounds so few rows, and floats hold these integers and their sums too.
  QuantisedInput input(x, *quantiser);
  multiply_streamed(input.as_few_rows(problems), problems, input.row_scales());
}

}  // namespace mylib
