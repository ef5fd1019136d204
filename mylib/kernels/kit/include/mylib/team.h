// Threads that stay in one parallel region while their leader runs many kernels.
#pragma once

#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <thread>
#include <utility>
#include <vector>

namespace mylib {

// Spins, then yields, then sleeps: the thread that it waits for may need this core.
template <class Condition>
void wait_until(int64_t spins, const Condition& holds) {
  constexpr int64_t kYields = 1 << 11;
  for (int64_t tries = 0; !holds(); ++tries) {
    if (tries >= spins + kYields) {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    } else if (tries >= spins) {
      std::this_thread::yield();
    } else {
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
    }
  }
}

// Thread 0 leads, and the others `serve`. Unlike OpenMP's barrier, the end of a job waits only for
// the threads that joined it, so one that has lost its core holds nobody up.
class Team {
 public:
  using Job = c10::function_ref<void(int64_t thread)>;

  explicit Team(int64_t threads) : workers_(threads) {}

  // For the leader. Within a job, all others are taken.
  int64_t threads() const { return job_ ? 1 : workers_.size(); }

  // Calls job(0), and job(t) on each thread below `threads` that arrives before that returns. So
  // job(0) must do whatever work is left.
  void run(int64_t threads, Job job) {
    if (job_) return job(0);
    threads = std::min(threads, this->threads());
    job_ = &job;
    offer_.store(++jobs_ << kThreadBits | threads);
    attempt(0);
    // A worker sets its flag and then reads the offer, and we do the reverse. In the one order of
    // sequentially consistent operations, either it sees the offer gone or we see its flag.
    offer_.store(0);
    for (int64_t t = 1; t < threads; ++t)
      wait_until(kLeadersSpins, [&] { return !workers_[t].is_busy.load(); });
    job_ = nullptr;
    std::exception_ptr failure;
    for (int64_t t = 0; t < threads; ++t) {
      if (workers_[t].failure) failure = std::exchange(workers_[t].failure, nullptr);
    }
    if (failure) std::rethrow_exception(failure);
  }

  void dismiss() { offer_.store(kDismissed); }

  // Returns once the team is dismissed.
  void serve(int64_t thread) {
    for (uint64_t last = 0, offer = 0;; last = offer) {
      wait_until(kWorkersSpins, [&] {
        offer = offer_.load(std::memory_order_relaxed);
        return offer != last && uint64_t(thread) < offer % (1 << kThreadBits);
      });
      if (offer == kDismissed) return;
      workers_[thread].is_busy.store(true);
      if (offer_.load() == offer) attempt(thread);
      workers_[thread].is_busy.store(false, std::memory_order_release);
    }
  }

 private:
  static constexpr int kThreadBits = 20, kLine = 128;  // Apple's cache line
  static constexpr uint64_t kDismissed = -1;
  // On a shared core, a yield costs a whole time slice. So the leader outwaits a task, and a worker
  // only a few small kernels. A spin takes about 20 ns.
  static constexpr int64_t kLeadersSpins = 1 << 15, kWorkersSpins = 1 << 11;

  struct alignas(kLine) Worker {
    std::atomic<bool> is_busy;
    std::exception_ptr failure;
  };

  void attempt(int64_t thread) {
    try {
      (*job_)(thread);
    } catch (...) {
      workers_[thread].failure = std::current_exception();
    }
  }

  alignas(kLine) std::atomic<uint64_t> offer_;  // a job's number, and how many threads it wants
  const Job* job_ = nullptr;
  uint64_t jobs_ = 0;
  std::vector<Worker> workers_;
};

}  // namespace mylib
