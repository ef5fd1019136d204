"""`generate`'s logits processors, with a quick way for those that only forbid a few tokens.

transformers searches the whole vocabulary for those tokens in each step, which takes a tenth of a
small model's time.
"""

from __future__ import annotations

import math
from typing import Any

import transformers
from torch import Tensor
from transformers import LogitsProcessorList

from mylib.integrations.methods import Method

MAKER = "_get_logits_processor"


def make_quick(method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    processors = method.__wrapped__(*args, **kwargs)
    return QuickProcessors(processors) if type(processors) is LogitsProcessorList else processors


class QuickProcessors(LogitsProcessorList):
    """It holds transformers' own objects, since other code looks for them and changes them."""

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        for processor in self:
            tokens = _forbidden(processor, input_ids.shape[-1]) if scores.is_cpu else None
            if tokens is None:
                scores = LogitsProcessorList([processor])(input_ids, scores, **kwargs)
                continue
            scores, size = scores.clone(), scores.shape[-1]
            if known := [int(token) for token in tokens if 0 <= token < size]:
                scores[..., known[0] if len(known) == 1 else known] = -math.inf
        return scores


def _forbidden(processor: Any, length: int) -> list[int] | None:
    """After so many tokens. A subclass may do anything, so it gives None."""
    match type(processor):
        case transformers.MinLengthLogitsProcessor:
            tokens, is_active = processor.eos_token_id, length < processor.min_length
        case transformers.MinNewTokensLengthLogitsProcessor:
            tokens = processor.eos_token_id
            is_active = length - processor.prompt_length_to_skip < processor.min_new_tokens
        case transformers.SuppressTokensAtBeginLogitsProcessor:
            tokens, is_active = processor.begin_suppress_tokens, length == processor.begin_index
        case transformers.SuppressTokensLogitsProcessor:
            tokens, is_active = processor.suppress_tokens, True
        case _:
            return None
    return tokens.flatten().tolist() if is_active else []
