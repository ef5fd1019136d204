"""What the built-in Triton kernels are made of. Importing this imports Triton."""

from mylib.kernels.kit.triton_launch import launch, precision
from mylib.kernels.kit.triton_math import dot, exp, expm1, load, log1p, normal_cdf, sigmoid, tanh
from mylib.kernels.kit.triton_operands import load_operands, operands_for
from mylib.kernels.kit.triton_steps import steps_function

__all__ = [
    "dot",
    "exp",
    "expm1",
    "launch",
    "load",
    "load_operands",
    "log1p",
    "normal_cdf",
    "operands_for",
    "precision",
    "sigmoid",
    "steps_function",
    "tanh",
]
