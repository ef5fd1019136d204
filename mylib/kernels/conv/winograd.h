// 3 x 3 convolutions by Winograd's F(2, 3): a patch of 2 x 2 outputs takes 16 products, not 36.
//
// Both the 4 x 4 inputs of a patch and the weight are transformed to 16 elements. Each element is
// a product of its own over the channels, and a last transform of the 16 sums gives the outputs.
// A task does all of that for a block of patches and of output channels, within the second cache.
#pragma once

#include "convolution.h"
#include "direct_taps.h"
#include "result.h"

namespace mylib {

class WinogradConvolution {
 public:
  // With fewer channels or pixels, the transforms cost more than the products save.
  static bool suits(const Convolution& conv) {
    const auto fits = [](const Axis& a) { return a.taps == 3 && a.stride == 1 && a.dilation == 1; };
    return fits(conv.rows) && fits(conv.cols) && std::min(conv.inputs, conv.outputs) >= 32 &&
           9 * conv.pixels() >= 16 * patches_of(conv) + kWeightsCost;
  }

  WinogradConvolution(const Convolution& conv, const Filter& filter, const Result& result)
      : conv_(conv),
        filter_(filter),
        result_(result),
        threads_(threads_for(conv.work() / 4)),
        depth_(round_up(ceil_div(conv.inputs, ceil_div(conv.inputs, kDeepest)), 16)) {
    const int64_t most = second_level_cache_bytes() >= 1 << 20 ? 66 : 54;
    const Partition rows{patches_of(conv), 1, ceil_div(patches_of(conv), most)};
    const Grid grid =
        Grid{rows, Partition::in_blocks_of(kWidth, conv.outputs), conv.groups}.for_threads(
            threads_, {1, kWeightsCost / 16}, {kLanes, kLanes});
    cols_ = grid.cols, down_ = grid.rows.count, across_ = cols_.count;
  }

  // False if the result is void: the filter does not suit the transforms, or a sum was not finite,
  // since they turn an infinity into NaN.
  bool run() const {
    std::atomic<bool> is_valid = true;
    std::atomic<int64_t> direct_taps = 0;
    run_tasks(conv_.groups * down_ * across_, threads_, [&](int64_t task) {
      if (is_valid && !run_block(task, direct_taps)) is_valid = false;
    });
    return is_valid;
  }

 private:
  static constexpr int64_t kWidth = kManyRegisters ? 64 : 48, kDeepest = 64;
  static constexpr int64_t kWeightsCost = 160;  // of its transform, in products with one pixel

  static int64_t patches_of(const Convolution& conv) {
    return conv.batch * ceil_div(conv.rows.outputs, 2) * ceil_div(conv.cols.outputs, 2);
  }

  // Sixteen blocks, which start in different sets of a cache.
  struct Elements {
    float* data;
    int64_t apart, stride;

    static int64_t apart_for(int64_t floats) { return Block::stride_for(floats); }
    Block operator[](int element) const { return {data + element * apart, stride}; }
  };

  struct Patch {
    int64_t image, row, col;  // of its first output
  };

  Patch patch(int64_t index) const {
    const int64_t across = ceil_div(conv_.cols.outputs, 2), down = ceil_div(conv_.rows.outputs, 2);
    return {index / across / down, index / across % down * 2, index % across * 2};
  }

  struct Columns {
    int64_t group, first, width;
  };

  Columns columns_of(int64_t task) const {
    const int64_t group = task / (down_ * across_) % conv_.groups, block = task % across_;
    return {group, group * conv_.outputs + cols_.begin(block), cols_.length(block)};
  }

  Slice slice_at(int64_t channel) const {
    return {0, 9, channel, std::min(depth_, conv_.inputs - channel)};
  }

  struct Transformed {
    Scratch memory;
    float* data;
    DirectTaps<kWidth> direct;
  };

  int64_t transformed_floats() const { return 16 * Elements::apart_for(depth_ * kWidth); }

  // Null unless the weight is frozen. `direct` is as the slice before has left it.
  const Transformed* transformed_ahead(int64_t first, int64_t width, const Slice& slice,
                                       const DirectTaps<kWidth>& direct) const {
    if (!filter_.frozen()) return nullptr;
    const auto transform = [&](Transformed& to) {
      to.direct = direct;
      transform_weights(first, width, slice, {to.data, transformed_floats() / 16, 0}, to.direct);
    };
    return filter_.frozen()->get<Transformed>({1, first, width, slice.channel},
                                              transformed_floats(), transform);
  }

  Matrix memory_of(Columns columns, const Slice& slice) const {
    const Frozen::Key key{1, columns.first, columns.width, slice.channel};
    if (const auto* own = filter_.frozen() ? filter_.frozen()->find<Transformed>(key) : nullptr)
      return {own->data, at::kFloat, 1, transformed_floats(), transformed_floats(), 1};
    return filter_.memory_of(columns.first, columns.width, slice);
  }

  bool run_block(int64_t task, std::atomic<int64_t>& direct_taps) const {
    const auto [group, first, width] = columns_of(task);
    const int64_t block = task / across_ % down_, all = patches_of(conv_);
    const int64_t top = all * block / down_, count = all * (block + 1) / down_ - top;
    const int64_t weights_apart = Elements::apart_for(depth_ * kWidth);
    const int64_t apart = Elements::apart_for(ceil_div(all, down_) * std::max(kDeepest, kWidth));
    thread_local Scratch scratch;
    thread_local std::pair<int64_t, int64_t> held;
    thread_local DirectTaps<kWidth> direct;
    const Elements own{scratch.get(16 * (weights_apart + 2 * apart)), weights_apart, 0};
    const Elements inputs{own[16].data, apart, kDeepest};
    const Elements sums{inputs[16].data, apart, kWidth};

    for (int64_t channel = 0; channel < conv_.inputs; channel += depth_) {
      const Slice slice = slice_at(channel);
      const bool is_last = channel + depth_ >= conv_.inputs;
      const bool is_held = std::exchange(held, {call_, first}) == std::pair(call_, first);
      Elements weights = own;
      if (const Transformed* ahead = transformed_ahead(first, width, slice, direct)) {
        weights.data = ahead->data, direct = ahead->direct;
      } else if (!is_held || conv_.inputs > depth_ || filter_.frozen()) {
        transform_weights(first, width, slice, weights, direct);
      }
      // With over a third of the taps, the direct path is faster for all of them. They are counted
      // over the whole filter, so that the threads have no say.
      const int64_t all_taps = conv_.groups * conv_.inputs * ceil_div(conv_.outputs, kLanes);
      if (block == 0 && direct.count() > 0 && 3 * (direct_taps += direct.count()) > all_taps)
        return false;
      if (is_last && direct.has_output_of_one_sign()) return false;
      const int64_t input = group * conv_.inputs + channel;
      for (int64_t i = 0; i < count; ++i)
        transform_inputs(patch(top + i), input, slice.channels, inputs, i);
      Prefetcher prefetcher =
          memory_of(columns_of(task + is_last), slice_at(is_last ? 0 : channel + depth_))
              .prefetcher(16 * prefetch_steps(inputs[0].matrix(count, slice.channels), width));
      for (int e = 0; e < 16; ++e) {
        multiply(inputs[e].matrix(count, slice.channels),
                 Panels{weights[e].data, slice.channels, width}, sums[e], channel > 0, prefetcher);
      }
      for (int64_t i = 0; direct.count() > 0 && i < count; ++i) {
        const float* pixels[16];
        find_pixels(patch(top + i), input, pixels);
        direct.add_products(pixels, {sums[0][i], sums[3][i], sums[12][i], sums[15][i]});
      }
    }
    return finish(top, count, first, width, sums);
  }

  void transform_weights(int64_t first, int64_t width, const Slice& slice, Elements to,
                         DirectTaps<kWidth>& direct) const {
    constexpr int64_t kAtOnce = 16;
    alignas(kCacheLine) float taps[9 * kAtOnce * kLanes];
    const auto widened = [](Vec a, Vec b, Vec c, Register* out, int step) MYLIB_ALWAYS {
      const Vec half(0.5f), ends = (a + c) * half;
      out[0] = a, out[step] = fmadd(b, half, ends), out[3 * step] = c;
      out[2 * step] = fmadd(b, Vec(-0.5f), ends);
    };
    direct.start(slice.channel == 0);
    for (int64_t col = 0; col < width; col += kLanes) {
      const Panels panels{to.data, slice.channels, width};
      const Block place = panels.at(col - col % kTileRows).from(0, col % kTileRows);
      for (int64_t done = 0; done < slice.channels; done += kAtOnce) {
        const int64_t count = std::min(kAtOnce, slice.channels - done);
        filter_.pack(first + col, std::min(kLanes, width - col),
                     {0, 9, slice.channel + done, count}, {taps, kLanes});
        for (int64_t c = 0; c < count; ++c) {
          Register tap[9], tall[12], all[16];
          MYLIB_UNROLL
          for (int t = 0; t < 9; ++t) tap[t] = load_vec(taps + (t * count + c) * kLanes);
          direct.screen(tap, done + c, col);
          MYLIB_UNROLL
          for (int j = 0; j < 3; ++j) widened(tap[j], tap[3 + j], tap[6 + j], tall + j, 3);
          MYLIB_UNROLL
          for (int i = 0; i < 4; ++i)
            widened(tall[3 * i], tall[3 * i + 1], tall[3 * i + 2], all + 4 * i, 1);
          MYLIB_UNROLL
          for (int e = 0; e < 16; ++e) store_vec(place[done + c] + e * to.apart, all[e]);
        }
      }
    }
  }

  MYLIB_INLINE void find_pixels(const Patch& patch, int64_t channel,
                                const float* (&from)[16]) const {
    alignas(kCacheLine) static constexpr float kZeros[kDeepest] = {};
    const int64_t top = conv_.rows.start(patch.row), left = conv_.cols.start(patch.col);
    MYLIB_UNROLL
    for (int e = 0; e < 16; ++e) {
      const bool inside = conv_.rows.holds(top + e / 4) && conv_.cols.holds(left + e % 4);
      from[e] = inside ? conv_.x.at(patch.image, top + e / 4, left + e % 4) + channel : kZeros;
    }
  }

  void transform_inputs(const Patch& patch, int64_t channel, int64_t count, Elements to,
                        int64_t row) const {
    const float* from[16];
    find_pixels(patch, channel, from);
    const auto mix = [](Register* d, int step) MYLIB_ALWAYS {
      const Vec a = d[0], b = d[step], c = d[2 * step], last = d[3 * step];
      d[0] = a - c, d[step] = b + c, d[2 * step] = c - b, d[3 * step] = b - last;
    };
    const auto vector = [&](int64_t c, int64_t lanes) MYLIB_ALWAYS {
      Register d[16];
      MYLIB_UNROLL
      for (int e = 0; e < 16; ++e) d[e] = load_vec(from[e] + c, lanes);
      MYLIB_UNROLL
      for (int i = 0; i < 4; ++i) mix(d + i, 4);
      MYLIB_UNROLL
      for (int i = 0; i < 4; ++i) mix(d + 4 * i, 1);
      MYLIB_UNROLL
      for (int e = 0; e < 16; ++e) store_vec(to[e][row] + c, d[e]);
    };
    int64_t c = 0;
    for (; c + kLanes <= count; c += kLanes) vector(c, kLanes);
    if (c < count) vector(c, count - c);
  }

  // Patches side by side give two runs of pixels.
  bool finish(int64_t top, int64_t count, int64_t first, int64_t width, Elements sums) const {
    constexpr int64_t kAtOnce = Result::kBatch / kWidth / 2;
    alignas(kCacheLine) float floats[2][Result::kBatch];
    const Block lines[] = {{floats[0], kWidth}, {floats[1], kWidth}};
    const int64_t height = conv_.rows.outputs, length = conv_.cols.outputs;
    Vec poison(0.f);
    for (int64_t done = 0, run; done < count; done += run) {
      const auto [image, row, col] = patch(top + done);
      run = std::min({kAtOnce, count - done, ceil_div(length - col, 2)});
      for (int64_t i = 0; i < run; ++i) {
        for (int64_t c = 0; c < width; c += kLanes) {
          Register folded[2][4];
          MYLIB_UNROLL
          for (int j = 0; j < 4; ++j) {
            const auto sum = [&](int r) { return load_vec(sums[4 * r + j][done + i] + c); };
            folded[0][j] = sum(0) + (sum(1) + sum(2)), folded[1][j] = (sum(1) - sum(2)) - sum(3);
          }
          MYLIB_UNROLL
          for (int r = 0; r < 2; ++r) {
            const Vec middle[] = {folded[r][1], folded[r][2]};
            const Vec left = Vec(folded[r][0]) + (middle[0] + middle[1]);
            const Vec right = (middle[0] - middle[1]) - Vec(folded[r][3]);
            poison = poison | (left - left) | (right - right);
            store_vec(lines[r][2 * i] + c, left), store_vec(lines[r][2 * i + 1] + c, right);
          }
        }
      }
      for (int64_t r = 0; r < 2 && row + r < height; ++r) {
        result_.finish((image * height + row + r) * length + col, std::min(2 * run, length - col),
                       first, width, lines[r]);
      }
    }
    return sum_of_lanes(poison) == 0.f;
  }

  const Convolution& conv_;
  const Filter& filter_;
  const Result& result_;
  const int64_t threads_, depth_, call_ = new_call_number();
  Partition cols_;
  int64_t down_, across_;
};

}  // namespace mylib
