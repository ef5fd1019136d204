// What a plan lends to the kernel that it is calling.
#pragma once

#include <mylib/arena.h>
#include <mylib/team.h>

namespace mylib {

// Below this many multiply-adds, waking other threads costs more than they save.
constexpr int64_t kParallelWork = 1 << 15;

struct Resources {
  Team* team = nullptr;
  Arena* arena = nullptr;
};

inline thread_local Resources lent;  // each library has its own

}  // namespace mylib

// For a file whose kernels start threads only through tasks.h, unless their first operand is large.
// A plan calls them within its parallel region, where ATen's ops run on one thread.
#define MYLIB_BORROWS_RESOURCES                                                           \
  extern "C" __attribute__((visibility("default"))) mylib::Resources* mylib_resources() { \
    return &mylib::lent;                                                                  \
  }
