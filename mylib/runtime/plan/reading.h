// A program from Python's records.
#pragma once

#include "instructions.h"

namespace mylib {

// A handle dangles once its op is withdrawn, as happens when a user declares an op again.
inline int64_t withdrawn_ops() {
  static std::atomic<int64_t> count;
  struct Listener final : c10::OpRegistrationListener {
    void onOperatorRegistered(const c10::OperatorHandle&) override {}
    void onOperatorDeregistered(const c10::OperatorHandle&) override { ++count; }
  };
  [[maybe_unused]] static const auto* const registration = new c10::RegistrationHandleRAII(
      c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<Listener>()));
  return count.load(std::memory_order_relaxed);
}

template <class T>
T read_as(PyObject* from) {
  T value;
  read(from, value);
  return value;
}

inline c10::IValue to_ivalue(PyObject* from) {
  if (from == Py_None) return {};
  if (PyBool_Check(from)) return from == Py_True;
  if (PyLong_Check(from)) return read_as<int64_t>(from);
  if (PyFloat_Check(from)) return PyFloat_AS_DOUBLE(from);
  if (PyUnicode_Check(from)) return read_as<std::string>(from);
  if (is_tensor(from)) return tensor_of(from);
  const auto members = read_as<std::vector<Object>>(from);
  const bool has_flags = PyBool_Check(members.at(0).get());
  c10::impl::GenericList list(has_flags ? c10::TypePtr(c10::BoolType::get())
                                        : c10::TypePtr(c10::FloatType::get()));
  for (const Object& member : members) list.push_back(to_ivalue(member.get()));
  return list;
}

inline void read(PyObject* from, Constant& to) { to = {to_ivalue(from)}; }

// Finds the op, and turns whatever is the same in each call into a constant.
inline void resolve(Call& call) {
  call.op =
      c10::Dispatcher::singleton().findSchemaOrThrow(call.name.c_str(), call.overload.c_str());
  const auto& parameters = call.op->schema().arguments();
  TORCH_CHECK(parameters.size() == call.arguments.size(), call.name, " has changed");
  for (size_t i = 0; i < parameters.size(); ++i) {
    Argument& argument = call.arguments[i];
    c10::IValue& constant = argument.constant.value;
    if (argument.passing == Argument::kDefault) constant = parameters[i].default_value().value();
    if (argument.passing == Argument::kDtype) constant = constant.toTensor().scalar_type();
    if (argument.passing == Argument::kCpu) constant = c10::Device(c10::kCPU);
    if (argument.passing <= Argument::kCpu) argument.passing = Argument::kConstant;
  }
}

inline void read(PyObject* from, Instruction& to) {
  const std::string_view kind = Py_TYPE(from)->tp_name;
  if (kind == "Compute") return read(from, to.emplace<Compute>());
  if (kind == "Measure") return read(from, to.emplace<Measure>());
  if (kind == "Allocate") return read(from, to.emplace<Allocate>());
  if (kind == "Reinterpret") return read(from, to.emplace<Reinterpret>());
  if (kind == "Load") return read(from, to.emplace<Load>());
  if (kind == "Check") return read(from, to.emplace<Check>());
  if (kind == "CheckAlignment") return read(from, to.emplace<CheckAlignment>());
  if (kind == "Loop") return read(from, to.emplace<Loop>());
  if (kind == "Mark") return read(from, to.emplace<Mark>());
  if (kind == "CountWrite") return read(from, to.emplace<CountWrite>());
  if (kind == "Invoke") return read(from, to.emplace<Invoke>());
  TORCH_CHECK_TYPE(kind == "Call", "there is no instruction ", kind);
  read(from, to.emplace<Call>());
  resolve(std::get<Call>(to));
}

inline std::shared_ptr<const Program> read_program(PyObject* from) {
  const auto program = std::make_shared<Program>();
  program->epoch = withdrawn_ops();
  read(from, *program);
  for (const Step& step : program->steps) {
    if (const auto* invoke = std::get_if<Invoke>(&step.instruction))
      program->epoch = std::min(program->epoch, invoke->plan->epoch);
  }
  return program;
}

}  // namespace mylib
