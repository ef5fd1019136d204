"""The causal mask for a step of `generate`, from that of the step before.

transformers would build all of it again for each token.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mylib.integrations.methods import Method
from mylib.integrations.transformers import kv_cache

MAKER = "create_masks_for_generate"
_UNUSUAL = ("block_sequence_ids", "token_type_ids", "mm_token_type_ids", "is_first_iteration")


def extend(method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    cache = kv_cache.growing_among(kwargs)
    if cache is None:
        return method.__wrapped__(*args, **kwargs)
    (length, masks), cache.last_masks = cache.last_masks, (0, None)
    if not _is_ordinary_step(kwargs):
        return method.__wrapped__(*args, **kwargs)
    position = int(cache.get_seq_length())
    if length + 1 == position and all(_fits(x, cache.capacity) for x in _each(masks)):
        given = kwargs.get("attention_mask")
        extended = [_with(x, position, given) for x in _each(masks)]
        masks = dict(zip(masks, extended, strict=True)) if type(masks) is dict else extended[0]
    else:
        masks = method.__wrapped__(*args, **kwargs)
    cache.last_masks = position, masks
    return masks


def _each(masks: Any) -> list[Any]:
    """A model with several kinds of layer has a mask for each."""
    return list(masks.values()) if type(masks) is dict else [masks]


def _fits(mask: Any, capacity: int) -> bool:
    is_boolean = type(mask) is Tensor and mask.dtype == torch.bool
    return is_boolean and mask.shape[1:] == (1, 1, capacity)


def _with(mask: Tensor, position: int, padding_mask: Tensor | None) -> Tensor:
    mask = mask.clone(memory_format=torch.contiguous_format)
    mask[:, 0, 0, position] = True if padding_mask is None else padding_mask[:, -1]
    return mask


def _is_ordinary_step(kwargs: dict[str, Any]) -> bool:
    """One new token, which sees all earlier ones. The cache is ours only if no window is passed."""
    tokens = kwargs.get("inputs_embeds")
    is_plain = all(kwargs.get(name) is None or kwargs[name] is False for name in _UNUSUAL)
    return is_plain and tokens is not None and tokens.shape[1] == 1 and tokens.is_cpu
