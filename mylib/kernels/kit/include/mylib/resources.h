// What a plan lends to the kernel that it is calling.
#pragma once

#include <mylib/arena.h>
#include <mylib/team.h>

#include <functional>

namespace mylib {

// Below this many multiply-adds, waking other threads costs more than they save.
constexpr int64_t kParallelWork = 1 << 15;

using Launch = std::function<void()>;

struct Resources {
  Team* team = nullptr;
  Arena* arena = nullptr;
  Launch* launch = nullptr;  // while the plan records
};

inline thread_local Resources lent;  // each library has its own

// Calls work(state...), which must be all of the kernel that reads or writes elements, other than
// through ATen. A plan that records keeps a copy, and repeats it in place of the kernel.
void launch(const auto& work, const auto&... state) {
  std::invoke(work, state...);
  if (lent.launch) *lent.launch = [=] { std::invoke(work, state...); };
}

}  // namespace mylib

// For a file whose kernels start threads only through tasks.h, unless their first operand is large.
// A plan calls them within its parallel region, where ATen's ops run on one thread.
#define MYLIB_BORROWS_RESOURCES                                                           \
  extern "C" __attribute__((visibility("default"))) mylib::Resources* mylib_resources() { \
    return &mylib::lent;                                                                  \
  }
