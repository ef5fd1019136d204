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

// The backward pass applies the transposed rotation.
template <bool Backward, class T>
void rotate_halves(const T* x, const T* cos, const T* sin, T* out, int64_t width) {
  const int64_t half = width / 2;
  for (int64_t low = 0; low < half; low += kLanes) {
    const int64_t high = half + low, count = half - low;
    const Vec first = load_vec(x + low, count), second = load_vec(x + high, count);
    const Vec sines[2] = {load_vec(sin + low, count).neg(), load_vec(sin + high, count)};
    store_vec(out + low, first * load_vec(cos + low, count) + second * sines[Backward], count);
    store_vec(out + high, second * load_vec(cos + high, count) + first * sines[!Backward], count);
  }
}

MYLIB_INLINE Vec turned(Vec value) {
  const auto [even, odd] = at::vec::deinterleave2(value, value);
  return at::vec::interleave2(odd.neg(), even).first;
}

template <bool Backward, class T>
void rotate_neighbours(const T* x, const T* cos, const T* sin, T* out, int64_t width) {
  for (int64_t c = 0; c < width; c += kLanes) {
    const int64_t count = width - c;
    const Vec value = load_vec(x + c, count), sines = load_vec(sin + c, count);
    const Vec across = Backward ? turned(value * sines).neg() : turned(value) * sines;
    store_vec(out + c, value * load_vec(cos + c, count) + across, count);
  }
}

template <bool Backward>
at::Tensor rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                  bool interleaved) {
  check_input(x);
  const int64_t width = x.size(-1);
  TORCH_CHECK(width % 2 == 0 && cos.size(-1) == width && sin.size(-1) == width,
              "the input and both tables must have the same, even number of features");
  at::Tensor out = new_output(x.sizes(), x.scalar_type());
  with_float_type(x.scalar_type(), [&](auto type) {
    using T = decltype(type);
    const BroadcastRows<T> xs(x, x.sizes()), cosines(cos, x.sizes()), sines(sin, x.sizes());
    const auto turn = interleaved ? rotate_neighbours<Backward, T> : rotate_halves<Backward, T>;
    T* const outputs = out.data_ptr<T>();
    run_ranges(x.numel() / width, 2 * width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        turn(xs[row], cosines[row], sines[row], outputs + row * width, width);
      }
    });
  });
  return out;
}

}  // namespace
}  // namespace mylib

at::Tensor rope(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                bool interleaved) {
  return mylib::rotate<false>(x, cos, sin, interleaved);
}

mylib::Tensors<3> rope_backward(const at::Tensor& grad, const at::Tensor& cos,
                                const at::Tensor& sin, bool interleaved, const mylib::Optional&,
                                int64_t needs_grad) {
  TORCH_CHECK(needs_grad == 1, "the kernel gives the gradient of the input alone");
  return {mylib::rotate<true>(grad, cos, sin, interleaved), mylib::absent(), mylib::absent()};
}
