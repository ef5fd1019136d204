"""The built-in ops, for direct calls."""

from mylib.kernels.attention import attention
from mylib.kernels.linear import gated_linear, int8_linear, linear, qkv_linear
from mylib.kernels.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from mylib.kernels.pointwise import glu, rope
from mylib.kernels.scan import reverse_cumsum

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "gated_linear",
    "glu",
    "int8_linear",
    "layer_norm",
    "linear",
    "qkv_linear",
    "reverse_cumsum",
    "rms_norm",
    "rope",
]
