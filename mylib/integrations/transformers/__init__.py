"""transformers' models and pipelines."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from transformers import Cache

from mylib.integrations import torch_private
from mylib.integrations.entries import Axes, Entry, batch_and_length
from mylib.integrations.methods import Method
from mylib.integrations.transformers import decoding, kv_cache, processors, trainer
from mylib.integrations.transformers.warming import warm

__all__ = ["entries", "models_of", "warm"]


def models_of(pipeline: Any) -> Iterator[nn.Module]:
    models = pipeline.model, getattr(pipeline, "assistant_model", None)
    return (model for model in models if isinstance(model, nn.Module))


def entries(model: Any) -> Iterator[Entry]:
    """An encoder or a backbone is such a model too, so each gets its own."""
    if not trainer.has_head_of_trl(model):
        yield Entry(model, "forward", _dynamic_axes, _forward)
    if model.can_generate():
        if hasattr(model, kv_cache.MAKER):
            yield Entry(model, kv_cache.MAKER, call=kv_cache.make_growing)
        if hasattr(model, processors.MAKER):
            yield Entry(model, processors.MAKER, call=processors.make_quick)
        if decoding.can_replace_loop(model):
            yield Entry(model, "generate", call=decoding.generate)
        yield Entry(model, "get_compiled_call", call=_no_second_compile)


def _forward(method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Dynamo guards their order, and the base of a view.
    kwargs = {name: torch_private.without_base(kwargs[name]) for name in sorted(kwargs)}
    if torch.is_grad_enabled():
        trainer.make_hooks_traceable(method.entry.module)
    if method.entry.module.training and trainer.reads_loss_alone(kwargs):
        return method.function(method.__wrapped__, args, kwargs, finish=trainer.loss_alone)
    cache = next((x for x in kwargs.values() if isinstance(x, Cache)), None)
    kv_cache.make_contiguous(cache)
    is_replayed = (
        kv_cache.is_decoding_on_cuda(cache, kwargs) and torch_private.has_cuda_graphs_here()
    )
    result = method.function(method.__wrapped__, args, kwargs, as_cuda_graph=is_replayed)
    kv_cache.advance(cache, kwargs)
    # The next replay writes over this one's results.
    return pytree.tree_map_only(Tensor, torch.clone, result) if is_replayed else result


def _no_second_compile(method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """On a GPU, `generate` would hand the model to Inductor."""
    return method.entry.module.__call__


def _dynamic_axes(arguments: Any) -> Axes:
    named = arguments.items() if isinstance(arguments, dict) else (("", x) for x in arguments)
    for name, value in named:
        if isinstance(value, Cache):
            yield from kv_cache.dynamic_axes(value)
        elif name.endswith("mask"):
            masks = value.values() if isinstance(value, dict) else [value]
            for mask in (x for x in masks if isinstance(x, Tensor)):
                yield mask, (0, 2, 3) if mask.ndim == 4 else range(mask.ndim)
        elif name in ("position_ids", "input_values") and isinstance(value, Tensor):
            yield value, range(value.ndim)[-2:]
        elif name == "input_features" and isinstance(value, Tensor):
            yield value, (0,)  # Whisper's length is fixed
        else:
            yield from batch_and_length(value)
