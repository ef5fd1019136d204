"""Presenting a part of Dynamo's graph to AOTAutograd as if Dynamo had made it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch import config as functorch_config
from torch._guards import TracingContext
from torch._inductor import config as inductor_config

WHOLE = "mylib_whole_graph"
_WHOLE_GRAPH_SETTINGS = (
    *("triton.cudagraphs", "freezing", "cpp_wrapper", "fx_wrapper"),
    *("pre_grad_custom_pass", "joint_custom_pre_pass", "joint_custom_post_pass"),
    *("post_grad_custom_pre_pass", "post_grad_custom_post_pass", "custom_partitioner_fn"),
)


def is_dynamos_whole_graph(module: fx.GraphModule) -> bool:
    """And not a bucket of DDP's, or the graph of a direct caller."""
    try:
        return (
            WHOLE in module.meta or module.graph is InstructionTranslator.current_tx().output.graph
        )
    except AttributeError:  # called outside Dynamo
        return False


def setting_that_needs_whole_graphs(config: dict[str, Any]) -> str | None:
    if functorch_config.bundled_autograd_cache:  # as under `aot_compile`, which stores one function
        return "bundled_autograd_cache"
    if functorch_config.activation_memory_budget != 1:  # a cut would save its tensor in any case
        return "activation_memory_budget"
    settings = {name: getattr(inductor_config, name) for name in _WHOLE_GRAPH_SETTINGS} | config
    return next((name for name in _WHOLE_GRAPH_SETTINGS if settings[name]), None)


def part_of(whole: Any, part: Any) -> fx.GraphModule:
    part.meta["dynamo_compile_id"] = whole.meta["dynamo_compile_id"]
    part._param_name_to_source = {}
    return part


def copy_input(source: Any, target: Any) -> None:
    """With no `source`, the input is a tensor from an earlier part."""
    target._dynamo_source = source and source._dynamo_source
    if source is not None:
        target.meta, target.type = dict(source.meta), source.type


def is_static_input(placeholder: fx.Node) -> bool:
    """Such as a parameter, which costs nothing to save for the backward pass."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def empty_fake(shape: Sequence[Any], like: Any, mode: Any = None, dtype: Any = None) -> Tensor:
    """A contiguous fake tensor, by default in the fake mode of `like`."""
    with mode or like.fake_mode, enable_python_dispatcher(), torch.inference_mode(False):
        empty = torch.empty(tuple(shape), dtype=dtype or like.dtype, device=like.device)
        return empty.requires_grad_(like.requires_grad)


def as_backend_input(example: Tensor) -> Tensor:
    """Dynamo gives the backend another fake mode than that of its own values."""
    return empty_fake(example.shape, example, TracingContext.get().fake_mode)
