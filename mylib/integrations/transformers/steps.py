"""The model's calls within one `generate`, which get cheaper as they prove to repeat.

transformers prepares their inputs until it gives what we would have. The model is then called
until two calls in a row were the same plan. From then on, that plan is recorded and replayed.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mylib.integrations import torch_private
from mylib.integrations.transformers.kv_cache import GrowingCache
from mylib.runtime import replay

Inputs = dict[str, Any]

_MASK = "mask "


class Steps:
    def __init__(
        self, model: Any, model_kwargs: Inputs, cache: GrowingCache, may_replay: bool
    ) -> None:
        """`may_replay` says that none of the user's code runs between two steps."""
        self._model, self._kwargs, self._cache = model, model_kwargs, cache
        self._may_replay = may_replay
        self._forward = vars(model).get("forward")
        prefix = "decoder_" if model.config.is_encoder_decoder else ""
        self._ids, self._positions, self._mask = (
            prefix + name for name in ("input_ids", "position_ids", "attention_mask")
        )
        self._inputs: Inputs | None = None
        self._length = 0
        """Of the cache, before the present step."""
        self._capacity = 0
        """Of the cache, in the model's last call. It grows by taking new tensors."""
        self._are_inputs_known = False
        self._observed: replay.Observed | None = None
        self._replay: replay.Replay | None = None

    def first(self, input_ids: Tensor, generation_config: Any) -> Tensor:
        logits = self._noted(self._model._prefill(input_ids, generation_config, self._kwargs))
        self._length = int(self._cache.get_seq_length()) - 1
        return logits

    def next(self, input_ids: Tensor, tokens: Tensor) -> Tensor:
        """The step after this one may overwrite the logits."""
        self._length += 1
        if self._replay is not None and self._cache.capacity == self._capacity:
            return self._replayed(self._replay, tokens)
        inputs = self._inputs and self._following(self._inputs, tokens)
        if not self._are_inputs_known:
            prepare = self._model.prepare_inputs_for_generation
            ours, inputs = inputs, prepare(input_ids, next_sequence_length=1, **self._kwargs)
            self._are_inputs_known = ours is not None and _are_equal(ours, inputs)
        assert inputs is not None
        return self._call(inputs)

    def _replayed(self, run: replay.Replay, tokens: Tensor) -> Tensor:
        self._advance(run.given, tokens)
        logits = run()
        if logits is None:
            assert self._inputs is not None
            return self._call(self._inputs)
        self._cache.advance(1)
        return logits

    def _call(self, inputs: Inputs) -> Tensor:
        earlier = self._observed if self._cache.capacity == self._capacity else None
        self._observed, self._replay = None, None
        self._inputs, self._capacity = inputs, self._cache.capacity
        with replay.tracing() as trace:
            logits = self._noted(self._model(**inputs, return_dict=True))
        if self._may_replay and self._are_inputs_known and self._is_one_frame():
            self._observed = replay.Observed(trace, self._new_in(inputs), logits)
            self._replay = earlier and replay.replay_of(earlier, self._observed)
        if self._replay is not None:
            self._inputs = self._with(inputs, self._replay.given)
        return logits

    def _noted(self, outputs: Any) -> Tensor:
        if not self._are_inputs_known:
            has_encoder = self._model.config.is_encoder_decoder
            update = self._model._update_model_kwargs_for_generation
            self._kwargs = update(outputs, self._kwargs, is_encoder_decoder=has_encoder)
        return outputs.logits

    def _is_one_frame(self) -> bool:
        """Whether a call of the model runs nothing but what Dynamo has compiled."""
        forward: Any = self._forward
        is_ours = vars(self._model).get("forward") is forward and not forward.function.eager
        return is_ours and torch_private.calls_forward_alone(self._model)

    def _new_in(self, inputs: Inputs) -> dict[str, Tensor]:
        masks = _by_layer_type(inputs[self._mask])
        tensors = {name: inputs[name] for name in (self._ids, self._positions) if name in inputs}
        return tensors | {_MASK + name: mask for name, mask in masks.items()}

    def _with(self, inputs: Inputs, new: dict[str, Tensor]) -> Inputs:
        """The inverse of `_new_in`."""
        masks = {name: new[_MASK + name] for name in _by_layer_type(inputs[self._mask])}
        others = {name: tensor for name, tensor in new.items() if not name.startswith(_MASK)}
        return inputs | others | {self._mask: masks.get("", masks)}

    def _following(self, inputs: Inputs, tokens: Tensor) -> Inputs | None:
        masks = _by_layer_type(inputs.get(self._mask)).values()
        if not self._are_inputs_known and not all(map(_is_row_of_booleans, masks)):
            return None
        new = {
            name: self._widened(tensor) if name.startswith(_MASK) else tensor.clone()
            for name, tensor in self._new_in(inputs | {self._ids: tokens}).items()
        }
        self._advance(new, tokens)
        return self._with(inputs, new)

    def _widened(self, mask: Tensor) -> Tensor:
        added = self._cache.capacity - mask.shape[-1]
        return torch.nn.functional.pad(mask, (0, added)) if added else mask.clone()

    def _advance(self, new: dict[str, Tensor], tokens: Tensor) -> None:
        """One new token, which sees itself and all that the last one saw."""
        for name, tensor in new.items():
            if name == self._ids:
                tensor.copy_(tokens)
            elif name == self._positions:
                tensor.add_(1)
            else:
                tensor.select(-1, self._length).fill_(True)


def _by_layer_type(masks: Any) -> dict[str, Any]:
    return masks if type(masks) is dict else {"": masks}


def _is_row_of_booleans(mask: Any) -> bool:
    return type(mask) is Tensor and mask.dtype == torch.bool and mask.shape[1:-1] == (1, 1)


def _are_equal(ours: Any, theirs: Any) -> bool:
    if type(ours) is type(theirs) is dict:
        same_keys = ours.keys() == theirs.keys()
        return same_keys and all(_are_equal(value, theirs[key]) for key, value in ours.items())
    if ours is theirs or not type(ours) is type(theirs) is Tensor:
        return ours is theirs
    return (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride()) and ours.equal(theirs)
