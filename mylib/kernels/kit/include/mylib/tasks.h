// Running numbered tasks on torch's thread pool.
#pragma once

#include <ATen/Parallel.h>
#include <mylib/partition.h>
#include <mylib/resources.h>

#include <atomic>
#include <memory>

namespace mylib {

// A build that defines this brings its own of the next two functions, as benchmarks/balance.h does.
#ifndef MYLIB_HAS_SCHEDULER
inline int64_t available_threads() {
  if (lent.team) return lent.team->threads();
  return at::in_parallel_region() ? 1 : at::get_num_threads();
}

// Each thread runs its own stretch of tasks in order and then helps with the others', since cores
// rarely run at one speed. A task's result must not depend on which thread runs it.
template <class Body>
void run_tasks(int64_t count, int64_t threads, const Body& body) {
  threads = std::min(threads, count);
  if (threads <= 1) {
    for (int64_t task = 0; task < count; ++task) body(task);
    return;
  }
  struct Cursor {  // padded, since malloc has no fast path for aligned memory
    char padding[kCacheLine - sizeof(int64_t)];
    std::atomic<int64_t> next;
  };
  const auto cursors = std::make_unique<Cursor[]>(threads + 1);
  for (int64_t t = 0; t < threads; ++t) cursors[t].next = count * t / threads;
  const auto work = [&](int64_t self) {
    for (int64_t turn = 0; turn < threads; ++turn) {
      const int64_t owner = (self + turn) % threads, end = count * (owner + 1) / threads;
      std::atomic<int64_t>& next = cursors[owner].next;
      while (next.load(std::memory_order_relaxed) < end) {
        const int64_t task = next.fetch_add(1, std::memory_order_relaxed);
        if (task < end) body(task);
      }
    }
  };
  if (lent.team) return lent.team->run(threads, work);
  at::parallel_for(0, threads, 1, [&](int64_t self, int64_t) { work(self); });
}
#endif

// Threads wake side by side, so once a second one pays, each further one needs less work.
inline int64_t threads_for(int64_t work) {
  return work < 2 * kParallelWork ? 1 : std::min(8 * work / kParallelWork, available_threads());
}

// Tells a thread whether what it prepared for an earlier task belongs to the present call.
inline int64_t new_call_number() {
  static std::atomic<int64_t> calls;
  return ++calls;
}

// Calls body(begin, end) on stretches of `count` items that each cost `work`.
template <class Body>
void run_ranges(int64_t count, int64_t work, const Body& body) {
  const int64_t threads = threads_for(count * work);
  const int64_t tasks = std::min(count, threads > 1 ? 4 * threads : 1);
  run_tasks(tasks, threads,
            [&](int64_t task) { body(count * task / tasks, count * (task + 1) / tasks); });
}

}  // namespace mylib
