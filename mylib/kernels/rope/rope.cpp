// rope, with its gradient.
#include <mylib/gradients.h>
#include <mylib/matrix.h>
#include <mylib/tasks.h>

namespace mylib {
namespace {

// The rows of a tensor that is broadcast to `shape`, with no copy unless its last axis is strided.
template <class T>
class BroadcastRows {
 public:
  BroadcastRows(const at::Tensor& tensor, at::IntArrayRef shape)
      : tensor_((tensor.stride(-1) == 1 ? tensor : tensor.contiguous()).expand(shape)),
        data_(tensor_.const_data_ptr<T>()),
        sizes_(tensor_.sizes()),
        strides_(tensor_.strides()) {}

  const T* operator[](int64_t row) const {
    const T* at = data_;
    for (int64_t axis = sizes_.size() - 2; axis >= 0 && row > 0; --axis) {
      at += row % sizes_[axis] * strides_[axis];
      row /= sizes_[axis];
    }
    return at;
  }

 private:
  const at::Tensor tensor_;
  const T* data_;
  const at::IntArrayRef sizes_, strides_;
};

// The backward pass applies the transposed rotation. With `per_pair`, a pair has one table entry.
template <bool Backward, class T, class Table>
void rotate_halves(const T* x, const Table* cos, const Table* sin, T* out, int64_t width,
                   bool per_pair, Vec sign) {
  const int64_t half = width / 2;
  for (int64_t low = 0; low < half; low += kLanes) {
    const int64_t high = half + low, count = half - low, entry = per_pair ? low : high;
    const Vec first = load_vec(x + low, count), second = load_vec(x + high, count);
    const Vec sines[2] = {load_vec(sin + low, count) * sign.neg(),
                          load_vec(sin + entry, count) * sign};
    store_vec(out + low, first * load_vec(cos + low, count) + second * sines[Backward], count);
    store_vec(out + high, second * load_vec(cos + entry, count) + first * sines[!Backward], count);
  }
}

MYLIB_INLINE Vec turned(Vec value) {
  const auto [even, odd] = at::vec::deinterleave2(value, value);
  return at::vec::interleave2(odd.neg(), even).first;
}

template <bool Backward, class T, class Table>
void rotate_neighbours(const T* x, const Table* cos, const Table* sin, T* out, int64_t width,
                       bool per_pair, Vec sign) {
  for (int64_t c = 0; c < width; c += kLanes) {
    const int64_t count = width - c;
    const auto entries = [&](const Table* table) {
      if (!per_pair) return load_vec(table + c, count);
      const Vec once = load_vec(table + c / 2, count / 2);
      return at::vec::interleave2(once, once).first;
    };
    const Vec value = load_vec(x + c, count), sines = entries(sin) * sign;
    const Vec across = Backward ? turned(value * sines).neg() : turned(value) * sines;
    store_vec(out + c, value * entries(cos) + across, count);
  }
}

template <bool Backward, class T, class Table>
void rotate_rows(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                 bool interleaved, bool reverse, T* out) {
  const int64_t width = x.size(-1);
  const bool per_pair = cos.size(-1) != width;
  at::DimVector shape(x.sizes());
  shape.back() = cos.size(-1);
  const BroadcastRows<T> xs(x, x.sizes());
  const BroadcastRows<Table> cosines(cos, shape), sines(sin, shape);
  const auto turn =
      interleaved ? rotate_neighbours<Backward, T, Table> : rotate_halves<Backward, T, Table>;
  run_ranges(x.numel() / width, 2 * width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      turn(xs[row], cosines[row], sines[row], out + row * width, width, per_pair,
           Vec(reverse ? -1.f : 1.f));
    }
  });
}

template <bool Backward>
at::Tensor rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                  bool interleaved, bool reverse) {
  check_input(x);
  const int64_t width = x.size(-1), entries = cos.size(-1);
  TORCH_CHECK(width % 2 == 0, "the input must have an even number of features");
  TORCH_CHECK(sin.size(-1) == entries && (entries == width || 2 * entries == width),
              "both tables must have an entry for each feature, or for each pair");
  at::Tensor out = new_output(x.sizes(), x.scalar_type());
  with_float_type(x.scalar_type(), [&](auto type) {
    using T = decltype(type);
    const auto run = cos.scalar_type() == at::kFloat ? rotate_rows<Backward, T, float>
                                                     : rotate_rows<Backward, T, T>;
    run(x, cos, sin, interleaved, reverse, out.data_ptr<T>());
  });
  return out;
}

}  // namespace
}  // namespace mylib

at::Tensor rope(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                bool interleaved) {
  TORCH_CHECK(cos.dtype() == x.dtype() && cos.size(-1) == x.size(-1),
              "the tables must have the input's dtype and width");
  return mylib::rotate<false>(x, cos, sin, interleaved, false);
}

at::Tensor rope_rounded(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                        bool interleaved, bool reverse) {
  return mylib::rotate<false>(x, cos, sin, interleaved, reverse);
}

mylib::Tensors<3> rope_backward_rounded(const at::Tensor& grad, const at::Tensor& cos,
                                        const at::Tensor& sin, bool interleaved, bool reverse,
                                        const mylib::Optional&, int64_t needs_grad) {
  TORCH_CHECK(needs_grad == 1, "the kernel gives the gradient of the input alone");
  return {mylib::rotate<true>(grad, cos, sin, interleaved, reverse), mylib::absent(),
          mylib::absent()};
}

mylib::Tensors<3> rope_backward(const at::Tensor& grad, const at::Tensor& cos,
                                const at::Tensor& sin, bool interleaved, const mylib::Optional& x,
                                int64_t needs_grad) {
  return rope_backward_rounded(grad, cos, sin, interleaved, false, x, needs_grad);
}

MYLIB_BORROWS_RESOURCES
