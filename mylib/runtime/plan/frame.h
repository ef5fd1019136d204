// One run of a program. Nothing here needs the GIL.
#pragma once

#include <ATen/EmptyTensor.h>

#include "loops.h"
#include "recording.h"

namespace mylib {

// One of the wrapper's assertions failed.
struct FailedCheck : std::runtime_error {
  using runtime_error::runtime_error;
};

class Frame {
 public:
  c10::SmallVector<int64_t, 64> integers;

  Frame(const Program& program, Context& context)
      : integers(program.integers.begin(), program.integers.end()),
        own_(program.tensors),
        buffers_(program.tensors),
        program_(program),
        context_(context) {}

  const Buffer& buffer(Slot slot) const { return *buffers_[slot]; }

  void store(Slot slot, at::Tensor tensor) {
    own_[slot].reset(std::move(tensor));
    buffers_[slot] = &own_[slot];
  }

  // Goes on to the end, and tells so, or to a step for which the caller must enter or leave a
  // parallel region.
  bool resume() {
    for (; next_ < program_.steps.size(); ++next_) {
      const Step& step = program_.steps[next_];
      if (!std::visit([this](const auto& each) { return try_run(each); }, step.instruction))
        return false;
      for (const Slot tensor : step.freed) own_[tensor].reset();
    }
    return true;
  }

 private:
  using Numbers = c10::SmallVector<int64_t, 8>;

  bool try_run(const auto& step) {
    run(step);
    return true;
  }

  bool try_run(const Loop& step) { return try_kernel(step); }
  bool try_run(const Call& step) { return try_kernel(step); }

  bool try_kernel(const auto& step) {
    const Placement placement = placement_of(step);
    if (!context_.admits(placement)) return false;
    run(step, placement);
    context_.poll_signals();
    return true;
  }

  static Placement placement_of(const Loop& step) {
    return step.is_parallel || loops_need_gil ? Placement::kOutside : Placement::kAnywhere;
  }

  Placement placement_of(const Call& step) const {
    // ATen would copy a small operand on one thread anyway.
    if (!step.resources || step.arguments[0].passing != Argument::kTensor ||
        buffer(step.arguments[0].slots[0]).tensor.numel() > kParallelWork)
      return Placement::kOutside;
    const auto is_large = [&](Slot slot) {
      return slot != kNoSlot && buffer(slot).tensor.numel() >= 2 * kParallelWork;
    };
    const auto has_large = [&](const Argument& argument) {
      return argument.passing >= Argument::kTensor && std::ranges::any_of(argument.slots, is_large);
    };
    return std::ranges::any_of(step.arguments, has_large) ? Placement::kInside
                                                          : Placement::kAnywhere;
  }

  Numbers numbers(const Slots& slots) const {
    Numbers values;
    for (const Slot slot : slots) values.push_back(integers[slot]);
    return values;
  }

  void run(const Compute& step) {
    integers[step.result] = computed(step.operation, integers[step.left], integers[step.right]);
  }

  static int64_t computed(Compute::Operation operation, int64_t a, int64_t b) {
    switch (operation) {
      case Compute::kAdd:
        return a + b;
      case Compute::kSubtract:
        return a - b;
      case Compute::kMultiply:
        return a * b;
      case Compute::kDivide:
        return floor_divide(a, b);
      case Compute::kRemainder:
        return a - floor_divide(a, b) * b;
      case Compute::kMin:
        return std::min(a, b);
      case Compute::kMax:
        return std::max(a, b);
      case Compute::kLess:
        return a < b;
      default:
        return a <= b;
    }
  }

  static int64_t floor_divide(int64_t a, int64_t b) {
    TORCH_CHECK(b != 0, "a size is divided by zero");
    return a % b != 0 && (a < 0) != (b < 0) ? a / b - 1 : a / b;
  }

  void run(const Measure& step) {
    const at::Tensor& tensor = buffer(step.tensor).tensor;
    integers[step.result] = step.is_stride ? tensor.stride(step.axis) : tensor.size(step.axis);
  }

  void run(const Allocate& step) {
    const Numbers sizes = numbers(step.layout.sizes), strides = numbers(step.layout.strides);
    const bool may_reuse = !context_.recording && Arena::suits(sizes, step.dtype);
    at::Tensor tensor = may_reuse
                            ? context_.arena.get(sizes, strides, step.dtype)
                            : at::Tensor(at::detail::empty_strided_cpu(sizes, strides, step.dtype));
    if (context_.recording) context_.recording->add_temporary(tensor);
    store(step.result, std::move(tensor));
  }

  void run(const Reinterpret& step) {
    const Buffer& base = buffer(step.base);
    auto view =
        c10::make_intrusive<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(base.storage),
                                             base.tensor.key_set(), base.tensor.dtype());
    view->set_sizes_and_strides(at::IntArrayRef(numbers(step.layout.sizes)),
                                at::IntArrayRef(numbers(step.layout.strides)),
                                base.offset + integers[step.offset]);
    store(step.result, at::Tensor(std::move(view)));
  }

  void run(const Load& step) {
    if (context_.recording) context_.recording->add_input(step.constant);
    store(step.result, step.constant);
  }

  void run(const Check& step) const {
    const at::Tensor& tensor = buffer(step.tensor).tensor;
    if (!tensor.defined()) throw FailedCheck(c10::str("expected a tensor from ", step.origin));
    if (step.dtype != at::ScalarType::Undefined && step.dtype != tensor.scalar_type())
      throw FailedCheck(c10::str("expected ", step.dtype, " but got ", tensor.scalar_type(),
                                 " from ", step.origin));
    if (!has_layout(tensor, step.layout))
      throw FailedCheck(c10::str("expected size ", at::IntArrayRef(numbers(step.layout.sizes)),
                                 " and stride ", at::IntArrayRef(numbers(step.layout.strides)),
                                 " but got ", tensor.sizes(), " and ", tensor.strides(), " from ",
                                 step.origin));
  }

  // A stride counts only where it leads to another element.
  bool has_layout(const at::Tensor& tensor, const Layout& layout) const {
    const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
    if (sizes.size() != layout.sizes.size()) return false;
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      if (sizes[axis] != integers[layout.sizes[axis]]) return false;
      if (sizes[axis] > 1 && strides[axis] != integers[layout.strides[axis]] && tensor.numel() > 0)
        return false;
    }
    return true;
  }

  void run(const CheckAlignment& step) const {
    const Buffer& own = buffer(step.tensor);
    if (own.offset * own.item_size % step.alignment != 0)
      throw FailedCheck(c10::str("expected the result of ", step.origin, " to be ", step.alignment,
                                 " bytes aligned"));
  }

  void run(const Loop& step, Placement placement) {
    c10::SmallVector<int64_t, 32> words;
    for (const auto [tensor, integer] : step.arguments) {
      const Buffer* base = tensor == kNoSlot ? nullptr : &buffer(tensor);
      const int64_t start = base ? reinterpret_cast<intptr_t>(base->data) : 0;
      words.push_back(start + integers[integer] * (base ? base->item_size : 1));
    }
    perform(placement, [&step, words](Context&) { call_loop(step.function, words); });
  }

  void perform(Placement placement, const auto& action) {
    action(context_);
    if (context_.recording) context_.recording->add_step(placement, action);
  }

  void run(const Call& step, Placement placement) {
    Stack& stack = context_.stack;
    for (const Argument& argument : step.arguments) stack.push_back(boxed(argument));
    if (context_.recording) {
      context_.recording->add_call(step, placement, context_);
    } else {
      call_op(step, context_, {context_.team, &context_.arena});
    }
    for (const Result& result : step.results) store(result.tensor, result_in(stack, result));
    stack.clear();
    context_.lists.give_back();
  }

  c10::IValue boxed(const Argument& argument) const {
    const Slots& slots = argument.slots;
    switch (argument.passing) {
      case Argument::kInteger:
        return integers[slots[0]];
      case Argument::kIntegers:
        return at::IntArrayRef(numbers(slots));
      case Argument::kTensor:
        return buffer(slots[0]).tensor;
      case Argument::kTensors:
        return filled(context_.lists.take(), slots);
      case Argument::kOptionalTensors:
        return filled(c10::List<std::optional<at::Tensor>>(), slots);
      default:
        return argument.constant.value;
    }
  }

  template <class Member>
  c10::List<Member> filled(c10::List<Member> list, const Slots& slots) const {
    for (const Slot slot : slots) list.push_back(slot == kNoSlot ? Member() : buffer(slot).tensor);
    return list;
  }

  void run(const Mark& step) {
    perform(Placement::kAnywhere, [&step](Context& context) { context.mark(step); });
  }

  void run(const CountWrite& step) {
    const at::Tensor& tensor = buffer(step.tensor).tensor;
    if (tensor.is_inference()) return;
    perform(Placement::kAnywhere,
            [tensor](Context&) { tensor.unsafeGetTensorImpl()->bump_version(); });
  }

  bool try_run(const Invoke& step) {
    if (!inner_) enter(step);
    if (!inner_->resume()) return false;
    for (size_t i = 0; i < step.outputs.size(); ++i) {
      const auto [kind, slot] = step.plan->outputs[i];
      if (kind == Value::kInteger) integers[step.outputs[i]] = inner_->integers[slot];
      if (kind == Value::kTensor) store(step.outputs[i], inner_->buffer(slot).tensor);
    }
    inner_.reset();
    return true;
  }

  void enter(const Invoke& step) {
    inner_ = std::make_unique<Frame>(*step.plan, context_);
    for (size_t i = 0; i < step.inputs.size(); ++i) {
      const auto [kind, slot] = step.plan->inputs[i].value;
      if (kind == Value::kInteger) inner_->integers[slot] = integers[step.inputs[i]];
      if (kind == Value::kTensor) inner_->buffers_[slot] = buffers_[step.inputs[i]];
    }
  }

  c10::SmallVector<Buffer, 64> own_;
  c10::SmallVector<const Buffer*, 64> buffers_;  // an inner frame borrows its inputs
  const Program& program_;
  Context& context_;
  size_t next_ = 0;
  std::unique_ptr<Frame> inner_;
};

}  // namespace mylib
