// One call of a plan as a flat list of its kernels, with all addresses fixed, like a CUDA graph.
#pragma once

#include <unordered_set>

#include "buffer.h"
#include "context.h"

namespace mylib {

// Counts the ops that this thread dispatches while it lives, other than views.
class OpCounter {
 public:
  OpCounter() : first_(total_), handle_(at::addThreadLocalCallback(callback())) {}
  OpCounter(const OpCounter&) = delete;
  ~OpCounter() { at::removeCallback(handle_); }

  int64_t count() const { return total_ - first_; }

 private:
  static at::RecordFunctionCallback callback() {
    const auto note = [](const at::RecordFunction& op) -> std::unique_ptr<at::ObserverContext> {
      const std::optional<c10::FunctionSchema> schema = op.operator_schema();
      const bool is_view = schema && !schema->is_mutable() && !schema->returns().empty() &&
                           schema->returns()[0].alias_info();
      if (!is_view) ++total_;
      return nullptr;
    };
    return at::RecordFunctionCallback(note).scopes({at::RecordScope::FUNCTION});
  }

  static inline thread_local int64_t total_;
  const int64_t first_;
  const at::CallbackHandle handle_;
};

// It holds every tensor of the call. So one thread at a time may replay it, and each replay writes
// to the same outputs.
class Recording {
 public:
  static constexpr char kName[] = "mylib.Recording";

  explicit Recording(std::shared_ptr<const Program> program) : program_(std::move(program)) {}

  const Program& program() const { return *program_; }
  bool is_usable() const { return is_usable_; }

  void add_input(const at::Tensor& tensor) {
    if (!tensor.has_storage()) return;  // a frozen weight of oneDNN's
    inputs_.emplace_back().reset(tensor);
    storages_.insert(tensor.storage().unsafeGetStorageImpl());
  }

  void add_temporary(const at::Tensor& tensor) {
    if (!is_usable_ || !tensor.defined() || is_known(tensor)) return;
    storages_.insert(tensor.storage().unsafeGetStorageImpl());
    temporaries_.push_back(tensor);
    bytes_ += tensor.storage().nbytes();
    is_usable_ = bytes_ <= kMostBytes;
  }

  void add_step(Placement placement, std::function<void(Context&)> run) {
    if (is_usable_) steps_.push_back({placement, std::move(run)});
  }

  // Makes the call too, as `call_op` does.
  void add_call(const Call& call, Placement placement, Context& context) {
    const Stack arguments = context.stack;
    Launch launch;
    {
      const OpCounter ops;
      call_op(call, context, {context.team, nullptr, &launch});
      // What ATen has computed for the kernel, such as a contiguous copy, would go stale.
      if (ops.count() != 1) launch = nullptr;
    }
    std::vector<at::Tensor> results;
    for (const Result& result : call.results) {
      const at::Tensor& tensor = result_in(context.stack, result);
      if (!launch && tensor.defined() && !may_overwrite(tensor)) is_usable_ = false;
      add_temporary(tensor);
      results.push_back(tensor);
    }
    if (!launch) {
      return add_step(placement, [&call, arguments, results](Context& context) {
        call_again(call, arguments, results, context);
      });
    }
    add_step(placement, [&call, arguments, launch](Context& context) {
      at::RecordFunction range(at::RecordScope::FUNCTION);
      if (range.isActive()) range.before(std::cref(call.op->schema()), &arguments);
      const auto loan = lend(call, {context.team});
      launch();
    });
  }

  // Whether each input's elements still lie where they did.
  bool has_same_addresses() const {
    constexpr size_t kAhead = 8;  // the weights have pushed these objects out of the caches
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const Buffer& later = inputs_[std::min(i + kAhead, inputs_.size() - 1)];
      __builtin_prefetch(later.tensor.unsafeGetTensorImpl());
      __builtin_prefetch(later.storage.unsafeGetStorageImpl());
      if (!inputs_[i].is_current()) return false;
    }
    return true;
  }

  // It stops and goes on as a `Frame` does.
  struct Replay {
    const Recording& recording;
    Context& context;
    size_t next = 0;

    bool resume() {
      for (; next < recording.steps_.size(); ++next) {
        const auto& [placement, run] = recording.steps_[next];
        if (!context.admits(placement)) return false;
        run(context);
        context.poll_signals();
      }
      return true;
    }
  };

 private:
  // A call with more temporaries spends next to nothing around its kernels.
  static constexpr size_t kMostBytes = 32 << 20;

  bool is_known(const at::Tensor& tensor) const {
    return storages_.contains(tensor.storage().unsafeGetStorageImpl());
  }

  // An op may return a tensor that it keeps. A view of an operand needs no write.
  bool may_overwrite(const at::Tensor& result) const {
    if (!result.has_storage()) return false;
    return is_known(result) || (result.use_count() == 1 && result.storage().unique() &&
                                result.is_non_overlapping_and_dense());
  }

  // Later steps read a result where the first call left it.
  static void call_again(const Call& call, const Stack& arguments,
                         const std::vector<at::Tensor>& results, Context& context) {
    context.stack = arguments;
    call_op(call, context, {context.team});
    for (size_t i = 0; i < results.size(); ++i) {
      const at::Tensor &to = results[i], &from = result_in(context.stack, call.results[i]);
      if (!to.defined() || to.numel() == 0) continue;
      TORCH_CHECK(from.defined() && from.dtype() == to.dtype() && from.sizes() == to.sizes(),
                  call.name, " gave results of different shapes for operands of one shape");
      if (from.const_data_ptr() != to.const_data_ptr()) to.copy_(from);
    }
    context.stack.clear();
  }

  const std::shared_ptr<const Program> program_;
  std::vector<std::pair<Placement, std::function<void(Context&)>>> steps_;
  std::vector<Buffer> inputs_;
  std::vector<at::Tensor> temporaries_;
  std::unordered_set<const c10::StorageImpl*> storages_;
  size_t bytes_ = 0;
  bool is_usable_ = true;
};

}  // namespace mylib
