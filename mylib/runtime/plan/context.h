// What the frames of one call share.
#pragma once

#include <mylib/resources.h>

#include <chrono>

#include "instructions.h"

namespace mylib {

// Lets Python handle a signal, such as Ctrl-C, between two kernels of a long call.
class Signals {
 public:
  bool are_due() const { return Clock::now() >= next_; }

  void poll() {
    if (!are_due()) return;
    with_gil([] {
      if (PyErr_CheckSignals()) throw PythonError();
    });
    next_ = Clock::now() + kInterval;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{50};
  Clock::time_point next_ = Clock::now() + kInterval;
};

// Lists for an op's arguments. A token has hundreds, and a new one costs two allocations.
class TensorLists {
 public:
  c10::List<at::Tensor> take() {
    if (taken_ == lists_.size()) lists_.emplace_back();
    return lists_[taken_++];
  }

  void give_back() {
    for (; taken_ > 0; --taken_) {
      c10::List<at::Tensor>& list = lists_[taken_ - 1];
      if (list.use_count() > 1) list = c10::List<at::Tensor>();  // the op has kept it
      list.clear();
    }
  }

 private:
  std::vector<c10::List<at::Tensor>> lists_;
  size_t taken_ = 0;
};

struct Context {
  Signals signals;
  TensorLists lists;
  std::vector<c10::IValue> stack;
  Arena arena;
  Team* team = nullptr;  // within a parallel region
};

// While it lives, a kernel that borrows resources has the context's.
class Loan {
 public:
  Loan(const Call& call, Context& context) {
    if (!call.resources) return;
    borrower_ = reinterpret_cast<Resources* (*)()>(call.resources)();
    earlier_ = std::exchange(*borrower_, {context.team, &context.arena});
  }
  Loan(const Loan&) = delete;
  ~Loan() {
    if (borrower_) *borrower_ = earlier_;
  }

 private:
  Resources* borrower_ = nullptr;
  Resources earlier_;
};

}  // namespace mylib
