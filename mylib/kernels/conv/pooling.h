// A convolution and the pooling after it.
//
// A task computes a band of lines into its own cache and pools them there, so the large image is
// never written.
#pragma once

#include "paths.h"

namespace mylib {

class PooledConvolution {
 public:
  // `sums` has the convolution's epilogue, but no memory. `rows` and `cols` are the pooling's.
  PooledConvolution(const Convolution& conv, const Filter& filter, const Result& sums, Axis rows,
                    Axis cols, bool is_max)
      : conv_(conv), filter_(filter), sums_(sums), rows_(rows), cols_(cols), is_max_(is_max) {}

  void run(const Result& result) const {
    const int64_t line = conv_.cols.outputs * channels();
    const int64_t height = std::max(kBandFloats / line / rows_.stride, kFewestLines);
    const int64_t bands = ceil_div(rows_.outputs, height), tasks = conv_.batch * bands;
    const int64_t threads = threads_for(conv_.work());
    // Each band packs the weight again. And Winograd's bits depend on where a band begins.
    const bool is_light = conv_.taps() * conv_.inputs * channels() <= kBandFloats;
    if (is_light && !WinogradConvolution::suits(conv_) && conv_.pixels() > kRowsAtOnce &&
        tasks >= threads) {
      return run_tasks(tasks, threads, [&](int64_t task) {
        const int64_t top = rows_.outputs * (task % bands) / bands;
        run_band(task / bands, top, rows_.outputs * (task % bands + 1) / bands, result);
      });
    }
    const at::Tensor whole = new_output({conv_.pixels(), channels()}, at::kFloat);
    convolve(conv_, filter_, sums_.into(whole.data_ptr<float>()));
    run_ranges(conv_.batch * rows_.outputs, line * rows_.taps, [&](int64_t index, int64_t end) {
      for (; index < end; ++index) {
        const int64_t image = index / rows_.outputs;
        const Block lines{whole.data_ptr<float>() + image * rows_.size * line, line};
        pool_line(lines, 0, image, index % rows_.outputs, result);
      }
    });
  }

 private:
  static constexpr int64_t kBandFloats = 96 << 10, kFewestLines = 6;

  int64_t channels() const { return conv_.groups * conv_.outputs; }

  void run_band(int64_t image, int64_t top, int64_t bottom, const Result& result) const {
    const int64_t first = std::max<int64_t>(rows_.start(top), 0);
    const int64_t count = std::min(rows_.start(bottom - 1) + rows_.taps, rows_.size) - first;
    const int64_t line = conv_.cols.outputs * channels();
    thread_local Scratch scratch;
    const Block lines{scratch.get(count * line), line};
    const Image one = conv_.x.only(image);
    Convolution band{one, conv_.rows, conv_.cols, 1, conv_.groups, conv_.inputs, conv_.outputs};
    band.rows.before -= first * band.rows.stride, band.rows.outputs = count;
    convolve_directly(band, filter_, sums_.into(lines.data));
    for (int64_t row = top; row < bottom; ++row) pool_line(lines, first, image, row, result);
  }

  // `lines` begins at the line `first` of the convolution's result.
  void pool_line(Block lines, int64_t first, int64_t image, int64_t row,
                 const Result& result) const {
    const int64_t width = channels(), stride = round_up(width, kLanes);
    const int64_t top = std::max<int64_t>(rows_.start(row), 0) - first;
    const int64_t bottom = std::min(rows_.start(row) + rows_.taps, rows_.size) - first;
    thread_local Scratch scratch;
    const Block pooled{scratch.get(cols_.outputs * stride), stride};
    const auto reduce = [&](Vec start, const auto& join, const auto& finish) MYLIB_ALWAYS {
      for (int64_t col = 0; col < cols_.outputs; ++col) {
        const int64_t left = std::max<int64_t>(cols_.start(col), 0);
        const int64_t right = std::min(cols_.start(col) + cols_.taps, cols_.size);
        for (int64_t c = 0; c < width; c += kLanes) {
          Vec total = start;
          for (int64_t r = top; r < bottom; ++r) {
            for (int64_t k = left; k < right; ++k)
              total = join(total, load_vec(lines[r] + k * width + c, width - c));
          }
          store_vec(pooled[col] + c, finish(total));
        }
      }
    };
    if (is_max_) {
      const auto larger = [](Vec a, Vec b) { return at::vec::maximum(a, b); };
      reduce(Vec(-std::numeric_limits<float>::infinity()), larger, std::identity());
    } else {
      reduce(Vec(0.f), std::plus(),
             [count = Vec(rows_.taps * cols_.taps)](Vec sum) { return sum / count; });
    }
    result.run_steps((image * rows_.outputs + row) * cols_.outputs, cols_.outputs, 0, width,
                     pooled);
  }

  const Convolution& conv_;
  const Filter& filter_;
  const Result& sums_;
  const Axis rows_, cols_;
  const bool is_max_;
};

}  // namespace mylib
