// The memory of outputs.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/strides.h>

#include <atomic>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <mylib/tasks.h>

namespace mylib {

#if defined(MADV_FREE) && defined(MADV_HUGEPAGE)
// For blocks that malloc would map afresh on every call, at a fault for each page: a tenth of the
// time of a language model's head.
//
// A freed block waits for the next call, and the system may take its pages meanwhile. A request
// that none fits frees them all, so together they never exceed what was once in use.
class LargeBlocks final : public c10::Allocator {
 public:
  static constexpr size_t kSmallest = 32 << 20;

  c10::DataPtr allocate(size_t bytes) override {
    void* data = take(bytes);
    if (!data) {
      for (auto& slot : waiting_) destroy(slot.exchange(nullptr));
      data = create(bytes);
      advise(data, MADV_HUGEPAGE);
    }
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, release, c10::DeviceType::CPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  // A block's size is stored before it, since torch's allocator need not be the C library's.
  static constexpr size_t kHeader = c10::gAlignment;

  static size_t& size_of(void* data) { return static_cast<size_t*>(data)[-1]; }

  static void* create(size_t bytes) {
    void* data = static_cast<char*>(c10::alloc_cpu(kHeader + bytes)) + kHeader;
    size_of(data) = bytes;
    return data;
  }

  static void destroy(void* data) {
    if (data) c10::free_cpu(static_cast<char*>(data) - kHeader);
  }

  static void* take(size_t bytes) {
    for (auto& slot : waiting_) {
      void* data = slot.exchange(nullptr);
      if (!data) continue;
      const size_t size = size_of(data);
      if (bytes <= size && size <= bytes + bytes / 8) return data;
      destroy(slot.exchange(data));
    }
    return nullptr;
  }

  static void release(void* data) {
    if (!data) return;
    c10::profiledCPUMemoryReporter().Delete(data);
    if (advise(data, MADV_FREE)) {
      for (auto& slot : waiting_) {
        if (void* empty = nullptr; slot.compare_exchange_strong(empty, data)) return;
      }
    }
    destroy(data);
  }

  // For the whole pages of a large block, which leaves its header alone.
  static bool advise(void* data, int advice) {
    const int64_t page = sysconf(_SC_PAGESIZE), size = size_of(data);
    char* start = reinterpret_cast<char*>(round_up(reinterpret_cast<intptr_t>(data), page));
    return size >= kSmallest && madvise(start, (size / page - 1) * page, advice) == 0;
  }

  static inline std::atomic<void*> waiting_[4];  // no lock, which a fork could leave held
};
#endif

// In training, malloc hands the gradients and saved values back to the system after each step.
// Asking for a stretch of pages at once takes half as long as a fault for each.
inline void map_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_POPULATE_WRITE
  constexpr int64_t kSmallest = 1 << 20;
  if (bytes < kSmallest) return;
  const int64_t page = sysconf(_SC_PAGESIZE), pages = bytes / page - 1;
  char* const start = reinterpret_cast<char*>(round_up(reinterpret_cast<intptr_t>(data), page));
  // The heap grows upwards, so the last page tells.
  unsigned char state = 1;
  mincore(start + (pages - 1) * page, page, &state);
  if (state & 1) return;
  const int64_t threads = threads_for(bytes / 8);
  run_tasks(threads, threads, [&](int64_t part) {
    const int64_t first = pages * part / threads, end = pages * (part + 1) / threads;
    madvise(start + first * page, (end - first) * page, MADV_POPULATE_WRITE);
  });
#endif
}

inline at::Tensor new_output(at::IntArrayRef shape, at::ScalarType dtype) {
  if (lent.arena && Arena::suits(shape, dtype))
    return lent.arena->get(shape, c10::contiguous_strides(shape), dtype);
#if defined(MADV_FREE) && defined(MADV_HUGEPAGE)
  if (c10::multiply_integers(shape) * c10::elementSize(dtype) >= LargeBlocks::kSmallest) {
    static auto* const blocks = new LargeBlocks;  // tensors may outlive static objects
    const c10::DispatchKeySet keys(c10::DispatchKey::CPU);
    return at::Tensor(at::detail::empty_generic(shape, blocks, keys, dtype, std::nullopt));
  }
#endif
  at::Tensor out(at::detail::empty_cpu(shape, dtype));
  map_pages(out.data_ptr(), out.nbytes());
  return out;
}

}  // namespace mylib
