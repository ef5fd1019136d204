"""Wrap NumPy's sine as a kernel, and let `check` catch a fake kernel whose strides are wrong."""

import numpy as np
import torch
from torch import Tensor

import mylib


@mylib.fused_op("demo::sine", examples=lambda: [(torch.randn(5, 8),)])
def sine(x: Tensor) -> Tensor:
    return x.sin()


sine.kernel("cpu", name="numpy")(np.sin)

if __name__ == "__main__":
    # NumPy keeps a transposed input's order in memory, so this promise is false.
    sine.fake(lambda x: x.new_empty(x.shape))
    print(mylib.check(sine))

    sine.fake(lambda x: torch.empty_like(x))
    print(mylib.check(sine))
