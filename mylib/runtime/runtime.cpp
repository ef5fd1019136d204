// The runtime's Python module.
#include "guards/signals.h"
#include "guards/snapshot.h"
#include "plan/calls.h"

namespace mylib {
namespace {

Object boolean(bool value) { return owned(PyBool_FromLong(value)); }

Object make_plan(PyObject* program) { return capsule_of(read_program(program)); }

Object run_plan(PyObject* plan, PyObject* inputs) {
  return call_plan(*in_capsule<Program>(plan), inputs);
}

Object record_plan(PyObject* plan, PyObject* inputs) {
  const auto recording = std::make_shared<Recording>(in_capsule<Program>(plan));
  const Object outputs = call_plan(recording->program(), inputs, recording.get());
  const Object kept =
      recording->is_usable() ? capsule_of<Recording>(recording) : Object(Py_NewRef(Py_None));
  return owned(PyTuple_Pack(2, outputs.get(), kept.get()));
}

Object replay_plan(PyObject* recording) {
  return boolean(replay(*in_capsule<Recording>(recording)));
}

Object is_plan_stale(PyObject* plan) { return boolean(is_stale(*in_capsule<Program>(plan))); }

Object serialise_loops() { return boolean(loops_need_gil = true); }

Object take_snapshot(PyObject* objects, PyObject* alive) {
  using Objects = std::vector<Object>;
  return capsule_of(
      std::make_shared<const Snapshot>(read_as<Objects>(objects), read_as<Objects>(alive)));
}

Object holds(PyObject* snapshot) { return boolean(in_capsule<Snapshot>(snapshot)->holds()); }

Object address_of_impl(PyObject* tensor) {
  return owned(PyLong_FromVoidPtr(tensor_of(tensor).unsafeGetTensorImpl()));
}

template <class... Parameters>
Object call(Object (*function)(Parameters...), PyObject* const* args, Py_ssize_t count) {
  TORCH_CHECK_TYPE(count == sizeof...(Parameters), "wrong number of arguments");
  return std::apply(function, std::tuple<Parameters...>{static_cast<Parameters>(*args++)...});
}

template <auto Function>
PyObject* guarded(PyObject*, PyObject* const* args, Py_ssize_t count) {
  try {
    return call(Function, args, count).release();
  } catch (const PythonError&) {
  } catch (const FailedCheck& failure) {
    PyErr_SetString(PyExc_AssertionError, failure.what());
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
  }
  return nullptr;
}

template <auto Function>
PyMethodDef method(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(guarded<Function>), METH_FASTCALL, nullptr};
}

PyMethodDef methods[] = {
    method<make_plan>("make_plan"),
    method<run_plan>("run_plan"),
    method<record_plan>("record_plan"),
    method<replay_plan>("replay_plan"),
    method<is_plan_stale>("is_stale"),
    method<serialise_loops>("serialise_loops"),
    method<take_snapshot>("take_snapshot"),
    method<holds>("holds"),
    method<call_guard>("call_guard"),
    method<address_of_impl>("address_of_impl"),
    {},
};
PyModuleDef definition{PyModuleDef_HEAD_INIT, "mylib_runtime", nullptr, -1, methods};

}  // namespace
}  // namespace mylib

PyMODINIT_FUNC PyInit_mylib_runtime() { return PyModule_Create(&mylib::definition); }
