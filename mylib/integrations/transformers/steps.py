"""The model's calls within one `generate`, which get cheaper as they prove to repeat.

transformers prepares their inputs until it gives what we would have. The model is then called
until two calls in a row were the same plan. From then on, that plan is run directly.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mylib.integrations import torch_private
from mylib.integrations.transformers.kv_cache import GrowingCache
from mylib.runtime import replay

Inputs = dict[str, Any]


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
        self._are_inputs_known = False
        self._observed: replay.Observed | None = None
        self._replay: replay.Replay | None = None

    def first(self, input_ids: Tensor, generation_config: Any) -> Tensor:
        logits = self._noted(self._model._prefill(input_ids, generation_config, self._kwargs))
        self._length = int(self._cache.get_seq_length()) - 1
        return logits

    def next(self, input_ids: Tensor, tokens: Tensor) -> Tensor:
        self._length += 1
        inputs = self._inputs and self._following(self._inputs, tokens)
        if not self._are_inputs_known:
            prepare = self._model.prepare_inputs_for_generation
            ours, inputs = inputs, prepare(input_ids, next_sequence_length=1, **self._kwargs)
            self._are_inputs_known = ours is not None and _are_equal(ours, inputs)
        assert inputs is not None
        self._inputs = inputs
        if self._replay is not None and (logits := self._replay(self._new_in(inputs))) is not None:
            self._cache.advance(1)
            return logits
        return self._call(inputs)

    def _call(self, inputs: Inputs) -> Tensor:
        earlier, self._observed, self._replay = self._observed, None, None
        with replay.tracing() as trace:
            logits = self._noted(self._model(**inputs, return_dict=True))
        if self._may_replay and self._are_inputs_known and self._is_one_frame():
            self._observed = replay.Observed(trace, self._new_in(inputs), logits)
            self._replay = earlier and replay.replay_of(earlier, self._observed)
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
        return tensors | {f"mask {name}": mask for name, mask in masks.items()}

    def _following(self, inputs: Inputs, tokens: Tensor) -> Inputs | None:
        """One new token, which sees itself and all that the last one saw."""
        given = inputs.get(self._mask)
        masks = _by_layer_type(given)
        if not self._are_inputs_known and not all(map(_is_row_of_booleans, masks.values())):
            return None
        masks = {name: self._extended(mask) for name, mask in masks.items()}
        new = {self._ids: tokens, self._mask: masks if type(given) is dict else masks[""]}
        if self._positions in inputs:
            new[self._positions] = inputs[self._positions] + 1
        return inputs | new

    def _extended(self, mask: Tensor) -> Tensor:
        if added := self._cache.capacity - mask.shape[-1]:
            self._observed = self._replay = None  # the cache has new tensors
        mask = torch.nn.functional.pad(mask, (0, added)) if added else mask.clone()
        mask[..., self._length] = True
        return mask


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
