// What a plan is made of. instructions.py has the same records, and says what each means.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <variant>

#include "../python.h"

namespace mylib {

using Slot = int32_t;
using Slots = std::vector<Slot>;
constexpr Slot kNoSlot = -1;

struct Program;

struct Value {
  enum Kind { kNone, kInteger, kTensor, kInput } kind;
  Slot slot;
  auto fields() { return std::tie(kind, slot); }
};

struct Compute {
  enum Operation { kAdd, kSubtract, kMultiply, kDivide, kRemainder, kMin, kMax, kLess, kAtMost };
  Slot result;
  Operation operation;
  Slot left, right;
  auto fields() { return std::tie(result, operation, left, right); }
};

struct Measure {
  Slot result, tensor;
  int axis;
  bool is_stride;
  auto fields() { return std::tie(result, tensor, axis, is_stride); }
};

struct Layout {
  Slots sizes, strides;
  auto fields() { return std::tie(sizes, strides); }
};

struct Allocate {
  Slot result;
  Layout layout;
  at::ScalarType dtype;
  auto fields() { return std::tie(result, layout, dtype); }
};

struct Reinterpret {
  Slot result, base;
  Layout layout;
  Slot offset;
  auto fields() { return std::tie(result, base, layout, offset); }
};

struct Load {
  Slot result;
  at::Tensor constant;
  auto fields() { return std::tie(result, constant); }
};

struct Check {
  Slot tensor;
  Layout layout;
  at::ScalarType dtype;
  std::string origin;
  auto fields() { return std::tie(tensor, layout, dtype, origin); }
};

struct CheckAlignment {
  Slot tensor;
  int64_t alignment;
  std::string origin;
  auto fields() { return std::tie(tensor, alignment, origin); }
};

struct Word {
  Slot tensor, integer;
  auto fields() { return std::tie(tensor, integer); }
};

struct Loop {
  intptr_t function;
  std::vector<Word> arguments;
  bool is_parallel;
  auto fields() { return std::tie(function, arguments, is_parallel); }
};

struct Constant {
  c10::IValue value;
};

struct Argument {
  enum Passing {
    kDefault,
    kConstant,
    kDtype,
    kCpu,
    kInteger,
    kIntegers,
    kTensor,
    kTensors,
    kOptionalTensors,
  } passing;
  Slots slots;
  Constant constant;
  auto fields() { return std::tie(passing, slots, constant); }
};

struct Result {
  Slot tensor;
  int position, member;
  auto fields() { return std::tie(tensor, position, member); }
};

struct Call {
  std::string name, overload;
  std::vector<Argument> arguments;
  std::vector<Result> results;
  intptr_t resources;
  std::optional<c10::OperatorHandle> op;
  auto fields() { return std::tie(name, overload, arguments, results, resources); }
};

struct Mark {
  std::string name;
  auto fields() { return std::tie(name); }
};

struct CountWrite {
  Slot tensor;
  auto fields() { return std::tie(tensor); }
};

struct Invoke {
  std::shared_ptr<const Program> plan;
  Slots inputs, outputs;
  auto fields() { return std::tie(plan, inputs, outputs); }
};

using Instruction = std::variant<Compute, Measure, Allocate, Reinterpret, Load, Check,
                                 CheckAlignment, Loop, Call, Mark, CountWrite, Invoke>;

struct Step {
  Instruction instruction;
  Slots freed;
  auto fields() { return std::tie(instruction, freed); }
};

struct Input {
  int position;
  std::vector<Object> attributes;
  Value value;
  auto fields() { return std::tie(position, attributes, value); }
};

// It never changes once it is read, so any number of threads may run it.
struct Program {
  static constexpr char kName[] = "mylib.Plan";

  int arity;
  std::vector<Input> inputs;
  std::vector<Value> outputs;
  std::vector<Step> steps;
  std::vector<int64_t> integers;
  int tensors;
  int64_t epoch;  // how many ops had left the dispatcher when it was read
  auto fields() { return std::tie(arity, inputs, outputs, steps, integers, tensors); }
};

}  // namespace mylib
