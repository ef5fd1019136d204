// A call of a plan from Python: its inputs, the GIL, its warnings and its outputs.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/GradMode.h>

#include "frame.h"
#include "reading.h"
#include "regions.h"

namespace mylib {

inline bool is_stale(const Program& program) { return program.epoch != withdrawn_ops(); }

// Whether ops do with it what they do when Python calls them.
inline bool is_plain_tensor(PyObject* object) {
  if (!is_tensor(object)) return false;
  using Overrides = at::impl::PythonTorchFunctionTLS;
  if (is_subclass(object) && Overrides::get_disabled_state() == at::impl::ENABLED) return false;
  const at::Tensor& tensor = tensor_of(object);
  return tensor.is_cpu() && tensor.has_storage() && !tensor.key_set().has_any(c10::python_ks);
}

inline bool bind(const Input& input, PyObject* object, Frame& frame) {
  Object inner;
  for (const Object& name : input.attributes) {
    inner = owned(PyObject_GetAttr(object, name.get()));
    object = inner.get();
  }
  const auto [kind, slot] = input.value;
  if (kind == Value::kTensor) {
    if (!is_plain_tensor(object)) return false;
    frame.store(slot, tensor_of(object));
    return true;
  }
  int has_overflown = 0;
  if (!PyLong_CheckExact(object)) return false;
  frame.integers[slot] = PyLong_AsLongLongAndOverflow(object, &has_overflown);
  return !has_overflown;
}

// As Inductor's wrapper does, it empties a list, so that a tensor is freed after its last use.
// Letting go of one takes the GIL. So it gives those that others hold anyway, to keep until the
// end.
inline std::vector<at::Tensor> consume(PyObject* inputs) {
  constexpr int kOurReferences = 2;  // the list's, and torch's own on behalf of the frame
  std::vector<at::Tensor> shared;
  if (!PyList_Check(inputs)) return shared;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(inputs); ++i) {
    PyObject* const input = PyList_GET_ITEM(inputs, i);
    if (is_tensor(input) && Py_REFCNT(input) > kOurReferences) shared.push_back(tensor_of(input));
  }
  PyList_SetSlice(inputs, 0, PyList_GET_SIZE(inputs), nullptr);
  return shared;
}

// Python can be warned only once the GIL is back.
class Warnings final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override { held_.push_back(warning); }

  void raise() const {
    for (const c10::Warning& warning : held_) {
      const bool is_users = std::holds_alternative<c10::Warning::UserWarning>(warning.type());
      PyObject* category = is_users ? PyExc_UserWarning : PyExc_DeprecationWarning;
      if (PyErr_WarnEx(category, warning.msg().c_str(), 1)) throw PythonError();
    }
  }

 private:
  std::vector<c10::Warning> held_;
};

// No destructor takes the GIL back: at exit Python ends a daemon thread there, by unwinding it.
void run_without_gil(auto& frame, Context& context) {
  Warnings warnings;
  std::exception_ptr failure;
  PyThreadState* const thread = PyEval_SaveThread();
  try {
    const c10::WarningUtils::WarningHandlerGuard guard(&warnings);
    const c10::AutoGradMode no_gradients(false);
    run_to_end(frame, context);
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  PyEval_RestoreThread(thread);
  if (failure) std::rethrow_exception(failure);
  warnings.raise();
}

inline Object to_python(const Value& output, const Frame& frame, PyObject* inputs) {
  if (output.kind == Value::kInput) return owned(PySequence_GetItem(inputs, output.slot));
  if (output.kind == Value::kNone) return Object(Py_NewRef(Py_None));
  return owned(output.kind == Value::kTensor ? THPVariable_Wrap(frame.buffer(output.slot).tensor)
                                             : PyLong_FromLongLong(frame.integers[output.slot]));
}

inline bool needs_python(const Program& program) {
  return is_stale(program) || at::impl::torch_function_mode_enabled();
}

// Gives None for a call that needs Python.
inline Object call_plan(const Program& program, PyObject* inputs, Recording* recording = nullptr) {
  const bool is_sequence = PyList_Check(inputs) || PyTuple_Check(inputs);
  bool can_run =
      is_sequence && PySequence_Fast_GET_SIZE(inputs) == program.arity && !needs_python(program);
  Context context;
  context.recording = recording;
  Frame frame(program, context);
  for (const Input& input : program.inputs)
    can_run = can_run && bind(input, PySequence_Fast_GET_ITEM(inputs, input.position), frame);
  if (!can_run) return Object(Py_NewRef(Py_None));
  for (const Input& input : program.inputs) {
    if (recording && input.value.kind == Value::kTensor)
      recording->add_input(frame.buffer(input.value.slot).tensor);
  }
  const std::vector<at::Tensor> shared = consume(inputs);

  run_without_gil(frame, context);
  Object outputs = owned(PyTuple_New(program.outputs.size()));
  for (size_t i = 0; i < program.outputs.size(); ++i)
    PyTuple_SET_ITEM(outputs.get(), i, to_python(program.outputs[i], frame, inputs).release());
  return outputs;
}

// Tells whether it could.
inline bool replay(const Recording& recording) {
  if (needs_python(recording.program()) || !recording.has_same_addresses()) return false;
  Context context;
  Recording::Replay run{recording, context};
  run_without_gil(run, context);
  return true;
}

}  // namespace mylib
