// The shallow state of many Python objects, and whether it is still the same.
//
// Between two tokens the weights push these objects out of every cache. Dynamo's tree then waits
// for memory at each node, while a flat list can ask for the next objects ahead of time.
#pragma once

#include <unordered_set>

#include "../python.h"

namespace mylib {

// It holds no reference. Each object is either kept alive by the caller during a check, or held by
// an earlier one. So the check ends before it could touch one that was freed.
class Snapshot {
 public:
  static constexpr char kName[] = "mylib.Snapshot";

  Snapshot(const std::vector<Object>& objects, const std::vector<Object>& alive) {
    std::unordered_set<uintptr_t> held;
    for (const Object& object : alive) held.insert(address(object.get()));
    const auto record = [&](uintptr_t word) {
      words_.push_back(word), held.insert(word);
      return true;
    };
    for (const Object& object : objects) {
      entries_.push_back({object.get(), contents_of(object.get())});
      TORCH_CHECK_VALUE(held.contains(address(object.get())) && describe(object.get(), record),
                        "an object changed while its snapshot was taken");
    }
  }

  bool holds() const {
    constexpr size_t kAhead = 16;
    const uintptr_t* next = words_.data();
    const auto matches = [&](uintptr_t word) { return word == *next++; };
    for (size_t i = 0; i < entries_.size(); ++i) {
      if (i + kAhead < entries_.size()) entries_[i + kAhead].prefetch();
      if (!describe(entries_[i].object, matches)) return false;
    }
    return true;
  }

 private:
  struct Entry {
    PyObject* object;
    const char* contents;  // where they were: it is only prefetched

    void prefetch() const {
      __builtin_prefetch(reinterpret_cast<const char*>(object) - 1);  // its dict's address
      __builtin_prefetch(reinterpret_cast<const char*>(object) + sizeof(PyDictObject) - 1);
      for (int line = 0; contents && line < 4; ++line) __builtin_prefetch(contents + 64 * line);
    }
  };

  static const char* contents_of(PyObject* object) {
    const void* contents = nullptr;
    if (is_tensor(object)) contents = tensor_of(object).unsafeGetTensorImpl();
    if (PyDict_Check(object) && PyDict_GET_SIZE(object))
      contents = reinterpret_cast<PyDictObject*>(object)->ma_keys;
    return static_cast<const char*>(contents);
  }

  static uintptr_t address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

  // Each length comes before what it counts, so a comparison never runs past the record.
  static bool describe(PyObject* object, const auto& emit) {
    if (!emit(address(Py_TYPE(object)))) return false;
    if (PyDict_Check(object)) return describe_dict(object, emit);
    if (PyList_Check(object) || PyTuple_Check(object)) return describe_items(object, emit);
    if (PyType_Check(object)) {  // the tag is zero from a change until the next lookup
      const unsigned int version = reinterpret_cast<PyTypeObject*>(object)->tp_version_tag;
      return version != 0 && emit(version);
    }
    const Object attributes = owned(PyObject_GenericGetDict(object, nullptr));
    if (!emit(address(attributes.get()))) return false;
    return !is_tensor(object) || describe_tensor(*tensor_of(object).unsafeGetTensorImpl(), emit);
  }

  static bool describe_dict(PyObject* dict, const auto& emit) {
    Py_ssize_t left = PyDict_GET_SIZE(dict), position = 0;
    if (!emit(left)) return false;
    for (PyObject *key, *value; left > 0 && PyDict_Next(dict, &position, &key, &value); --left) {
      if (!emit(address(key)) || !emit(address(value))) return false;
    }
    return true;
  }

  static bool describe_items(PyObject* sequence, const auto& emit) {
    PyObject** const items = PySequence_Fast_ITEMS(sequence);
    const Py_ssize_t count = PySequence_Fast_GET_SIZE(sequence);
    return emit(count) &&
           std::all_of(items, items + count, [&](PyObject* item) { return emit(address(item)); });
  }

  static bool describe_tensor(const c10::TensorImpl& tensor, const auto& emit) {
    return emit(tensor.key_set().raw_repr()) && emit(uintptr_t(tensor.dtype().toScalarType())) &&
           emit(tensor.device().index()) && emit(tensor.requires_grad()) && emit(tensor.dim()) &&
           std::ranges::all_of(tensor.sizes(), emit) && std::ranges::all_of(tensor.strides(), emit);
  }

  std::vector<Entry> entries_;
  std::vector<uintptr_t> words_;
};

}  // namespace mylib
