"""The ordinary calls of a transformers model: one input, and batches with and without padding."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_BATCH, _LENGTH, _NEW_TOKENS = 4, 24, 3
_TEXT_TASKS = (
    "text-classification",
    "sentiment-analysis",
    "token-classification",
    "ner",
    "feature-extraction",
)


def warm(model: Any) -> bool:
    return _warm_model(model) if isinstance(model, nn.Module) else _warm_pipeline(model)


def _warm_model(model: Any) -> bool:
    calls = list(_inputs(model))
    for inputs in calls:
        if model.can_generate():
            length = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
            model.generate(**inputs, **length)
        else:
            model(**inputs)
    return bool(calls)


def _warm_pipeline(pipeline: Any) -> bool:
    if pipeline.task not in _TEXT_TASKS:
        return warm(pipeline.model)
    short, long = "a " * (_LENGTH // 2), "a " * _LENGTH
    pipeline(long)
    if pipeline.tokenizer.pad_token is not None:
        pipeline([long, short, long, long], batch_size=2)
    return True


def _inputs(model: Any) -> Iterator[dict[str, Tensor]]:
    config, name = model.config, model.main_input_name
    like = {"device": model.device, "dtype": model.dtype}
    if name == "input_ids":
        for batch, padding in ((1, 0), (_BATCH, 5), (_BATCH, 0)):
            yield _text(model, batch, padding)
    for batch in (1, _BATCH):
        if name == "pixel_values" and isinstance(size := getattr(config, "image_size", 224), int):
            yield {name: torch.zeros(batch, getattr(config, "num_channels", 3), size, size, **like)}
        elif name == "input_features" and hasattr(config, "max_source_positions"):
            frames = 2 * config.max_source_positions
            yield {name: torch.zeros(batch, config.num_mel_bins, frames, **like)}
        elif name == "input_values":
            yield {name: torch.zeros(batch, 16000, **like)}


def _text(model: Any, batch: int, padding: int) -> dict[str, Tensor]:
    """As a tokenizer gives them."""
    mask = torch.ones(batch, _LENGTH, dtype=torch.long, device=model.device)
    pads_left = model.can_generate() and not model.config.is_encoder_decoder
    mask[0, slice(padding) if pads_left else slice(_LENGTH - padding, None)] = 0
    vocabulary = model.config.get_text_config().vocab_size
    inputs = {"input_ids": torch.full_like(mask, vocabulary // 2), "attention_mask": mask}
    has_types = getattr(model.config, "type_vocab_size", 0) > 1
    if has_types and "token_type_ids" in inspect.signature(model.forward).parameters:
        inputs["token_type_ids"] = torch.zeros_like(mask)
    return inputs
