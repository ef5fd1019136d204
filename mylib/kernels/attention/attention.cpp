// attention: argument checks, and the split into tasks.
#include "../common/tasks.h"
#include "decode.h"
#include "prefill.h"

namespace mylib {
namespace {

// A tensor read as [batch, heads, rows, cols], with missing axes and axes of size 1 broadcast.
struct Stacked {
  Matrix first;
  int64_t sizes[4] = {1, 1, 1, 1}, strides[4] = {};

  Stacked() = default;
  explicit Stacked(const at::Tensor& tensor) {
    TORCH_CHECK(tensor.dim() <= 4, "attention takes at most four axes");
    for (int64_t axis = 0, shift = 4 - tensor.dim(); axis < tensor.dim(); ++axis) {
      sizes[axis + shift] = tensor.size(axis);
      strides[axis + shift] = tensor.size(axis) == 1 ? 0 : tensor.stride(axis);
    }
    first = {
        tensor.const_data_ptr(), tensor.scalar_type(), sizes[2], sizes[3], strides[2], strides[3]};
  }

  bool broadcasts_to(std::array<int64_t, 4> full) const {
    return std::equal(sizes, sizes + 4, full.begin(),
                      [](int64_t own, int64_t to) { return own == 1 || own == to; });
  }

  Matrix at(int64_t item, int64_t head) const {
    Matrix m = first;
    m.data =
        static_cast<const char*>(m.data) + (item * strides[0] + head * strides[1]) * m.item_size();
    return m;
  }
};

at::Tensor with_contiguous_rows(const at::Tensor& tensor) {
  return tensor.stride(-1) == 1 || tensor.size(-1) == 1 ? tensor : tensor.contiguous();
}

at::Tensor output_for(const at::Tensor& query, int64_t features) {
  c10::SmallVector<int64_t, 4> shape(query.sizes());
  shape.back() = features;
  at::Tensor out = new_output(shape, query.scalar_type());
  if (query.dim() == 4 && query.stride(1) < query.stride(2)) {
    out.unsafeGetTensorImpl()->set_sizes_and_strides(
        shape, {shape[1] * shape[2] * features, features, shape[1] * features, 1});
  }
  return out;
}

class Attention {
 public:
  Stacked query, key, value, bias, keep, out;
  Scoring scoring;

  void check() const {
    const std::array scores{batch(), heads(), queries(), key.sizes[2]};
    TORCH_CHECK(key.sizes[3] == query.sizes[3] &&
                    std::equal(key.sizes, key.sizes + 3, value.sizes) &&
                    heads() % key.sizes[1] == 0 && (key.sizes[0] == 1 || key.sizes[0] == batch()),
                "the shapes of query, key and value do not fit");
    TORCH_CHECK(bias.broadcasts_to(scores) && keep.broadcasts_to(scores),
                "a mask does not broadcast to the scores");
  }

  void run() const {
    const int64_t work =
        batch() * heads() * std::max(queries(), kFewRows) * key.sizes[2] * key.sizes[3];
    queries() < kLanes / 2 ? decode(threads_for(work)) : prefill(threads_for(work));
  }

 private:
  int64_t batch() const { return query.sizes[0]; }
  int64_t heads() const { return query.sizes[1]; }
  int64_t queries() const { return query.sizes[2]; }
  int64_t group() const { return heads() / key.sizes[1]; }

  Head head(int64_t item, int64_t index) const {
    Head head{query.at(item, index), key.at(item, index / group()), value.at(item, index / group()),
              bias.at(item, index),  keep.at(item, index),          out.at(item, index)};
    head.key.col_stride = head.value.col_stride = 1;
    return head;
  }

  void prefill(int64_t threads) const {
    const int64_t vectors = ceil_div(queries(), kLanes), panels = ceil_div(vectors, kTileVectors);
    run_tasks(batch() * heads() * panels, threads, [&](int64_t task) {
      const int64_t panel = panels - 1 - task % panels;  // under a causal mask, the longest first
      const int64_t top = vectors * panel / panels * kLanes;
      const int64_t bottom = std::min(vectors * (panel + 1) / panels * kLanes, queries());
      Panel(head(task / panels / heads(), task / panels % heads()), scoring, top, bottom - top)
          .run();
    });
  }

  void decode(int64_t threads) const {
    // A group is split only to keep threads busy, since each part reads the cache again.
    const int64_t groups = batch() * key.sizes[1], rows = group() * queries();
    const int64_t parts = std::max(ceil_div(rows, kFewRows), std::min(rows, threads / groups));
    run_tasks(groups * parts, threads, [&](int64_t task) {
      const int64_t item = task / parts / key.sizes[1],
                    first_head = task / parts % key.sizes[1] * group();
      c10::SmallVector<QueryRow, kFewRows> own;
      for (int64_t row = rows * (task % parts) / parts; row < rows * (task % parts + 1) / parts;
           ++row) {
        own.push_back({head(item, first_head + row / queries()), row % queries()});
      }
      Decoding(own, scoring).run();
    });
  }
};

}  // namespace
}  // namespace mylib

at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const std::optional<at::Tensor>& bias, const std::optional<at::Tensor>& keep,
                     bool causal, std::optional<double> scale, std::optional<double> softcap,
                     std::optional<double> fill) {
  using namespace mylib;
  TORCH_CHECK(is_float(query.scalar_type()) && key.dtype() == query.dtype() &&
                  value.dtype() == query.dtype(),
              "query, key and value must all be float32, bfloat16 or float16");
  TORCH_CHECK(
      query.dim() >= 2 && key.dim() >= 2 && value.dim() >= 2 && key.numel() && value.numel(),
      "query, key and value need two axes, and there must be a key");
  TORCH_CHECK(
      (!bias || is_float(bias->scalar_type())) && (!keep || keep->scalar_type() == at::kBool),
      "`bias` must hold floats and `keep` booleans");
  const at::Tensor q = with_contiguous_rows(query), k = with_contiguous_rows(key),
                   v = with_contiguous_rows(value);
  at::Tensor out = output_for(query, value.size(-1));
  const Scoring scoring{causal, static_cast<float>(scale.value_or(1 / std::sqrt(query.size(-1)))),
                        softcap, fill};
  const Attention call{Stacked(q),
                       Stacked(k),
                       Stacked(v),
                       bias ? Stacked(*bias) : Stacked(),
                       keep ? Stacked(*keep) : Stacked(),
                       Stacked(out),
                       scoring};
  call.check();
  if (out.numel() > 0) call.run();
  return out;
}
