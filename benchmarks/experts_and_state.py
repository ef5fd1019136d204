"""Random models of 4 layers, 512 features and 20,000 words, with experts or with state."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks.case import Case
from benchmarks.models import Positional
from benchmarks.training import Loss, step

_SIZES = {"num_hidden_layers": 4, "hidden_size": 512, "vocab_size": 20_000, "eos_token_id": 2}
_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 8}
_SETTINGS: dict[str, dict[str, Any]] = {
    "olmoe": _HEADS | {"intermediate_size": 256, "num_experts": 64, "num_experts_per_tok": 8},
    "mamba2": {"num_heads": 16, "head_dim": 64, "n_groups": 1, "state_size": 128},
    "qwen3_5_text": _HEADS
    | {"intermediate_size": 1024, "head_dim": 64}
    | {"linear_num_key_heads": 4, "linear_num_value_heads": 8},
}


def _model(kind: str) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(kind, **_SIZES, **_SETTINGS[kind])
    return transformers.AutoModelForCausalLM.from_config(config)


def _weights_for_a_token(model: Any) -> int:
    """Of its products. A token meets only its own experts."""
    dense = sum(m.weight.numel() for m in model.modules() if isinstance(m, nn.Linear))
    stacks = [p for name, p in model.named_parameters() if ".experts." in name]
    return dense + sum(p[0].numel() * model.config.num_experts_per_tok for p in stacks)


def forward(kind: str, length: int) -> Case:
    model, tokens = _model(kind), torch.randint(_SIZES["vocab_size"], (1, length))
    weights = _weights_for_a_token(model)
    limit = {"weight_bytes": 4 * weights} if length == 1 else {"flops": 2 * weights * length}
    function = Positional(model, {"input_ids": tokens, "use_cache": False}).eval()
    return Case(function, (tokens,), counts_memory=True, **limit)


def training(kind: str, length: int) -> Case:
    model, tokens = _model(kind), torch.randint(_SIZES["vocab_size"], (1, length))
    flops, driver = 6 * _weights_for_a_token(model) * length, partial(step, [*model.parameters()])
    return Case(Loss(model).train(), (tokens,), flops, driver=driver, trains=True)


CASES: dict[str, Callable[[], Case]] = {
    "olmoe": partial(forward, "olmoe", 256),
    "olmoe-one-token": partial(forward, "olmoe", 1),
    "olmoe-step": partial(training, "olmoe", 256),
    "mamba2": partial(forward, "mamba2", 512),
    "gated-delta": partial(forward, "qwen3_5_text", 512),
}
