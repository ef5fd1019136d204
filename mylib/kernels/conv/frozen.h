// A weight that nothing can write to, under Inductor's freezing. Its memory owns the forms in which
// the kernels have packed it, so each is made once and ends with the weight.
#pragma once

#include <mylib/memory.h>

#include <map>
#include <mutex>
#include <shared_mutex>

namespace mylib {

class Frozen {
 public:
  // The path, the output channels, and the slice of the sum.
  using Key = std::array<int64_t, 4>;

  // A contiguous copy.
  static at::Tensor copy_of(const at::Tensor& weight) {
    auto* const own = new Frozen(weight.clone(at::MemoryFormat::Contiguous));
    c10::DataPtr memory(own->values_.data_ptr(), own, &destroy, c10::DeviceType::CPU);
    c10::Storage storage({}, weight.nbytes(), std::move(memory));
    at::Tensor copy = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), weight.dtype());
    copy.unsafeGetTensorImpl()->set_sizes_contiguous(weight.sizes());
    return copy;
  }

  // Or null, for any other tensor, and for another view of the copy.
  static Frozen* of(const at::Tensor& weight) {
    auto* const own = weight.storage().data_ptr().cast_context<Frozen>(&destroy);
    return own && weight.is_contiguous() && weight.sizes() == own->values_.sizes() ? own : nullptr;
  }

  template <class Packed>
  const Packed* find(const Key& key) {
    const std::shared_lock lock(mutex_);
    const auto found = packed_.find(key);
    return found == packed_.end() ? nullptr : static_cast<const Packed*>(found->second.get());
  }

  // `Packed` has a Scratch `memory` and a pointer `data`. Null once calls of many sizes, which cut
  // the weight differently, have used up the room.
  template <class Packed>
  const Packed* get(const Key& key, int64_t floats, const auto& fill) {
    if (const Packed* found = find<Packed>(key)) return found;
    if (held_ > kMostCopies * values_.numel()) return nullptr;
    auto made = std::make_shared<Packed>();
    made->data = made->memory.get(floats);
    fill(*made);
    const std::unique_lock lock(mutex_);
    const auto [place, is_new] = packed_.emplace(key, std::move(made));
    held_ += is_new ? floats : 0;
    return static_cast<const Packed*>(place->second.get());
  }

 private:
  static constexpr int64_t kMostCopies = 4;

  explicit Frozen(at::Tensor values) : values_(std::move(values)) {}
  static void destroy(void* own) { delete static_cast<Frozen*>(own); }

  const at::Tensor values_;
  std::shared_mutex mutex_;
  std::map<Key, std::shared_ptr<void>> packed_;
  std::atomic<int64_t> held_ = 0;
};

}  // namespace mylib
