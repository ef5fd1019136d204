// Stands in for the kit's thread pool, and times each task as if there were many cores.
//
// Each thread that is simulated is a real one, with its own scratch and packed operands. They take
// turns, so a small machine will do.
#pragma once

#define MYLIB_HAS_SCHEDULER

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <functional>
#include <semaphore>
#include <thread>

namespace mylib {

// An array of balance.py's. For each step, `entries` has the address of its name, its threads, its
// nanoseconds in all, its number of tasks, and the nanoseconds of each.
struct TaskLog {
  int64_t threads, turn, is_in_task, length, entries[];

  static TaskLog& get() {
    static auto* const log = reinterpret_cast<TaskLog*>(std::atoll(std::getenv("MYLIB_TASK_LOG")));
    return *log;
  }
};

class SimulatedThread {
 public:
  static SimulatedThread& at(size_t index) {
    static auto* const all = new std::deque<SimulatedThread>;  // they never end
    while (all->size() <= index) all->emplace_back();
    return (*all)[index];
  }

  SimulatedThread() {
    std::thread([this] {
      for (;; done_.release()) ready_.acquire(), job_();
    }).detach();
  }

  void run(std::function<void()> job) { job_ = std::move(job), ready_.release(), done_.acquire(); }

 private:
  std::function<void()> job_;
  std::binary_semaphore ready_{0}, done_{0};
};

inline int64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline int64_t available_threads() {
  return TaskLog::get().is_in_task ? 1 : std::max<int64_t>(TaskLog::get().threads, 1);
}

inline void time_tasks(const char* name, int64_t count, int64_t threads,
                       const std::function<void(int64_t)>& body) {
  TaskLog& log = TaskLog::get();
  if (log.is_in_task || !log.threads || !count) {
    for (int64_t task = 0; task < count; ++task) body(task);
    return;
  }
  const int64_t start = nanoseconds();
  int64_t* const entry = log.entries + log.length;
  threads = std::min(threads, count);
  log.is_in_task = true;
  // The first to run finds cold caches, so that is another one each time.
  for (int64_t i = 0; i < threads; ++i) {
    const int64_t own = (i + log.turn * (threads / 2 | 1)) % threads;
    SimulatedThread::at(own).run([&] {
      for (int64_t task = count * own / threads; task < count * (own + 1) / threads; ++task) {
        const int64_t before = nanoseconds();
        body(task);
        entry[4 + task] = nanoseconds() - before;
      }
    });
  }
  entry[0] = reinterpret_cast<intptr_t>(name), entry[1] = threads, entry[3] = count;
  entry[2] = nanoseconds() - start;
  log.is_in_task = false, log.length += 4 + count;
}

template <class Body>
void run_tasks(int64_t count, int64_t threads, const Body& body) {
  time_tasks(__PRETTY_FUNCTION__, count, threads, std::cref(body));
}

}  // namespace mylib
