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
      note_lines(object.get());
      entries_.push_back({object.get(), lines_.size()});
      TORCH_CHECK_VALUE(held.contains(address(object.get())) && describe(object.get(), record),
                        "an object changed while its snapshot was taken");
    }
  }

  bool holds() const {
    constexpr size_t kAhead = 48;
    const uintptr_t* next = words_.data();
    const auto matches = [&](uintptr_t word) { return word == *next++; };
    size_t fetched = 0;
    for (const auto [object, lines] : entries_) {
      for (; fetched < std::min(lines + kAhead, lines_.size()); ++fetched)
        __builtin_prefetch(reinterpret_cast<const void*>(lines_[fetched]));
      if (!describe(object, matches)) return false;
    }
    return true;
  }

 private:
  struct Entry {
    PyObject* object;
    size_t lines;  // how many it and the earlier ones need
  };

  // A wrong guess at CPython's layout costs only time.
  void note_lines(PyObject* object) {
    const auto note = [&](const void* base, intptr_t begin, intptr_t end) {
      for (uintptr_t line = (address(base) + begin) & -64; line < address(base) + end; line += 64)
        lines_.push_back(line);
    };
    if (!PyDict_Check(object)) {
      note(object, -32, sizeof(PyVarObject));  // the address of its attributes lies before it
      if (!is_tensor(object)) return;
      const c10::TensorImpl* tensor = tensor_of(object).unsafeGetTensorImpl();
      note(tensor, 0, sizeof(c10::TensorImpl));
      if (tensor->autograd_meta()) note(tensor->autograd_meta(), 0, 192);
      return;
    }
    const auto* dict = reinterpret_cast<PyDictObject*>(object);
    note(dict, 8, dict->ma_used ? sizeof(PyDictObject) : 24);
    if (dict->ma_used && dict->ma_values) note(dict->ma_values, -8, 8 * dict->ma_used);
    if (dict->ma_used && !dict->ma_values) note(dict->ma_keys, 0, 48 + 20 * dict->ma_used);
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
  std::vector<uintptr_t> lines_;  // of the cache, that the check will read
};

}  // namespace mylib
