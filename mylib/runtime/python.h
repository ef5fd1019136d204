// Python's objects as C++ values. torch's own headers for this take three times as long to build.
#pragma once

#include <ATen/core/Tensor.h>
#include <Python.h>

#include <memory>
#include <string>
#include <vector>

// From libtorch_python.
extern PyObject* THPVariableClass;
extern PyObject* ParameterClass;
PyObject* THPVariable_Wrap(const at::TensorBase&);
namespace torch {
void translate_exception_to_python(const std::exception_ptr&);
}

namespace mylib {

// Thrown once Python's error is set.
struct PythonError : std::exception {};

using Object = std::unique_ptr<PyObject, decltype([](PyObject* object) { Py_DECREF(object); })>;

inline Object owned(PyObject* result) {
  if (!result) throw PythonError();
  return Object(result);
}

inline bool is_tensor(PyObject* object) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPVariableClass));
}

inline bool is_subclass(PyObject* tensor) {
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
  return type != THPVariableClass && type != ParameterClass;
}

// library.py checks this layout when it loads the module.
inline const at::Tensor& tensor_of(PyObject* tensor) {
  struct Layout {
    PyObject head;
    at::Tensor tensor;
  };
  return reinterpret_cast<Layout*>(tensor)->tensor;
}

// Runs `body` with the GIL, from a thread that has released it.
inline void with_gil(const auto& body) {
  struct Held {
    PyGILState_STATE state = PyGILState_Ensure();
    ~Held() { PyGILState_Release(state); }
  } held;
  body();
}

template <class T>
Object capsule_of(std::shared_ptr<const T> value) {
  using Pointer = std::shared_ptr<const T>;
  return owned(PyCapsule_New(new Pointer(std::move(value)), T::kName, [](PyObject* capsule) {
    delete static_cast<Pointer*>(PyCapsule_GetPointer(capsule, T::kName));
  }));
}

template <class T>
const std::shared_ptr<const T>& in_capsule(PyObject* capsule) {
  const void* pointer = PyCapsule_GetPointer(capsule, T::kName);
  if (!pointer) throw PythonError();
  return *static_cast<const std::shared_ptr<const T>*>(pointer);
}

template <class T>
void read(PyObject* from, T& to)
  requires std::is_integral_v<T> || std::is_enum_v<T>
{
  to = static_cast<T>(PyLong_AsLongLong(from));
  if (PyErr_Occurred()) throw PythonError();
}

inline void read(PyObject* from, Object& to) { to.reset(Py_NewRef(from)); }

inline void read(PyObject* from, std::string& to) {
  Py_ssize_t size;
  const char* text = PyUnicode_AsUTF8AndSize(from, &size);
  if (!text) throw PythonError();
  to.assign(text, size);
}

inline void read(PyObject* from, at::Tensor& to) {
  TORCH_CHECK_TYPE(is_tensor(from), "expected a tensor");
  to = tensor_of(from);
}

// A dtype arrives as a tensor that has it.
inline void read(PyObject* from, at::ScalarType& to) {
  to = is_tensor(from) ? tensor_of(from).scalar_type() : at::ScalarType::Undefined;
}

template <class T>
void read(PyObject* from, std::shared_ptr<const T>& to) {
  to = in_capsule<T>(from);
}

template <class T>
void read(PyObject* from, std::vector<T>& to);

// A struct arrives as a tuple of its `fields`.
template <class T>
void read(PyObject* from, T& to)
  requires requires { to.fields(); }
{
  constexpr int kCount = std::tuple_size_v<decltype(to.fields())>;
  TORCH_CHECK_TYPE(PyTuple_Check(from) && PyTuple_GET_SIZE(from) == kCount, "expected a tuple");
  int index = 0;
  std::apply([&](auto&... field) { (read(PyTuple_GET_ITEM(from, index++), field), ...); },
             to.fields());
}

template <class T>
void read(PyObject* from, std::vector<T>& to) {
  const Object items = owned(PySequence_Fast(from, "expected a sequence"));
  to.resize(PySequence_Fast_GET_SIZE(items.get()));
  for (size_t i = 0; i < to.size(); ++i) read(PySequence_Fast_GET_ITEM(items.get(), i), to[i]);
}

}  // namespace mylib
