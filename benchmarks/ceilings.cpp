// The machine's two limits: multiply-adds on registers, and reading memory.
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/cpu/vec/vec.h>

#include <atomic>

using Vec = at::vec::Vectorized<float>;

// Does `flops` operations. Threads take them piece by piece, so a slow core holds up no other.
at::Tensor multiply_adds(const at::Tensor& seed, int64_t flops) {
  constexpr int kChains = 12;
  const int64_t threads = at::get_num_threads();
  const int64_t pieces = 200 * threads, steps = flops / (2 * kChains * Vec::size() * pieces);
  std::atomic<int64_t> taken = 0;
  at::Tensor out = seed.new_zeros({threads, Vec::size()});
  at::parallel_for(0, threads, 1, [&](int64_t thread, int64_t) {
    const Vec factor = Vec::loadu(seed.const_data_ptr<float>());
    Vec sums[kChains];
    for (int i = 0; i < kChains; ++i) sums[i] = Vec(i);
    while (taken++ < pieces) {
      for (int64_t step = 0; step < steps; ++step) {
#pragma GCC unroll 12
        for (Vec& sum : sums) sum = at::vec::fmadd(sum, factor, factor);
      }
    }
#pragma GCC unroll 12
    for (int i = 1; i < kChains; ++i) sums[0] = sums[0] + sums[i];
    sums[0].store(out.data_ptr<float>() + thread * Vec::size());
  });
  return out;
}

// Reads all of `x`, as `streams` interleaved streams for each thread.
at::Tensor read_all(const at::Tensor& x, int64_t streams) {
  const int64_t threads = at::get_num_threads(), length = x.numel() / threads / streams;
  at::Tensor out = x.new_zeros({threads, Vec::size()});
  at::parallel_for(0, threads, 1, [&](int64_t thread, int64_t) {
    const float* own = x.const_data_ptr<float>() + thread * streams * length;
    Vec total(0.f);
    for (int64_t i = 0; i + 16 <= length; i += 16) {
      Vec sum(0.f);
      for (const float* at = own + i; at < own + streams * length; at += length) {
        __builtin_prefetch(at + 1024 / streams);
        sum = sum + Vec::loadu(at);
      }
      total = total + sum;
    }
    total.store(out.data_ptr<float>() + thread * Vec::size());
  });
  return out;
}
