"""The KV cache of `generate`. It is written in place as a static one is, and doubles when full."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

from mylib.integrations import torch_private
from mylib.integrations.entries import Axes
from mylib.integrations.methods import Method

MAKER = "_prepare_cache_for_generation"
SAMPLING = ("greedy_search", "sample")
_MODES = (*SAMPLING, "beam_search", "beam_sample")
_FIRST_ROOM = 128  # in tokens beyond the prompt
_LONGEST_GUESS = 4096  # under `max_length`, nothing here tells how long the prompt is
_NEW_TOKENS = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")


class GrowingLayer(StaticLayer):
    """Its capacity is the size of a tensor, so that one graph serves every capacity."""

    keys: Tensor
    values: Tensor

    @property
    def max_cache_len(self) -> int:
        return self.keys.shape[2] if self.is_initialized else self.extent.shape[0]

    @max_cache_len.setter
    def max_cache_len(self, capacity: int) -> None:
        self.extent = torch.empty(capacity, dtype=torch.bool, device="cpu")

    def grow(self, capacity: int) -> None:
        padding = 0, 0, 0, capacity - self.max_cache_len
        self.keys, self.values = (torch.nn.functional.pad(x, padding) for x in self.stored())

    def keep_addresses(self) -> None:
        for tensor in filter(_is_on_gpu, (*self.stored(), self.cumulative_length)):
            torch_private.keep_address(tensor)

    def stored(self) -> tuple[Tensor, Tensor]:
        return self.keys, self.values


class GrowingCache(Cache):
    def __init__(self, layers: int, capacity: int, most: int) -> None:
        super().__init__(layers=[GrowingLayer(capacity) for _ in range(layers)])
        for layer in self.layers:
            layer.extent = self.layers[0].extent
        self.length, self._most = 0, most

    @property
    def capacity(self) -> int:
        return int(self.layers[0].max_cache_len)

    def advance(self, tokens: int) -> None:
        """After a step. It makes room for the next, whose mask is made before the model runs."""
        is_first, self.length = self.length == 0, self.length + tokens
        is_full = self.capacity <= self.length and self.capacity < self._most
        if is_first or is_full:
            for layer in (x for x in self.layers if x.is_initialized):
                if is_full:
                    layer.grow(min(2 * self.length, self._most))
                layer.keep_addresses()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """In place, and the filled part alone."""
        for layer in self.layers:
            for tensor in layer.stored() if layer.is_initialized else ():
                filled = tensor[:, :, : self.length]
                filled.copy_(filled.index_select(0, beam_idx.to(tensor.device)))


def make_growing(method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Replaces the default cache, where the caller neither chose one nor gets to see it."""
    given: Any = inspect.signature(method.__wrapped__).bind(*args, **kwargs).arguments
    settings, inputs = given.get("generation_config"), given.get("model_kwargs", {})
    earlier = {name for name, value in inputs.items() if value is not None}
    result = method.__wrapped__(*args, **kwargs)
    most = given.get("max_cache_length")
    if most is None or not _suits(method.entry.module, settings, given.get("generation_mode")):
        return result
    prompt = most + 1 - settings.max_new_tokens if settings.max_new_tokens else most
    if not settings.max_new_tokens and most > _LONGEST_GUESS:
        return result
    for name in inputs.keys() - earlier:
        if _is_ordinary(default := _of_decoder(inputs[name]), most):
            most = max(most, 2)  # a size of 1 would need a graph of its own
            cache = GrowingCache(len(default.layers), min(prompt + _FIRST_ROOM, most), most)
            if default is inputs[name]:
                inputs[name] = cache
            else:
                inputs[name].self_attention_cache = cache
    return result


def _suits(model: Any, settings: Any, mode: Any) -> bool:
    is_unseen = not settings.return_dict_in_generate and settings.cache_implementation is None
    is_plain = mode in _MODES and not getattr(settings, "is_assistant", False)
    is_flash = "flash" in str(model.config._attn_implementation)  # it reads a static cache's length
    is_supported = bool(model._can_compile_fullgraph) and not is_flash
    return is_unseen and is_plain and is_supported and _sees_every_token(model)


def _sees_every_token(model: Any) -> bool:
    """Our `forward` must count them. Prompt tuning adds tokens that `generate` does not know of."""
    own = vars(model)
    prepare = own.get("prepare_inputs_for_generation")
    is_ours = isinstance(own.get("forward"), Method) and not own.get("_compiled_call_impl")
    return is_ours and (prepare is None or getattr(prepare, "__self__", None) is model)


def _is_ordinary(cache: Any, most: int) -> bool:
    """A window that will be passed needs the default cache, which then stops growing."""
    return (
        type(cache) is DynamicCache
        and bool(cache.layers)
        and all(
            type(layer) is DynamicLayer
            or (type(layer) is DynamicSlidingWindowLayer and layer.sliding_window > most)
            for layer in cache.layers
        )
    )


def make_contiguous(cache: Cache | None) -> None:
    """After a prompt or a crop, the default cache has other strides, which would cost a graph."""
    layers = getattr(_of_decoder(cache), "layers", None)
    if not layers or type(layers[0]) is not DynamicLayer or layers[0].keys is None:
        return
    if not (layers[0].keys.is_contiguous() and layers[0].values.is_contiguous()):
        for layer in (x for x in layers if type(x) is DynamicLayer and x.keys is not None):
            layer.keys, layer.values = layer.keys.contiguous(), layer.values.contiguous()


def growing_among(kwargs: dict[str, Any]) -> GrowingCache | None:
    return next((x for x in map(_of_decoder, kwargs.values()) if type(x) is GrowingCache), None)


def advance(cache: Cache | None, kwargs: dict[str, Any]) -> None:
    if isinstance(own := _of_decoder(cache), GrowingCache):
        own.advance(_new_tokens(kwargs).shape[1])


def is_decoding_on_cuda(cache: Cache | None, kwargs: dict[str, Any]) -> bool:
    """A step of one token on a cache whose tensors keep their sizes and addresses."""
    own = _of_decoder(cache)
    if not getattr(own, "layers", None) or type(own.layers[0]) not in (GrowingLayer, StaticLayer):
        return False
    keys = own.layers[0].keys
    if keys is None or not _is_on_gpu(keys) or torch.is_grad_enabled() or own.offloading:
        return False
    return (
        any(kwargs.get(name) is not None for name in _NEW_TOKENS)
        and _new_tokens(kwargs).shape[1] == 1
    )


def dynamic_axes(cache: Any) -> Axes:
    if isinstance(cache, EncoderDecoderCache):
        yield from dynamic_axes(cache.self_attention_cache)
        yield from dynamic_axes(cache.cross_attention_cache)
        return
    for layer in getattr(cache, "layers", ()):
        for name, value in vars(layer).items():
            for tensor in value.values() if isinstance(value, dict) else [value]:
                if isinstance(tensor, Tensor) and tensor.ndim:
                    yield (
                        tensor,
                        (0, 2) if name in ("keys", "values") and tensor.ndim == 4 else (0,),
                    )


def _is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _of_decoder(cache: Any) -> Any:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def _new_tokens(kwargs: dict[str, Any]) -> Tensor:
    return next(kwargs[name] for name in _NEW_TOKENS if kwargs.get(name) is not None)
