// Scratch space and prefetching.
#pragma once

#ifdef __linux__
#include <unistd.h>
#endif

#include <mylib/outputs.h>

namespace mylib {

inline int64_t second_level_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (bytes > 0) return bytes;
#endif
  return 512 << 10;
}

// Floats for one call. Declare it `thread_local`, so that its pages stay mapped between calls.
// Every thread that uses it must pass the declaration, or its copy is never destroyed: a task
// declares its own, and does not name one from outside its lambda.
class Scratch {
 public:
  // More than this is kept only until a call needs less.
  static constexpr int64_t kMostKept = 4 << 20;

  float* get(int64_t count) {
    if (count > capacity_ || (capacity_ > kMostKept && count <= kMostKept)) {
      capacity_ = 0;
      memory_ = c10::GetDefaultCPUAllocator()->allocate(count * sizeof(float));
      capacity_ = count;
    }
    return static_cast<float*>(memory_.get());
  }

 private:
  c10::DataPtr memory_;
  int64_t capacity_ = 0;
};

// Walks over the lines of a block that will be needed next, a few at each step of a compute loop.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const void* start, int64_t runs, int64_t run_bytes, int64_t stride, int64_t steps)
      : line_(static_cast<const char*>(start)), stride_(stride), runs_(runs) {
    if (run_bytes == stride && runs > 0) run_bytes *= std::exchange(runs_, 1);
    const bool aligned = (reinterpret_cast<intptr_t>(start) | stride) % kCacheLine == 0;
    span_ = round_up(run_bytes + (aligned ? 0 : kCacheLine - 1), kCacheLine);
    end_ = line_ + span_;
    per_step_ = ceil_div(runs_ * span_ / kCacheLine, std::max<int64_t>(steps, 1));
    if (span_ <= 0) runs_ = 0;
  }

  bool done() const { return runs_ <= 0; }

  MYLIB_INLINE void step() {
    if (done()) return;
    const char *line = line_, *end = end_;
    for (int64_t left = per_step_; left > 0; --left) {
      __builtin_prefetch(line, 0, 2);
      if ((line += kCacheLine) != end) continue;
      if (--runs_ == 0) return;
      end += stride_, line = end - span_;
    }
    line_ = line, end_ = end;
  }

 private:
  const char *line_ = nullptr, *end_ = nullptr;
  int64_t span_ = 0, stride_ = 0, runs_ = 0, per_step_ = 0;
};

}  // namespace mylib
