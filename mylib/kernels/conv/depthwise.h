// Convolutions in which each channel has a filter of its own. Vectors run along the channels.
//
// The image is read in place, at any stride and dilation. For pixels near the border, a table
// points to each tap, or to zeros for the padding.
#pragma once

#include "convolution.h"
#include "result.h"

namespace mylib {

class DepthwiseConvolution {
 public:
  static bool suits(const Convolution& conv) {
    return conv.inputs == 1 && conv.outputs == 1 && conv.taps() <= 1 << 12;
  }

  DepthwiseConvolution(const Convolution& conv, const Filter& filter, const Result& result)
      : conv_(conv), filter_(filter), result_(result), threads_(threads_for(conv.work() / 4)) {
    const int64_t across = ceil_div(conv.groups, conv.taps() > 9 ? kChannels / 2 : kChannels);
    const Partition cols = Partition::in_blocks_of(
        round_up(ceil_div(conv.groups, across), kVectors * kLanes), conv.groups);
    const int64_t down = ceil_div(fewest_tasks(threads_), cols.count);
    const Partition rows =
        Partition::in_blocks_of(round_up(ceil_div(conv.pixels(), down), kPixels), conv.pixels());
    grid_ = Grid{rows, cols}.for_threads(threads_, {kPixels, 16}, {kLanes, kLanes});
  }

  void run() const {
    run_tasks(grid_.tasks(), threads_, [&](int64_t task) { run_block(task); });
  }

 private:
  static constexpr int kPixels = 8, kVectors = kManyRegisters ? 2 : 1;
  static constexpr int64_t kChannels = 256;

  using Taps = const float* [kPixels];

  void run_block(int64_t task) const {
    const int64_t down = task / grid_.cols.count, across = task % grid_.cols.count;
    const int64_t first = grid_.cols.begin(across), width = grid_.cols.length(across);
    const int64_t top = grid_.rows.begin(down), rows = grid_.rows.length(down);
    const int64_t stride = round_up(width, kLanes), taps = conv_.taps();
    const int64_t at_once = std::max<int64_t>(Result::kBatch / stride / kPixels, 1) * kPixels;
    thread_local Scratch scratch;
    const int64_t table_floats = taps * sizeof(Taps) / sizeof(float);
    const Block weights{scratch.get((taps + at_once) * stride + table_floats), stride};
    const Block sums = weights.from(taps);
    Taps* const table = reinterpret_cast<Taps*>(sums[at_once]);
    for (int64_t c = 0; c < width; c += kLanes)
      filter_.pack(first + c, std::min(kLanes, width - c), {0, taps, 0, 1}, weights.from(0, c));

    Cursor cursor(conv_, top);
    for (int64_t done = 0; done < rows; done += at_once) {
      const int64_t batch = std::min(at_once, rows - done);
      int64_t written = 0;  // pixels, straight to the output
      for (int64_t r = 0; r < batch; r += kPixels) {
        const int64_t pixel = top + done + r, count = std::min<int64_t>(kPixels, batch - r);
        const bool is_inside = count == kPixels && width >= kLanes && cursor.is_inside(count);
        const float* const corner = cursor.corner() + first;
        is_inside ? cursor.advance(count) : find_taps(cursor, count, first, table);
        const bool writes = count == kPixels && width >= kLanes && result_.is_all_in_tail(kLanes);
        written += writes ? count : 0;
        if (done + r + 3 * kPixels <= rows)
          result_.prefetch(pixel + 2 * kPixels, kPixels, first, width);
        const auto run = [&]<int Vectors>(int64_t c) MYLIB_ALWAYS {
          Register own[kPixels][Vectors];
          each(own, [](Register& sum, int, int) MYLIB_ALWAYS { sum = Vec(0.f); });
          if (width < kLanes) {
            add_taps(own, table, weights,
                     [=](auto* at) MYLIB_ALWAYS { return load_vec(at, width); });
          } else if (is_inside) {
            add_windows(own, corner + c, weights.from(0, c));
          } else {
            add_taps(own, table, weights.from(0, c),
                     [=](auto* at) MYLIB_ALWAYS { return load_vec(at + c); });
          }
          result_.tail(writes).apply(own, pixel, first + c);
          const Block out = writes ? result_.output(pixel, first + c) : sums.from(r, c);
          each(own,
               [=](Register& sum, int p, int at) MYLIB_ALWAYS { store_vec(out[p] + at, sum); });
        };
        int64_t c = 0;
        for (; c + kVectors * kLanes <= width; c += kVectors * kLanes)
          run.template operator()<kVectors>(c);
        // The last vector overlaps the one before it, which is faster than masked loads.
        for (; c < width; c += kLanes)
          run.template operator()<1>(std::clamp<int64_t>(width - kLanes, 0, c));
      }
      if (written < batch)
        result_.run_steps(top + done + written, batch - written, first, width, sums.from(written));
    }
  }

  void find_taps(Cursor& cursor, int64_t count, int64_t first, Taps* table) const {
    alignas(kCacheLine) static constexpr float kZeros[kChannels] = {};
    const Axis rows = conv_.rows, cols = conv_.cols;
    const int64_t gap = conv_.x.offset(0, cols.dilation), line = conv_.x.offset(rows.dilation, 0);
    // The pixels may lie in several lines. Those past the end see only padding.
    int64_t tops[kPixels], lefts[kPixels] = {};
    const float* corners[kPixels] = {};
    std::fill_n(tops, kPixels, rows.size);
    for (int64_t p = 0; p < count; ++p, cursor.advance())
      tops[p] = cursor.top(), lefts[p] = cursor.left(), corners[p] = cursor.corner() + first;
    for (int64_t r = 0; r < rows.taps; ++r) {
      for (int64_t c = 0; c < cols.taps; ++c, ++table) {
#pragma omp simd
        for (int p = 0; p < kPixels; ++p) {
          const bool inside = (uint64_t(tops[p] + r * rows.dilation) < uint64_t(rows.size)) &
                              (uint64_t(lefts[p] + c * cols.dilation) < uint64_t(cols.size));
          const uintptr_t tap = uintptr_t(corners[p]) + (r * line + c * gap) * sizeof(float);
          (*table)[p] = reinterpret_cast<const float*>(inside ? tap : uintptr_t(kZeros));
        }
      }
    }
  }

  template <int Vectors>
  static MYLIB_INLINE void each(Register (&sums)[kPixels][Vectors], const auto& function) {
    MYLIB_UNROLL
    for (int i = 0; i < kPixels * Vectors; ++i)
      function(sums[i / Vectors][i % Vectors], i / Vectors, i % Vectors * kLanes);
  }

  template <int Vectors>
  static MYLIB_INLINE void add_tap(Register (&sums)[kPixels][Vectors], const float* weights,
                                   const auto& load) {
    Register own[Vectors];
    MYLIB_UNROLL
    for (int v = 0; v < Vectors; ++v) own[v] = load_vec(weights + v * kLanes);
    each(sums, [&](Register& sum, int p, int at)
                   MYLIB_ALWAYS { sum = add_product(sum, own[at / kLanes], load(p, at)); });
  }

  template <int Vectors>
  MYLIB_INLINE void add_taps(Register (&sums)[kPixels][Vectors], const Taps* table, Block weights,
                             const auto& load) const {
    for (int64_t tap = 0, taps = conv_.taps(); tap < taps; ++tap)
      add_tap(sums, weights[tap],
              [&](int p, int at) MYLIB_ALWAYS { return load(table[tap][p] + at); });
  }

  // Where one pixel's next tap is the next pixel's own, three taps share their loads.
  template <int Vectors>
  MYLIB_INLINE void add_windows(Register (&sums)[kPixels][Vectors], const float* corner,
                                Block weights) const {
    constexpr int kShared = 3;
    const Axis rows = conv_.rows, cols = conv_.cols;
    const int64_t step = conv_.x.offset(0, cols.stride), gap = conv_.x.offset(0, cols.dilation);
    for (int64_t r = 0; r < rows.taps; ++r, weights = weights.from(cols.taps)) {
      const float* const line = corner + conv_.x.offset(r * rows.dilation, 0);
      if (r + rows.stride >= rows.taps) {  // a line that no earlier output has read
        const float* const ahead = line + (cols.taps - 1) * gap + 2 * kPixels * step;
        each(sums, [&](Register&, int p, int at)
                       MYLIB_ALWAYS { __builtin_prefetch(ahead + p * step + at); });
      }
      int64_t c = 0;
      for (; step == gap && c + kShared <= cols.taps; c += kShared) {
        MYLIB_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          Register own[kShared];
          MYLIB_UNROLL
          for (int t = 0; t < kShared; ++t) own[t] = load_vec(weights[c + t] + v * kLanes);
          MYLIB_UNROLL
          for (int i = 0; i < kPixels + kShared - 1; ++i) {
            const Vec input = in_register(load_vec(line + (c + i) * step + v * kLanes));
            MYLIB_UNROLL
            for (int t = 0; t < kShared; ++t) {
              if (i >= t && i - t < kPixels)
                sums[i - t][v] = add_product(sums[i - t][v], own[t], input);
            }
          }
        }
      }
      for (; c < cols.taps; ++c) {
        add_tap(sums, weights[c], [&](int p, int at) MYLIB_ALWAYS {
          return load_vec(line + c * gap + p * step + at);
        });
      }
    }
  }

  const Convolution& conv_;
  const Filter& filter_;
  const Result& result_;
  const int64_t threads_;
  Grid grid_;
};

}  // namespace mylib
