"""Declare an op with a C++ kernel, and see it found in a model that spells it differently."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

import mylib


@mylib.fused_op("demo::bias_gelu", examples=lambda: [(torch.randn(8, 64), torch.randn(64))])
def bias_gelu(x: Tensor, bias: Tensor, scale: float = 1.0) -> Tensor:
    return F.gelu(x + bias) * scale


bias_gelu.cpp_kernel(
    "bias_gelu.cpp",
    supports=lambda x, bias, scale: bias.shape == x.shape[-1:] and bias.dtype == x.dtype,
    dtypes=[torch.float32],
)


def model(x: Tensor, shift: Tensor) -> Tensor:
    h = shift + x
    return h * (1 + torch.erf(h / math.sqrt(2)))  # twice a GELU


if __name__ == "__main__":
    args = torch.randn(4, 128, 512), torch.randn(512)
    options = {"mylib.select": "always"}  # the default takes it only where it is timed faster
    print(mylib.explain(model, args, options=options))
    compiled = torch.compile(model, backend="mylib", options=options)
    torch.testing.assert_close(compiled(*args), model(*args))
