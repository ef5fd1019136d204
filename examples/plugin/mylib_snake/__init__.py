"""A plugin: the Snake activation, with C++ and Triton kernels for both passes."""

from typing import Any

import torch
from torch import Tensor

import mylib


@mylib.fused_op("demo::snake", examples=lambda: [(torch.randn(8, 35), 0.7)])
def snake(x: Tensor, frequency: float) -> Tensor:
    """`x + sin(frequency * x) ** 2 / frequency`."""
    return x + torch.sin(frequency * x) ** 2 / frequency


@snake.backward(ignores=[0])
def snake_backward(grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any) -> Tensor:
    return grads[0] * (1 + torch.sin(2 * inputs.frequency * inputs.x))


snake.cpp_kernel("snake.cpp", dtypes=[torch.float32])
snake_backward.cpp_kernel("snake.cpp", dtypes=[torch.float32])


@snake.kernel("cuda", dtypes=[torch.float32])
def _(x: Tensor, frequency: float) -> Tensor:
    from mylib_snake import on_gpu  # only now, so that the CPU needs no Triton

    return on_gpu.run(x, None, frequency)


@snake_backward.kernel("cuda", dtypes=[torch.float32])
def _(grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any) -> Tensor:
    from mylib_snake import on_gpu

    return on_gpu.run(inputs.x, grads[0].contiguous(), inputs.frequency)
