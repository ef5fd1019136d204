// mylib's product, with a step of our own before the result is stored.
#include <mylib/product.h>

at::Tensor snake_linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& alpha) {
  using mylib::Vec;
  // It gets a vector of sums, and the same place of each operand.
  const auto snake = mylib::Steps::of<2>([](Vec sum, Vec frequency) {
    const Vec wave = (frequency * sum).sin();
    return sum + wave * wave / frequency;
  });
  return mylib::product(x, weight, snake, alpha);
}
