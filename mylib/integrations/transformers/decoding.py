"""Greedy search and sampling on the CPU, in a loop that spends little Python on each token."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationMixin

from mylib.integrations.methods import Method
from mylib.integrations.transformers import kv_cache
from mylib.integrations.transformers.steps import Steps
from mylib.registry.host import machine

_REPLACED = (
    *("generate", "_sample", "_prefill"),
    *("prepare_inputs_for_generation", "_update_model_kwargs_for_generation"),
)
# `generate` would drop the tokenizers on its way to a loop of ours.
_FOR_OTHER_LOOPS = (
    "custom_generate",
    "assistant_model",
    "synced_gpus",
    "tokenizer",
    "assistant_tokenizer",
)
_LIBRARYS_OWN = ("logits_process", "stopping_criteria", "streamers")
_WITH_CALLBACKS = (
    "PrefixConstrainedLogitsProcessor",
    "UnbatchedClassifierFreeGuidanceLogitsProcessor",
)


def can_replace_loop(model: Any) -> bool:
    """Whether it generates as every model does, in a transformers whose steps we know."""
    stock = [getattr(GenerationMixin, name, None) for name in _REPLACED]
    if None in stock or stock != [getattr(type(model), name, None) for name in _REPLACED]:
        return False
    parameters = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    has_own_way = "generate" in vars(model) or hasattr(model, "create_masks_for_generate")
    return "next_sequence_length" in parameters and not has_own_way


def generate(method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) > 1 or not _asks_for_plain_sampling(method.entry.module, kwargs):
        return method.__wrapped__(*args, **kwargs)
    loop = functools.partial(_sample, kwargs.get("streamer"))  # `generate` would not pass it on
    return method.__wrapped__(*args, **kwargs | {"custom_generate": loop})


def _asks_for_plain_sampling(model: Any, kwargs: dict[str, Any]) -> bool:
    has_other_loop = any(kwargs.get(x) is not None for x in _FOR_OTHER_LOOPS)
    is_patched = not vars(model).keys().isdisjoint(_REPLACED[1:])
    if has_other_loop or is_patched or machine.is_distributed():
        return False
    named = inspect.signature(GenerationMixin.generate).parameters
    changes = {name: value for name, value in kwargs.items() if name not in named}
    settings, _ = model._prepare_generation_config(kwargs.get("generation_config"), **changes)
    return model.device.type == "cpu" and settings.get_generation_mode() in kv_cache.SAMPLING


def _sample(
    streamer: Any,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Any:
    cache = kv_cache.growing_among(model_kwargs)
    if cache is None or not model_kwargs.get("use_cache") or generation_config.prefill_chunk_size:
        rules = logits_processor, stopping_criteria, generation_config
        return model._sample(input_ids, *rules, streamer=streamer, **model_kwargs)

    callbacks = *logits_processor, *stopping_criteria, *([] if streamer is None else [streamer])
    steps = Steps(model, model_kwargs, cache, may_replay=all(map(_changes_no_state, callbacks)))
    pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    finished = [False] * len(input_ids)
    logits = steps.first(input_ids, generation_config)
    while True:
        scores = logits_processor(input_ids, logits[:, -1].to(torch.float32, copy=True))
        del logits  # a prompt's may be large
        if generation_config.do_sample:
            tokens = torch.multinomial(scores.softmax(-1), 1)
        else:
            tokens = scores.argmax(-1, keepdim=True)
        if pads and any(finished):
            tokens[finished] = generation_config._pad_token_tensor
        input_ids = torch.cat([input_ids, tokens], -1)
        for criterion in stopping_criteria:
            if _may_stop(criterion, tokens, input_ids.shape[1]):
                stops = torch.tensor(finished) | criterion(input_ids, None)
                finished = stops.bool().tolist()
        if streamer is not None:
            streamer.put(tokens[:, 0].clone())
        if all(finished):
            break
        logits = steps.next(input_ids, tokens)
    if streamer is not None:
        streamer.end()
    return input_ids


def _may_stop(criterion: Any, tokens: Tensor, length: int) -> bool:
    """The two criteria that every call has are slow to say no."""
    if type(criterion) is transformers.MaxLengthCriteria:
        warns_after = criterion.max_position_embeddings or length
        return bool(length >= criterion.max_length or length > warns_after)
    if type(criterion) is transformers.EosTokenCriteria:
        ends = set(criterion.eos_token_id.flatten().tolist())
        return any(token in ends for [token] in tokens.tolist())
    return True


def _changes_no_state(callback: Any) -> bool:
    """Whether it is transformers' own, and calls neither the user's code nor the model."""
    package, _, module = type(callback).__module__.rpartition(".")
    is_librarys = package == "transformers.generation" and module in _LIBRARYS_OWN
    return is_librarys and type(callback).__name__ not in _WITH_CALLBACKS
