"""The built-in ops, for direct calls."""

from mylib.kernels.attention import attention
from mylib.kernels.conv import conv
from mylib.kernels.loss import cross_entropy, linear_cross_entropy
from mylib.kernels.matmul import gated_linear, int8_linear, linear, qkv_linear
from mylib.kernels.moe import experts
from mylib.kernels.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from mylib.kernels.pointwise import glu
from mylib.kernels.rope import rope
from mylib.kernels.scan import reverse_cumsum
from mylib.kernels.scan.discounted import discounted_cumsum
from mylib.kernels.ssm import gated_delta, state_space

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "conv",
    "cross_entropy",
    "discounted_cumsum",
    "experts",
    "gated_delta",
    "gated_linear",
    "glu",
    "int8_linear",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "qkv_linear",
    "reverse_cumsum",
    "rms_norm",
    "rope",
    "state_space",
]
