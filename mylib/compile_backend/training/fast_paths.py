"""What the single calls behind `nn.TransformerEncoderLayer` and `nn.MultiheadAttention` compute.

The modules make these calls in inference. Each function takes its call's arguments, in ATen's order
and by its names, and raises `NotImplementedError` for a call that it does not cover.
"""

from __future__ import annotations

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mylib.compile_backend import torch_private

_BY_KEY, _BY_SCORE = 1, 2


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    # On a GPU the call is fused already. Under autocast, only some of its steps are converted.
    if query.device.type != "cpu" or torch.is_autocast_enabled("cpu") or query.numel() == 0:
        raise NotImplementedError
    if query is not key or key is not value:
        raise NotImplementedError
    packed = F.linear(query, qkv_weight, qkv_bias).unflatten(-1, (3, num_head, -1))
    q, k, v = packed.permute(2, 0, 3, 1, 4).unbind()
    weights = None
    if mask is None and not need_weights:
        heads = F.scaled_dot_product_attention(q, k, v)
    else:
        scores = q @ k.mT / math.sqrt(embed_dim // num_head)
        if mask is not None:
            scores = torch.where(_kept(mask, mask_type), scores, -math.inf)
        weights = scores.softmax(-1)
        heads = weights @ v
        weights = weights.mean(1) if average_attn_weights else weights
    out = F.linear(heads.transpose(1, 2).flatten(2), proj_weight, proj_bias)
    return out, weights if need_weights else None


def encoder_layer(
    src: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, proj_weight, proj_bias
        return attention(x, x, x, embed_dim, num_heads, *weights, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, ffn_weight_1, ffn_bias_1)
        return F.linear(F.gelu(hidden) if use_gelu else hidden.relu(), ffn_weight_2, ffn_bias_2)

    x = src
    for block, weight, bias in (
        (attend, norm_weight_1, norm_bias_1),
        (feed_forward, norm_weight_2, norm_bias_2),
    ):
        if norm_first:
            x = block(F.layer_norm(x, (embed_dim,), weight, bias, eps)) + x
        else:
            x = F.layer_norm(block(x) + x, (embed_dim,), weight, bias, eps)
    return x


def _kept(mask: Tensor, mask_type: int | None) -> Tensor:
    """Unlike the modules' other path, these add no float mask: any value but zero hides a key."""
    if (mask_type, mask.ndim) not in ((_BY_KEY, 2), (_BY_SCORE, 4)) or not _hidden_rows_are_nan():
        raise NotImplementedError
    return (mask == 0)[:, None, None] if mask_type == _BY_KEY else mask == 0


@functools.cache
def _hidden_rows_are_nan() -> bool:
    """As in a plain softmax. Another torch may give zeros."""
    with torch_private.outside_tracing():
        scores = torch.zeros(1, 1, 1, 1, device="cpu")
        return bool(torch._masked_softmax(scores, scores == 0, 3, _BY_SCORE).isnan())
