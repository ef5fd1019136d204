// Which tokens go to which expert, and how the threads share the experts.
#pragma once

#include <mylib/matrix.h>
#include <mylib/tasks.h>

#include <numeric>
#include <span>
#include <vector>

namespace mylib {

// A slot is one choice of one token. Sorted by expert, the slots are the rows of each product.
class Routing {
 public:
  struct Group {
    int64_t expert, first;  // row
    std::span<const int64_t> slots;

    int64_t size() const { return slots.size(); }
    // Reading an expert's weights takes as long as multiplying about so many rows by them.
    int64_t cost() const { return std::max<int64_t>(size(), 12); }
  };

  Routing(const at::Tensor& chosen, int64_t experts, bool drops)
      : per_token_(chosen.size(-1)), rows_(chosen.numel(), -1), starts_(experts + 1) {
    const at::Tensor dense = chosen.to(at::kLong).contiguous();
    std::vector<int64_t> ids(dense.const_data_ptr<int64_t>(),
                             dense.const_data_ptr<int64_t>() + dense.numel());
    for (int64_t& id : ids) {
      TORCH_CHECK_INDEX(id >= -experts && (drops || id < experts), "index ", id,
                        " is out of bounds for dimension 0 with size ", experts);
      if (id < 0) id += experts;
      if (id < experts) ++starts_[id + 1];
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    slots_.resize(starts_.back());
    std::vector<int64_t> next(starts_);
    for (size_t slot = 0; slot < ids.size(); ++slot) {
      if (ids[slot] < experts) slots_[rows_[slot] = next[ids[slot]]++] = slot;
    }
    for (int64_t e = 0; e < experts; ++e) {
      if (!is_idle(e))
        groups_.push_back({e, starts_[e], {&slots_[starts_[e]], slots_.data() + starts_[e + 1]}});
    }
    std::ranges::stable_sort(groups_, std::greater(), &Group::size);
  }

  int64_t per_token() const { return per_token_; }
  int64_t rows() const { return slots_.size(); }
  int64_t row_of(int64_t slot) const { return rows_[slot]; }  // -1 if it was dropped
  bool is_idle(int64_t expert) const { return starts_[expert] == starts_[expert + 1]; }
  const std::vector<Group>& groups() const { return groups_; }

  // A thread takes whole groups, the largest first, so that an expert's values stay in its cache.
  // A group that would hold the others up has all threads to itself, within each of its products.
  // A row costs `work`.
  template <class Body>
  void for_each_group(int64_t work, const Body& body) const {
    int64_t left = 0;
    for (const Group& group : groups_) left += group.cost();
    const int64_t threads = threads_for(left * work / 8);
    size_t first = 0;
    for (; first < groups_.size() && 2 * threads * groups_[first].cost() > left; ++first) {
      body(groups_[first]);
      left -= groups_[first].cost();
    }
    std::atomic<size_t> next = first;
    run_tasks(groups_.size() - first, threads, [&](int64_t) { body(groups_[next++]); });
  }

 private:
  int64_t per_token_;
  std::vector<int64_t> rows_, starts_, slots_;
  std::vector<Group> groups_;
};

}  // namespace mylib
