// Every build starts with this. clang's OpenMP runtime may not be the one that torch loads.
// It would ignore `torch.set_num_threads`, and its idle threads would compete with torch's. So
// `at::parallel_for` has torch start the threads.
#pragma once

#ifdef __clang__
#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <exception>
#include <stdexcept>

namespace at::internal {

template <class F>
void invoke_parallel(int64_t begin, int64_t end, int64_t grain, const F& body) {
  std::atomic_flag has_failed;
  std::exception_ptr failure;  // torch's C interface would lose its type
  auto guarded = [&](int64_t first, int64_t last) {
    try {
      body(first, last);
    } catch (...) {
      if (!has_failed.test_and_set()) failure = std::current_exception();
    }
  };
  const auto call = [](int64_t first, int64_t last, void* own) {
    (*static_cast<decltype(guarded)*>(own))(first, last);
  };
  if (torch_parallel_for(begin, end, grain, call, &guarded) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("torch could not start its threads");
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace at::internal

#define INTRA_OP_PARALLEL
#pragma push_macro("_OPENMP")
#undef _OPENMP
#include <ATen/Parallel.h>
#pragma pop_macro("_OPENMP")
#endif
