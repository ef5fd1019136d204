// Running a frame or a replay, with each stretch of small kernels in one parallel region.
#pragma once

#include <c10/util/ParallelGuard.h>

#include "context.h"

namespace mylib {

// The calling thread leads, so its thread-local state holds for every step.
bool resume_with_team(auto& frame, Context& context) {
  const int64_t threads = at::get_num_threads();
  Team team(threads);
  bool has_ended = false;
  at::parallel_for(0, threads, 1, [&](int64_t thread, int64_t) {
    if (thread > 0) return team.serve(thread);
    const c10::ParallelGuard may_write_lazy_clones(false);
    const auto finally = c10::make_scope_exit([&] {
      team.dismiss();
      context.team = nullptr;
    });
    context.team = &team;
    has_ended = frame.resume();
  });
  return has_ended;
}

void run_to_end(auto& frame, Context& context) {
  while (!frame.resume() && !resume_with_team(frame, context)) context.signals.poll();
}

}  // namespace mylib
