// A tensor, and where its elements lay when the plan got it.
#pragma once

#include <ATen/core/Tensor.h>

namespace mylib {

struct Buffer {
  at::Tensor tensor;
  c10::Storage storage;  // another thread may give the tensor a new one
  char* data = nullptr;
  int64_t offset = 0, item_size = 0;

  void reset(at::Tensor value = {}) {
    tensor = std::move(value);
    const bool has_storage = tensor.defined() && tensor.has_storage();  // oneDNN's have none
    storage = has_storage ? tensor.storage() : c10::Storage();
    if (!has_storage) return;
    offset = tensor.storage_offset(), item_size = tensor.element_size();
    data = first_element();
  }

  bool is_current() const {
    return tensor.storage().is_alias_of(storage) && tensor.storage_offset() == offset &&
           data == first_element();
  }

 private:
  char* first_element() const {
    char* const start = static_cast<char*>(storage.mutable_data());
    return start ? start + offset * item_size : nullptr;
  }
};

}  // namespace mylib
