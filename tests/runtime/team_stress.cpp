// Jobs of every width on one team. All data is plain, so a missing ordering is a race.
#include <mylib/team.h>

#include <cstdio>
#include <cstdlib>
#include <stdexcept>

void require(bool holds, const char* what) {
  if (!holds) std::puts(what), std::exit(1);
}

// Each job reads what other threads wrote in the last one. Gives how many tasks workers ran.
int64_t lead(mylib::Team& team, int64_t threads, int64_t jobs) {
  constexpr int64_t kTasks = 24;
  std::vector<int64_t> earlier(kTasks), later(kTasks), tasks_of(threads);
  for (int64_t job = 0; job < jobs; ++job, earlier.swap(later)) {
    const int64_t wanted = 1 + job % (threads + 1);
    const bool fails = job % 7 == 0;
    std::atomic<int64_t> next = 0;
    bool has_failed = false;
    try {
      team.run(wanted, [&](int64_t thread) {
        require(thread < wanted, "a thread joined a job that did not want it");
        if (thread == 0) require(team.threads() == 1, "a job could start another");
        for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < kTasks;) {
          if (task % 8 == job % 8) std::this_thread::yield();
          later[task] = earlier[(task + 5) % kTasks] + 1;
          ++tasks_of[thread];
          if (fails && task == kTasks - 1) throw std::runtime_error("planted");
        }
      });
    } catch (const std::runtime_error&) {
      has_failed = true;
    }
    require(has_failed == fails, "an error was lost or repeated");
    require(std::ranges::count(later, job + 1) == kTasks, "a job ended before its tasks");
  }
  return jobs * kTasks - tasks_of[0];
}

// Its arguments are the team's size, how many of those threads exist, and the number of jobs.
int main(int, char** words) {
  const int64_t threads = std::atoi(words[1]), present = std::atoi(words[2]);
  mylib::Team team(threads);
  std::vector<std::thread> workers;
  for (int64_t t = 1; t < present; ++t) workers.emplace_back([&team, t] { team.serve(t); });
  int64_t helped = 0;
  do {
    helped += lead(team, threads, std::atoi(words[3]));
  } while (present > 1 && helped == 0);
  team.dismiss();
  for (std::thread& worker : workers) worker.join();
}
