"""Products with a weight matrix, and what can be done to them before they are stored."""

from mylib.kernels.product import approximations, steps
from mylib.kernels.product.layers import gated_linear, int8_linear, linear, qkv_linear

__all__ = ["approximations", "gated_linear", "int8_linear", "linear", "qkv_linear", "steps"]
