// attention: the split into tasks.
#include <mylib/tasks.h>

#include "decode.h"
#include "operands.h"
#include "prefill.h"

namespace mylib {
namespace {

void prefill(const Operands& in, const Stacked& out, float* statistics, int64_t threads) {
  const int64_t vectors = ceil_div(in.queries(), kLanes);
  const Partition widest{vectors, 1, ceil_div(vectors, kTileVectors)};
  // Under a band, a query's bits depend on its panel.
  const int64_t panels =
      widest.for_threads(in.steps ? 1 : threads, {1, 1}, in.batch() * in.heads()).count;
  const int64_t call = new_call_number();
  run_tasks(in.batch() * in.heads() * panels, threads, [&](int64_t task) {
    const int64_t panel = panels - 1 - task % panels;  // under a causal mask, the longest first
    const int64_t top = vectors * panel / panels * kLanes;
    const int64_t bottom = std::min(vectors * (panel + 1) / panels * kLanes, in.queries());
    const Head head =
        in.head(task / panels / in.heads(), task / panels % in.heads(), out, statistics);
    Keys& keys = Keys::of(head, call, panels * in.group() > 1);
    Panel(head, keys, in.scoring, top, bottom - top).run();
  });
}

void decode(const Operands& in, const Stacked& out, int64_t threads) {
  const int64_t key_heads = in.key.sizes[1], queries = in.queries();
  const int64_t groups = in.batch() * key_heads, rows = in.group() * queries;
  // To keep threads evenly busy, the keys are cut into shares, which cost a second step. Or a group
  // is cut into more parts, each of which reads the cache again.
  const Grid grid =
      Grid{{rows, 1, ceil_div(rows, kFewRows)}, {in.keys(), 64, 1}, groups}.for_threads(
          threads, {1, 3}, {64, 96});
  const int64_t parts = grid.rows.count, shares = grid.cols.count;
  const auto rows_of = [&](int64_t team) {
    const int64_t item = team / parts / key_heads, part = team % parts;
    const int64_t first_head = team / parts % key_heads * in.group();
    c10::SmallVector<QueryRow, kFewRows> own;
    for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; ++row) {
      own.push_back({in.head(item, first_head + row / queries, out, nullptr), row % queries});
    }
    return own;
  };
  const int64_t teams = groups * parts;
  if (shares == 1)
    return run_tasks(teams, threads,
                     [&](int64_t team) { Decoding(rows_of(team), in.scoring).run(); });

  const int64_t values = in.value.sizes[3], room = shares * Decoding::room(kFewRows, values);
  thread_local Scratch scratch;
  float* const results = scratch.get(teams * room);
  std::vector<std::atomic<int64_t>> done(teams);
  run_tasks(teams * shares, threads, [&](int64_t task) {
    const int64_t team = task / shares, share = task % shares;
    const auto own = rows_of(team);
    Decoding decoding(own, in.scoring);
    decoding.attend(share, shares,
                    results + team * room + share * Decoding::room(own.size(), values));
    if (++done[team] == shares) decoding.finish(shares, results + team * room);
  });
}

void fill(const Operands& in, const Stacked& out, float* statistics) {
  const int64_t threads = threads_for(in.batch() * in.heads() * std::max(in.queries(), kFewRows) *
                                      in.keys() * in.key.sizes[3]);
  if (in.queries() < kLanes / 2 && !statistics && !in.seeds.tensor.defined()) {
    decode(in, out, threads);
  } else {
    prefill(in, out, statistics, threads);
  }
}

at::Tensor attend(const at::Tensor& query, const Operands& in, float* statistics) {
  c10::SmallVector<int64_t, 4> shape(query.sizes());
  shape.back() = in.value.sizes[3];
  const Stacked out(heads_like(query, shape));
  if (out.tensor.numel() > 0) launch(&fill, in, out, statistics);
  return out.tensor;
}

Tensors<2> attend_and_save(const at::Tensor& query, const Operands& in) {
  c10::SmallVector<int64_t, 4> shape(query.sizes());
  shape.back() = 2;
  at::Tensor statistics = new_output(shape, at::kFloat);
  return {attend(query, in, statistics.data_ptr<float>()), statistics};
}

}  // namespace
}  // namespace mylib

at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const mylib::Optional& bias, const mylib::Optional& keep, bool causal,
                     std::optional<double> scale, std::optional<double> softcap,
                     std::optional<double> fill) {
  using namespace mylib;
  const auto in = Operands::checked(query, key, value, bias, keep, causal, scale, softcap, fill);
  return attend(query, in, nullptr);
}

at::Tensor attention_sink(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const at::Tensor& sink, const mylib::Optional& bias,
                          const mylib::Optional& keep, bool causal, std::optional<double> scale,
                          std::optional<double> softcap, std::optional<double> fill) {
  using namespace mylib;
  auto in = Operands::checked(query, key, value, bias, keep, causal, scale, softcap, fill);
  in.add_sink(sink);
  return attend(query, in, nullptr);
}

mylib::Tensors<2> attention_saving(const at::Tensor& query, const at::Tensor& key,
                                   const at::Tensor& value, const mylib::Optional& bias,
                                   const mylib::Optional& keep, bool causal,
                                   std::optional<double> scale, std::optional<double> softcap,
                                   std::optional<double> fill) {
  using namespace mylib;
  const auto in = Operands::checked(query, key, value, bias, keep, causal, scale, softcap, fill);
  return attend_and_save(query, in);
}

at::Tensor attention_steps(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           const mylib::Optional& bias, const mylib::Optional& keep, bool causal,
                           std::optional<double> scale, std::string_view steps,
                           at::TensorList operands, std::optional<double> fill,
                           const mylib::Optional& seeds, double dropout) {
  using namespace mylib;
  const auto in = Operands::checked(query, key, value, bias, keep, causal, scale, {}, fill, steps,
                                    operands, seeds, dropout);
  return attend(query, in, nullptr);
}

mylib::Tensors<2> attention_saving_steps(const at::Tensor& query, const at::Tensor& key,
                                         const at::Tensor& value, const mylib::Optional& bias,
                                         const mylib::Optional& keep, bool causal,
                                         std::optional<double> scale, std::string_view steps,
                                         at::TensorList operands, std::optional<double> fill,
                                         const mylib::Optional& seeds, double dropout) {
  using namespace mylib;
  const auto in = Operands::checked(query, key, value, bias, keep, causal, scale, {}, fill, steps,
                                    operands, seeds, dropout);
  return attend_and_save(query, in);
}

MYLIB_BORROWS_RESOURCES
