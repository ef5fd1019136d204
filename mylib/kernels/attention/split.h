// How attention's backward pass is cut into tasks.
#pragma once

#include "operands.h"

namespace mylib {

struct Share {
  int64_t item, head, copy, part;
};

// A task takes one of `parts` shares of the queries, of one head. But heads that add to one matrix
// of a term's gradient form a team, and a task takes several of them in turn. A team is cut into
// `copies` runs, each with its own copy of that matrix.
class Split {
 public:
  int64_t parts = 1, copies = 1;

  // `learned` are the bias and the operands, as far as they need gradients.
  Split(const Operands& in, std::span<const Stacked* const> learned, int64_t blocks,
        int64_t threads) {
    for (const Stacked* term : learned) {
      if (term->is_thin()) continue;
      if (term->sizes[0] == 1) team_items_ = std::max<int64_t>(in.batch(), 1);
      if (term->sizes[1] == 1) team_heads_ = std::max<int64_t>(in.heads(), 1);
    }
    teams_per_item_ = in.heads() / team_heads_;
    teams_ = in.batch() / team_items_ * teams_per_item_;

    // Either cut takes memory, so there are only enough to keep threads busy, and the cheapest.
    const int64_t enough = ceil_div(4 * (threads - 1), std::max<int64_t>(teams_, 1));
    const int64_t wanted = std::max<int64_t>(std::min(enough, blocks * members()), 1);
    const int64_t per_part = members() * (in.key.sizes[3] + in.value.sizes[3]);
    const auto cost = [&](int64_t count) {  // in floats for each team and key
      return count * per_part + ceil_div(wanted, count) * in.queries();
    };
    parts = ceil_div(wanted, members());
    for (int64_t count = parts + 1; count <= std::min(wanted, blocks); ++count) {
      if (cost(count) < cost(parts)) parts = count;
    }
    copies = ceil_div(wanted, parts);
  }

  int64_t members() const { return team_items_ * team_heads_; }
  int64_t tasks() const { return teams_ * copies * parts; }

  // Calls body(share). Tasks are numbered by team, then by copy, then by part.
  template <class Body>
  void for_each_head(int64_t task, const Body& body) const {
    const int64_t team = task / parts / copies, copy = task / parts % copies;
    for (int64_t i = members() * copy / copies; i < members() * (copy + 1) / copies; ++i) {
      body(Share{team / teams_per_item_ + i / team_heads_, team % teams_per_item_ + i % team_heads_,
                 copy, task % parts});
    }
  }

 private:
  int64_t team_items_ = 1, team_heads_ = 1, teams_per_item_, teams_;
};

}  // namespace mylib
