// Calling one of Inductor's loops, whose parameters are all addresses or 64-bit integers.
#pragma once

#include <array>
#include <atomic>
#include <span>

#include "../python.h"

namespace mylib {

// All of Inductor's loops report an integer division by zero through one global, which each sets on
// entry. So once any loop divides, they must run one at a time, as they do when Python calls them.
inline std::atomic<bool> loops_need_gil;

template <size_t... Index>
void call_padded(intptr_t function, std::span<const int64_t> words, std::index_sequence<Index...>) {
  std::array<int64_t, sizeof...(Index)> padded{};
  std::ranges::copy(words, padded.begin());
  reinterpret_cast<void (*)(decltype(int64_t(Index))...)>(function)(padded[Index]...);
}

// On x86-64 and AArch64 a function ignores arguments beyond its own, so a few lengths serve all.
template <size_t Length = 8>
void call_with_words(intptr_t function, std::span<const int64_t> words) {
  if (words.size() <= Length)
    return call_padded(function, words, std::make_index_sequence<Length>());
  if constexpr (Length < 512) call_with_words<4 * Length>(function, words);
}

inline void call_loop(intptr_t function, std::span<const int64_t> words) {
  if (!loops_need_gil.load(std::memory_order_relaxed)) return call_with_words(function, words);
  with_gil([&] { call_with_words(function, words); });
}

}  // namespace mylib
