// Dynamo takes any exception from a guard for a failure, and drops it. So Ctrl-C during a guard
// that is written in Python would be lost, and would cost a compile.
#pragma once

#include "../python.h"

namespace mylib {

// After an exception in the main thread, where signals are handled, it calls the guard again and
// has Python raise that exception next.
inline Object call_guard(PyObject* main_thread, PyObject* guard, PyObject* frame_locals) {
  PyObject* result = PyObject_CallOneArg(guard, frame_locals);
  if (result) return Object(result);
  struct Held {
    PyObject *type, *value, *traceback;
  } held;
  PyErr_Fetch(&held.type, &held.value, &held.traceback);
  const bool is_main = PyThread_get_thread_ident() == PyLong_AsUnsignedLong(main_thread);
  // An error that comes again is none of a signal's.
  if (!is_main || !(result = PyObject_CallOneArg(guard, frame_locals))) {
    PyErr_Restore(held.type, held.value, held.traceback);
    throw PythonError();
  }
  const auto raise = [](void* pointer) {
    const std::unique_ptr<Held> held(static_cast<Held*>(pointer));
    PyErr_Restore(held->type, held->value, held->traceback);
    return -1;
  };
  Py_AddPendingCall(raise, new Held(held));
  return Object(result);
}

}  // namespace mylib
