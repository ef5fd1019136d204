"""An op that calls mylib's product with a step of its own, and a new primitive for any product."""

import torch
import torch.nn.functional as F
from torch import Tensor, randn

import mylib
from mylib.kit import Primitive, add_primitives


@mylib.fused_op("demo::snake_linear", examples=lambda: [(randn(9, 64), randn(32, 64), randn(32))])
def snake_linear(x: Tensor, weight: Tensor, alpha: Tensor) -> Tensor:
    h = F.linear(x, weight)
    return h + (alpha * h).sin() ** 2 / alpha


snake_linear.cpp_kernel(
    "snake_linear.cpp",
    dtypes=[torch.float32],
    supports=lambda x, weight, alpha: weight.ndim == 2 and alpha.shape == weight.shape[:1],
)

add_primitives(
    Primitive(
        "cosh",
        meaning=torch.cosh,
        cpp="a.cosh()",
        triton="(exp(a) + exp(-a)) / 2",
        gradients=["g * (exp(a) - exp(-a)) / 2"],
    )
)


def model(x: Tensor, first: Tensor, alpha: Tensor, second: Tensor) -> Tensor:
    h = x @ first.T
    h = torch.sin(h * alpha).square() / alpha + h
    return torch.log(torch.cosh(h @ second.T))


if __name__ == "__main__":
    args = randn(4, 128, 256), randn(512, 256) / 16, torch.rand(512) + 0.5, randn(64, 512) / 32
    options = {"mylib.select": "always"}  # the default takes each only where it is timed faster
    print(mylib.explain(model, args, options=options))
    compiled = torch.compile(model, backend="mylib", options=options)
    torch.testing.assert_close(compiled(*args), model(*args))
