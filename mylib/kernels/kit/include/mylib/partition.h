// Cutting a matrix of results into blocks that keep every thread busy.
#pragma once

#include <mylib/simd.h>

#include <array>
#include <map>

namespace mylib {

// The finest unit of an axis, and what a block costs beyond its own items, counted in items.
struct Grain {
  int64_t unit, overhead;
};

// An axis in `count` blocks of whole units, which differ by at most one unit.
struct Partition {
  int64_t size, unit, count;

  static Partition in_blocks_of(int64_t block, int64_t size) {
    return {size, block, ceil_div(size, block)};
  }

  int64_t units() const { return ceil_div(size, unit); }
  int64_t longest() const { return std::min(size, ceil_div(units(), count) * unit); }
  int64_t begin(int64_t block) const { return std::min(size, units() * block / count * unit); }
  int64_t length(int64_t block) const { return begin(block + 1) - begin(block); }

  // As `Grid::for_threads`, for tasks that differ along this axis alone.
  Partition for_threads(int64_t threads, Grain grain, int64_t copies = 1) const;
};

// Cores differ in speed, so even two threads want some tasks to spare.
inline int64_t fewest_tasks(int64_t threads) { return threads > 1 ? 8 : 1; }

// A task is a block of rows by a block of columns, in one of `copies` such matrices.
struct Grid {
  Partition rows, cols;
  int64_t copies = 1;

  int64_t tasks() const { return copies * rows.count * cols.count; }

  // With smaller blocks, where that lets the last thread finish clearly earlier.
  Grid for_threads(int64_t threads, Grain row, Grain col) const {
    if (threads == 1 || tasks() >= kEnoughRounds * threads) return *this;
    // The search takes microseconds, as a small step does.
    thread_local std::map<std::array<int64_t, 12>, Grid> known;
    const std::array key{rows.size, rows.unit, rows.count, cols.size,    cols.unit, cols.count,
                         copies,    threads,   row.unit,   row.overhead, col.unit,  col.overhead};
    if (const auto found = known.find(key); found != known.end()) return found->second;
    if (known.size() > 1024) known.clear();
    return known[key] = search(threads, row, col);
  }

 private:
  static constexpr int64_t kEnoughRounds = 4;  // a last round that is nearly empty costs a fifth

  Grid search(int64_t threads, Grain row, Grain col) const {
    // Leaving a thread without a task counts as an eighth slower, which settles near ties.
    const auto cost = [&](const Grid& grid) {
      return double(ceil_div(grid.tasks(), threads)) * (grid.rows.longest() + row.overhead) *
             (grid.cols.longest() + col.overhead) * (grid.tasks() < threads ? 1.125 : 1);
    };
    const auto finer = [](const Partition& axis, int64_t unit, int64_t count) {
      const int64_t units = ceil_div(axis.size, unit);
      const int64_t fewest = ceil_div(units, ceil_div(axis.longest(), unit));
      return Partition{axis.size, unit, std::clamp(count, fewest, units)};
    };
    Grid best = *this;
    double least = 0.9 * cost(best);
    for (int64_t rounds = 1; rounds <= kEnoughRounds + 1; ++rounds) {
      const int64_t wanted = rounds * threads / copies;
      for (int64_t across = 1; across <= wanted; ++across) {
        const Partition own = finer(cols, col.unit, across);
        const Grid grid{finer(rows, row.unit, wanted / own.count), own, copies};
        if (cost(grid) < least) best = grid, least = cost(grid);
      }
    }
    return best;
  }
};

inline Partition Partition::for_threads(int64_t threads, Grain grain, int64_t copies) const {
  return Grid{{1, 1, 1}, *this, copies}.for_threads(threads, {1, 0}, grain).cols;
}

}  // namespace mylib
