// linear, gated_linear, qkv_linear and int8_linear: argument checks, and the choice of a path.
#include <mylib/gating.h>
#include <mylib/gradients.h>
#include <mylib/product/streamed.h>
#include <mylib/product/tiled.h>
#include <mylib/product/upright.h>

#include <vector>

namespace mylib {
namespace {

// Tall inputs go in bands, which bounds the memory for their copy.
template <class Product>
void multiply_in_bands(const Matrix& x, std::span<const Problem> problems) {
  constexpr int64_t kBandFloats = 1 << 20;
  const int64_t bands = ceil_div(x.rows, std::max<int64_t>(256, kBandFloats / x.cols));
  const int64_t band = round_up(ceil_div(x.rows, bands), kLanes);
  for (int64_t row = 0; row < x.rows; row += band) {
    Product(x.block(row, std::min(band, x.rows - row), 0, x.cols), problems, row).run();
  }
}

#ifdef __AVX512BF16__
// Reads a bfloat16 matrix as half as many 32-bit words, if its layout allows.
bool pair_up(Matrix& m) {
  if (m.dtype != at::kBFloat16 || m.col_stride != 1 || m.cols % 2 || m.row_stride % 2) return false;
  if (reinterpret_cast<uintptr_t>(m.data) % sizeof(float)) return false;
  m = {m.data, at::kFloat, m.rows, m.cols / 2, m.row_stride / 2, 1};
  return true;
}

bool multiply_in_pairs(Matrix x, std::vector<Problem> problems) {
  if (!pair_up(x)) return false;
  for (Problem& problem : problems) {
    if (!std::all_of(problem.weights, problem.weights + problem.count(), pair_up)) return false;
  }
  multiply_in_bands<TiledProduct<PairProduct>>(x, problems);
  return true;
}
#endif

// Collects the outputs that share the input `x`, and keeps their operands alive.
class Call {
 public:
  explicit Call(const at::Tensor& x) : x_(check_input(x)), rows_(x) {}

  at::Tensor add(const at::Tensor& weight, const Optional& bias, std::string_view activation,
                 const Optional& residual, at::ScalarType weight_dtype) {
    c10::SmallVector<int64_t, 5> shape(x_.sizes());
    const Matrix matrix = weight_matrix(weight, weight_dtype);
    shape.back() = matrix.rows;
    at::Tensor out = new_output(shape, x_.scalar_type());
    Epilogue epilogue{out.data_ptr(), x_.scalar_type(), matrix.rows, activation_named(activation),
                      row(bias, matrix.rows)};
    if (residual) {
      TORCH_CHECK(residual->sizes() == out.sizes() && residual->dtype() == x_.dtype(),
                  "the residual must have the output's shape and dtype");
      epilogue.residual = residual_.emplace(*residual, true);
    }
    problems_.push_back({{matrix}, {}, epilogue});
    return out;
  }

  at::Tensor add(const at::Tensor& weight, const Optional& bias,
                 std::string_view activation = "none", const Optional& residual = {}) {
    return add(weight, bias, activation, residual, x_.scalar_type());
  }

  void multiply_last_by(const at::Tensor& weight, const Optional& bias) {
    Problem& last = problems_.back();
    last.weights[1] = weight_matrix(weight, x_.scalar_type());
    TORCH_CHECK(last.weights[1].rows == last.cols(), "both weights must have the same shape");
    last.epilogue.second_bias = row(bias, last.cols());
  }

  std::pair<at::Tensor, at::Tensor> keep_factors_of(const at::Tensor& out) {
    const std::pair kept{new_output(out.sizes(), out.scalar_type()),
                         new_output(out.sizes(), out.scalar_type())};
    problems_.back().epilogue.kept = {kept.first.data_ptr(), kept.second.data_ptr()};
    return kept;
  }

  void scale_last_by(const at::Tensor& scale, const Optional& zero_point) {
    Problem& last = problems_.back();
    const int64_t groups = scale.dim() == 2 ? scale.size(1) : 1;
    TORCH_CHECK(
        (scale.dim() == 1 || scale.dim() == 2) && scale.size(0) == last.cols() && groups > 0 &&
            ((groups == 1 && !zero_point) || rows_.cols % (groups * kLanes) == 0),
        "the scale must have one row for each row of the weight, in groups of whole vectors");
    kept_.push_back(scale.to(at::kFloat).contiguous());
    if (groups == 1 && !zero_point) {
      last.epilogue.scale = kept_.back().const_data_ptr<float>();
      return;
    }
    last.scales = {kept_.back().const_data_ptr<float>(), nullptr, rows_.cols / groups, groups};
    if (zero_point) {
      TORCH_CHECK(zero_point->sizes() == scale.sizes(),
                  "the zero point must have the scale's shape");
      last.scales.zeros = kept_.emplace_back(zero_point->contiguous()).const_data_ptr<int8_t>();
    }
  }

  void run() const {
    if (rows_.rows == 0 || weight_rows(problems_) == 0) return;
    if (can_stream(rows_, problems_)) return multiply_streamed(rows_, problems_);
#ifdef __AVX512BF16__
    if (multiply_in_pairs(rows_, {problems_.begin(), problems_.end()})) return;
#endif
    if (UprightProduct::suits(rows_, problems_)) {
      return multiply_in_bands<UprightProduct>(rows_, problems_);
    }
    multiply_in_bands<TiledProduct<FloatProduct>>(rows_, problems_);
  }

 private:
  Matrix weight_matrix(const at::Tensor& weight, at::ScalarType dtype) const {
    TORCH_CHECK(weight.dim() == 2 && weight.size(1) == rows_.cols && weight.scalar_type() == dtype,
                "the weight must be a ", dtype, " matrix with ", rows_.cols, " columns");
    return Matrix::of(weight);
  }

  const void* row(const Optional& bias, int64_t size) {
    if (!bias) return nullptr;
    TORCH_CHECK(bias->dim() == 1 && bias->size(0) == size && bias->dtype() == x_.dtype(),
                "the bias must have the input's dtype and ", size, " elements");
    return kept_.emplace_back(bias->contiguous()).const_data_ptr();
  }

  const at::Tensor& x_;
  const Rows rows_;
  std::optional<Rows> residual_;
  c10::SmallVector<at::Tensor, 3> kept_;
  c10::SmallVector<Problem, 3> problems_;
};

}  // namespace
}  // namespace mylib

at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const mylib::Optional& bias,
                  std::string_view activation, const mylib::Optional& residual) {
  mylib::Call call(x);
  at::Tensor out = call.add(weight, bias, activation, residual);
  call.run();
  return out;
}

at::Tensor gated_linear(const at::Tensor& x, const at::Tensor& gate_weight,
                        const at::Tensor& up_weight, const mylib::Optional& gate_bias,
                        const mylib::Optional& up_bias, std::string_view activation) {
  mylib::Call call(x);
  at::Tensor out = call.add(gate_weight, gate_bias, activation);
  call.multiply_last_by(up_weight, up_bias);
  call.run();
  return out;
}

mylib::Tensors<3> gated_linear_saving(const at::Tensor& x, const at::Tensor& gate_weight,
                                      const at::Tensor& up_weight, const mylib::Optional& gate_bias,
                                      const mylib::Optional& up_bias, std::string_view activation) {
  mylib::Call call(x);
  at::Tensor out = call.add(gate_weight, gate_bias, activation);
  call.multiply_last_by(up_weight, up_bias);
  const auto [gate, up] = call.keep_factors_of(out);
  call.run();
  return {out, gate, up};
}

mylib::Tensors<5> gated_linear_backward(const at::Tensor& grad, const at::Tensor& x,
                                        const at::Tensor& gate_weight, const at::Tensor& up_weight,
                                        const mylib::Optional&, const mylib::Optional&,
                                        std::string_view activation, const mylib::Optional& gates,
                                        const mylib::Optional& ups, int64_t needs_grad) {
  using namespace mylib;
  const Needs needs(needs_grad);
  const auto [gate, up] =
      gate_gradients(grad, gates.value(), ups.value(), activation_named(activation), true, true);
  const auto product = [](const at::Tensor& left, const at::Tensor& right, const Optional& addend) {
    // With nothing to sum over, ATen gives the zeros.
    return left.size(-1) ? linear(left, right.t(), {}, "none", addend) : left.matmul(right);
  };
  const auto of_weight = [&](const at::Tensor& y) {
    return product(as_rows(y).t(), as_rows(x), {});
  };
  return {needs[0] ? product(up, up_weight, product(gate, gate_weight, {})) : absent(),
          needs[1] ? of_weight(gate) : absent(), needs[2] ? of_weight(up) : absent(),
          needs[3] ? as_rows(gate).sum(0) : absent(), needs[4] ? as_rows(up).sum(0) : absent()};
}

mylib::Tensors<3> qkv_linear(const at::Tensor& x, const at::Tensor& q_weight,
                             const at::Tensor& k_weight, const at::Tensor& v_weight,
                             const mylib::Optional& q_bias, const mylib::Optional& k_bias,
                             const mylib::Optional& v_bias) {
  mylib::Call call(x);
  std::tuple out{call.add(q_weight, q_bias), call.add(k_weight, k_bias),
                 call.add(v_weight, v_bias)};
  call.run();
  return out;
}

at::Tensor int8_linear(const at::Tensor& x, const at::Tensor& weight, const mylib::Optional& scale,
                       const mylib::Optional& zero_point, const mylib::Optional& bias,
                       std::string_view activation, const mylib::Optional& residual) {
  mylib::Call call(x);
  at::Tensor out = call.add(weight, bias, activation, residual, at::kChar);
  TORCH_CHECK(scale || !zero_point, "a zero point needs a scale");
  if (scale) call.scale_last_by(*scale, zero_point);
  call.run();
  return out;
}
