// The keys and values of one head, as all the panels of queries on one thread share them.
#pragma once

#include "head.h"

namespace mylib {

// Rows far apart would crowd a few cache sets, so those are copied like other types.
inline bool is_compact(const Matrix& m) {
  return m.dtype == at::kFloat && m.row_stride <= 2 * m.cols;
}

inline Matrix compact_copy(const Matrix& m, float* to) {
  const int64_t stride = round_up(m.cols, kLanes);
  copy_to_floats(m, to, stride);
  return {to, at::kFloat, m.rows, m.cols, stride, 1};
}

class Keys {
 public:
  Matrix key, value;

  // This thread's own, kept for as long as it stays with one head of one call.
  static Keys& of(const Head& head, int64_t call, bool read_again) {
    thread_local Keys keys;
    if (const std::tuple source(call, head.key.data, head.value.data); keys.source_ != source) {
      keys.load(head, read_again);
      keys.source_ = source;
    }
    return keys;
  }

  float norm() {
    if (!norm_) norm_ = norm_of_keys(key, value);
    return *norm_;
  }

 private:
  static constexpr int64_t kMostFloats = 1 << 20;  // longer heads are copied block by block

  void load(const Head& head, bool read_again) {
    key = head.key, value = head.value, norm_.reset();
    const int64_t floats = key.rows * round_up(std::max(key.cols, value.cols), kLanes);
    if (!read_again || floats > kMostFloats || (is_compact(key) && is_compact(value))) return;
    key.prefetcher(1).step(), value.prefetcher(1).step();
    float* copies = scratch_.get(2 * floats);
    key = compact_copy(key, copies), value = compact_copy(value, copies + floats);
  }

  std::tuple<int64_t, const void*, const void*> source_;
  std::optional<float> norm_;
  Scratch scratch_;
};

}  // namespace mylib
