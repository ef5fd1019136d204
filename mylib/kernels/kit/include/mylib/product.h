// Products of one input with any number of weights, each with steps before its result is stored.
#pragma once

#include <mylib/gradients.h>
#include <mylib/product/paths.h>

namespace mylib {

class Product {
 public:
  using Weights = c10::ArrayRef<std::shared_ptr<const Weight>>;

  explicit Product(const at::Tensor& x, std::string_view format = "float")
      : x_(check_input(x)), rows_(x), quantiser_(Quantiser::of(format, rows_.dtype)) {}

  // The steps' results, which `run` fills. With two weights, `y` is the product with the second.
  c10::SmallVector<at::Tensor, 1> add(Weights weights, Steps steps, at::TensorList operands = {}) {
    TORCH_CHECK(weights.size() == 1 || weights.size() == 2, "a product has one weight or two");
    TORCH_CHECK(!steps.reads(kG) && (weights.size() == 2 || !steps.reads(kY)) &&
                    steps.operands() <= int(operands.size()),
                "the steps read a value that the call does not give");
    c10::SmallVector<int64_t, 5> shape(x_.sizes());
    shape.back() = weights[0]->stored.rows;
    for (const auto& weight : weights) {
      TORCH_CHECK(weight->depth() == rows_.cols, "the weight must have ", rows_.cols, " columns");
      TORCH_CHECK(!weight->is_plain() || weight->stored.dtype == rows_.dtype,
                  "the weight must be a ", rows_.dtype, " matrix");
      TORCH_CHECK(!quantiser_ || weight->has_integers(), "the weight must hold integers");
      TORCH_CHECK(weight->stored.rows == shape.back(), "both weights must have the same shape");
    }
    Problem& problem =
        problems_.emplace_back(Problem{{}, {}, {steps, {}, {}, x_.dim() > 1 ? x_.size(-2) : 1}});
    for (size_t i = 0; i < weights.size(); ++i)
      problem.weights[i] = weights[i], problem.stored[i] = weights[i]->stored;
    for (const at::Tensor& operand : operands)
      problem.epilogue.operands.emplace_back(operand, shape);
    c10::SmallVector<at::Tensor, 1> results;
    for (int i = 0; i < steps.results(); ++i) {
      const at::Tensor& out = results.emplace_back(new_output(shape, steps.dtype(rows_.dtype)));
      problem.epilogue.outputs.push_back({out.data_ptr(), out.scalar_type(), shape.back()});
    }
    return results;
  }

  bool reads_in_place() const {
    return std::ranges::all_of(problems_, [](const Problem& problem) {
      return std::all_of(problem.weights, problem.weights + problem.count(),
                         std::mem_fn(&Weight::reads_in_place));
    });
  }

  void run() const {
    if (rows_.rows > 0 && weight_rows(problems_) > 0) solve(rows_, problems_, quantiser_);
  }

 private:
  const at::Tensor x_;
  const Rows rows_;
  const std::optional<Quantiser> quantiser_;
  c10::SmallVector<Problem, 3> problems_;
};

// The steps of `x @ weight.T`.
inline at::Tensor product(const at::Tensor& x, at::TensorList weight, const Steps& steps,
                          at::TensorList operands = {}, std::string_view format = "float") {
  TORCH_CHECK(steps.results() == 1, "the steps must have one result");
  Product product(x, format);
  at::Tensor out = product.add({Weight::open(format, weight)}, steps, operands)[0];
  product.run();
  return out;
}

}  // namespace mylib
