// Any convolution, as a product of its windows with its weight.
//
// A task is a block of pixels by a block of output channels. Windows are read in the image, unless
// they reach into the padding: then one tile's are copied.
#pragma once

#include "windows.h"

namespace mylib {

class DirectConvolution {
 public:
  DirectConvolution(const Convolution& conv, const Filter& filter, const Result& result)
      : conv_(conv),
        filter_(filter),
        result_(result),
        slices_(conv.taps(), conv.inputs),
        threads_(threads_for(conv.work() / 2)) {
    // Each block of pixels may pack the weight again, which costs more than reading windows again.
    const int64_t wanted = ceil_div(fewest_tasks(threads_), conv.groups);
    const int64_t fewest = ceil_div(conv.pixels(), kBlockPixels);
    const int64_t widest = std::min(kWidest, kPanelFloats / slices_.deepest());
    const int64_t across = std::max(ceil_div(conv.outputs, widest), ceil_div(wanted, fewest));
    const Partition cols = Partition::in_blocks_of(
        std::max(kNarrowest, round_up(ceil_div(conv.outputs, across), kTileRows)), conv.outputs);
    const int64_t down = std::max(fewest, ceil_div(std::min<int64_t>(wanted, 4), cols.count));
    const Partition rows = Partition::in_blocks_of(
        round_up(ceil_div(conv.pixels(), down), kMostPixels), conv.pixels());
    grid_ =
        Grid{rows, cols, conv.groups}.for_threads(threads_, {kTileCols, 16}, {kLanes, kLanes / 2});
    down_ = grid_.rows.count, height_ = round_up(grid_.rows.longest(), kMostPixels);
    across_ = grid_.cols.count, width_ = round_up(grid_.cols.longest(), kLanes);
    const int64_t bytes = slices_.count() * slices_.deepest() * width_ * sizeof(float);
    holds_all_ = slices_.count() == 1 || (down_ > 2 && bytes <= second_level_cache_bytes() / 2);
  }

  void run() const {
    run_tasks(grid_.tasks(), threads_, [&](int64_t task) { run_block(task); });
  }

 private:
  static constexpr int64_t kBlockPixels = 252, kNarrowest = std::max<int64_t>(kTileRows, 32);
  static constexpr int64_t kWidest = 256, kPanelFloats = 32 << 10;

  struct Columns {
    int64_t group, first, width;  // `first` counts the channels of all groups
  };

  // What a thread has packed serves its next task too, if it is held whole.
  Columns columns_of(int64_t task) const {
    const int64_t index = holds_all_ && slices_.count() > 1 ? task / down_ : task;
    const int64_t group = task / (down_ * across_) % conv_.groups, block = index % across_;
    return {group, group * conv_.outputs + grid_.cols.begin(block), grid_.cols.length(block)};
  }

  int64_t row_block_of(int64_t task) const {
    return (holds_all_ && slices_.count() > 1 ? task : task / across_) % down_;
  }

  struct Packed {
    Scratch memory;
    float* data;
  };

  Frozen::Key key_of(Columns columns, int64_t slice) const {
    return {0, columns.first, columns.width, slice};
  }

  Matrix upcoming(int64_t task, int64_t slice) const {
    const bool is_last = slice + 1 == slices_.count();
    const Columns next = columns_of(task + is_last);
    const int64_t index = is_last ? 0 : slice + 1, floats = slices_[index].depth() * next.width;
    if (const Packed* own =
            filter_.frozen() ? filter_.frozen()->find<Packed>(key_of(next, index)) : nullptr)
      return {own->data, at::kFloat, 1, floats, floats, 1};
    return filter_.memory_of(next.first, next.width, slices_[index]);
  }

  // Null unless the weight is frozen.
  float* packed_ahead(Columns columns, int64_t index) const {
    if (!filter_.frozen()) return nullptr;
    const Slice slice = slices_[index];
    const auto pack = [&](Packed& to) {
      filter_.pack(columns.first, slice, {to.data, slice.depth(), columns.width});
    };
    const int64_t floats = slice.depth() * round_up(columns.width, kLanes);
    const Packed* own = filter_.frozen()->get<Packed>(key_of(columns, index), floats, pack);
    return own ? own->data : nullptr;
  }

  // One slice of a block.
  struct Pass {
    Columns columns;
    Panels weight;
    Block sums;
    int64_t top, rows;
    bool is_first, is_last, holds_sums;
  };

  void run_block(int64_t task) const {
    const Columns columns = columns_of(task);
    const int64_t block = row_block_of(task), top = grid_.rows.begin(block),
                  rows = grid_.rows.length(block);
    const int64_t stride = Block::stride_for(columns.width), count = slices_.count();
    const int64_t floats = slices_.deepest() * width_;
    thread_local Scratch packed, scratch;
    thread_local std::pair<int64_t, int64_t> held;
    float* const panels = packed.get((holds_all_ ? count : 1) * floats);
    const Block sums{scratch.get(std::max(count > 1 ? height_ : 0, batch_for(stride)) * stride),
                     stride};
    const std::pair own(call_, columns.first);
    const bool is_packed = std::exchange(held, own) == own && holds_all_;

    for (int64_t index = 0; index < count; ++index) {
      const Slice slice = slices_[index];
      float* const ahead = packed_ahead(columns, index);
      const Panels weight{ahead ? ahead : panels + (holds_all_ ? index * floats : 0), slice.depth(),
                          columns.width};
      if (!ahead && (!is_packed || filter_.frozen())) filter_.pack(columns.first, slice, weight);
      Prefetcher prefetcher;
      if (!is_packed && count * across_ * conv_.groups > 1) {
        const int64_t steps = prefetch_steps(sums.matrix(rows, slice.depth()), columns.width);
        prefetcher = upcoming(task, index).prefetcher(steps);
      }
      Windows windows(conv_, columns.group, slice, top);
      run_pass({columns, weight, sums, top, rows, index == 0, index + 1 == count, count > 1},
               windows, prefetcher);
    }
  }

  // So many pixels go through the steps together.
  static int64_t batch_for(int64_t stride) {
    return std::max<int64_t>(Result::kBatch / stride / kMostPixels, 1) * kMostPixels;
  }

  void run_pass(const Pass& pass, Windows& windows, Prefetcher& prefetcher) const {
    const auto [group, first, width] = pass.columns;
    constexpr int64_t kCopyStride = Block::stride_for(Slices::kDeepest + kLanes);
    alignas(kCacheLine) float copies[kMostPixels * kCopyStride];
    const Run whole{0, pass.weight.rows};
    const Parts in_place(windows.runs(), whole.length), copied({&whole, 1}, whole.length);
    const int64_t usual = width <= kNarrowVectors * kLanes ? kMostPixels : kTileCols;
    const int64_t at_once = batch_for(pass.sums.stride);

    for (int64_t done = 0; done < pass.rows; done += at_once) {
      const int64_t batch = std::min(at_once, pass.rows - done);
      const Block sums = pass.sums.from(pass.holds_sums ? done : 0);
      int64_t written = 0;  // pixels, straight to the output
      for (int64_t r = 0; r < batch; r += usual) {
        const int64_t pixel = pass.top + done + r, count = std::min(usual, batch - r);
        const int64_t pixels = tile_pixels(count);
        const float* corners[kMostPixels];
        const bool is_in_place = windows.find_next(count, corners);
        if (!is_in_place) {
          windows.copy_next(count, {copies, kCopyStride});
          for (int64_t i = 0; i < count; ++i) corners[i] = copies + i * kCopyStride;
        }
        std::fill(corners + count, corners + pixels, corners[0]);
        const bool writes = pass.is_last && count == pixels && result_.is_all_in_tail(width);
        written += writes ? count : 0;
        if (pass.is_last) result_.prefetch(pixel, count, first, width);
        const Parts& parts = is_in_place ? in_place : copied;
        for (int64_t col = 0; col < width; col += kTileRows) {
          const Block own = sums.from(r, col), panel = pass.weight.at(col);
          for (int64_t part = 0; part < parts.count(); ++part) {
            const Block earlier = pass.is_first && part == 0 ? Block{} : own;
            const bool ends = pass.is_last && part + 1 == parts.count();
            const WindowTile tile{panel[parts.depth_before(part)],
                                  corners,
                                  parts[part],
                                  earlier,
                                  ends && writes ? result_.output(pixel, first + col) : own,
                                  ends ? &result_.tail(writes) : nullptr,
                                  pixel,
                                  first + col};
            multiply_windows(tile, panel.stride / kLanes, pixels, prefetcher);
          }
        }
      }
      if (pass.is_last && written < batch)
        result_.run_steps(pass.top + done + written, batch - written, first, width,
                          sums.from(written));
    }
  }

  const Convolution& conv_;
  const Filter& filter_;
  const Result& result_;
  const Slices slices_;
  const int64_t threads_, call_ = new_call_number();
  Grid grid_;
  int64_t down_, across_, height_, width_;  // how many blocks, and the room for one
  bool holds_all_;  // whether all slices of a block's weight are packed side by side
};

}  // namespace mylib
