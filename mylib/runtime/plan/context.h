// What the frames of one call share.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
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

using Stack = std::vector<c10::IValue>;

// Where a step may run, as to the plan's parallel region.
enum class Placement {
  kAnywhere,
  kInside,   // it would otherwise start threads itself
  kOutside,  // it would have one thread in there
};

class Recording;

struct Context {
  Signals signals;
  TensorLists lists;
  Stack stack;
  Arena arena;
  std::unique_ptr<at::RecordFunction> range;
  Team* team = nullptr;  // within a parallel region
  Recording* recording = nullptr;

  // If not, the caller must first enter or leave a region.
  bool admits(Placement placement) const {
    if (team) return placement != Placement::kOutside && !signals.are_due();
    return placement != Placement::kInside || at::get_num_threads() == 1 ||
           at::in_parallel_region();
  }

  // At exit, taking the GIL ends a daemon thread by unwinding it, which a parallel region forbids.
  void poll_signals() {
    if (!team) signals.poll();
  }

  void mark(const Mark& step) {
    range.reset();
    if (step.name.empty()) return;
    range = std::make_unique<at::RecordFunction>(at::RecordScope::FUNCTION);
    if (range->isActive()) range->before(step.name);
  }
};

// While the result lives, a kernel that borrows resources has these.
inline auto lend(const Call& call, Resources resources) {
  Resources* const own = call.resources ? reinterpret_cast<Resources* (*)()>(call.resources)() : 0;
  return c10::make_scope_exit([own, earlier = own ? std::exchange(*own, resources) : resources] {
    if (own) *own = earlier;
  });
}

// The results replace the arguments on the context's stack.
inline void call_op(const Call& call, Context& context, Resources resources) {
  const auto loan = lend(call, resources);
  call.op->callBoxed(context.stack);
}

inline const at::Tensor& result_in(const Stack& stack, const Result& result) {
  static const at::Tensor undefined;
  const c10::IValue* value = &stack[result.position];
  if (result.member >= 0) {
    TORCH_CHECK_INDEX(result.member < std::ssize(value->toListRef()),
                      "an op returned too few tensors");
    value = &value->toListRef()[result.member];
  }
  return value->isNone() ? undefined : value->toTensor();
}

}  // namespace mylib
