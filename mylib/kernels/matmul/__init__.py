"""Products with a weight matrix, and what can be done to them before they are stored."""

from mylib.kernels.matmul import approximations, gated_training, steps
from mylib.kernels.matmul.layers import gated_linear, int8_linear, linear, qkv_linear

__all__ = [
    "approximations",
    "gated_linear",
    "gated_training",
    "int8_linear",
    "linear",
    "qkv_linear",
    "steps",
]
