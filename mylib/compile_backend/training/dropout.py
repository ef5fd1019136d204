"""Giving dropout seeds of its own, so that its mask is a function that a kernel can compute.

This happens in Dynamo's graph, with or without gradients and before any site is chosen. So a mask
depends on neither, and a forward pass that is run again under checkpointing sees the same one.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from mylib.compile_backend import dynamo_nodes, guards, torch_private
from mylib.compile_backend.rewrite.rewriter import spell_out
from mylib.registry.steps import rng

aten = torch.ops.aten

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def _dropout(x: Tensor, rate: float) -> Tensor:
    seeds = torch.rand((*x.shape[:-1], 2), dtype=torch.float32, device=x.device)
    return rng.dropped_in_graph(x, seeds, rate)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    rate: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    """SDPA has no kernel for dropout on the CPU, and takes such steps there too."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    with torch.autocast("cpu", enabled=False):
        query, key, value = (x.to(dtype).float() for x in (query, key, value))
        if mask is not None:
            is_added = mask.dtype != torch.bool
            mask = (mask.to(dtype) if is_added else torch.where(mask, 0.0, -math.inf)).float()
        _, weights = torch._scaled_dot_product_attention_math(
            query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=grouped
        )
        if grouped and value.size(-3) != query.size(-3):
            value = value.repeat_interleave(query.size(-3) // value.size(-3), -3)
        return (_dropout(weights, rate) @ value).to(dtype)


# Composite ops: AOTAutograd traces through them, and its cache accepts them.
_library = torch.library.Library("mylib_runtime", "FRAGMENT")
_library.define("dropout(Tensor x, float rate) -> Tensor")
_library.define(
    "attention_with_dropout(Tensor query, Tensor key, Tensor value, Tensor? mask, float rate, "
    "bool causal, float? scale, bool grouped) -> Tensor"
)
_library.impl("dropout", _dropout, "CompositeImplicitAutograd")
_library.impl("attention_with_dropout", _attention, "CompositeImplicitAutograd")
_ops: Any = torch.ops.mylib_runtime


def _of_dropout(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Any:
    """One seed for each element would cost more than the mask."""
    shape = dynamo_nodes.example(input).shape
    has_rows = len(shape) > 0 and not guards.is_known(shape[-1] == 1)
    fits = training is True and inplace is False and has_rows and _is_rate(p)
    return (_ops.dropout.default, input, p) if fits else None


def _of_aten_dropout(input: Any, p: Any, train: Any) -> Any:
    return _of_dropout(input, p, train)


def _of_sdpa(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> Any:
    """On CUDA, SDPA's own kernels draw their masks in place."""
    settings = dropout_p, is_causal, scale, enable_gqa
    is_plain = not any(isinstance(x, fx.Node) for x in settings) and not (is_causal and attn_mask)
    fits = is_plain and _is_rate(dropout_p) and dynamo_nodes.example(query).is_cpu
    call = _ops.attention_with_dropout.default, query, key, value, attn_mask, *settings
    return call if fits else None


_SEEDED: dict[Any, Any] = {
    F.dropout: _of_dropout,
    **dict.fromkeys((torch.dropout, aten.dropout, aten.dropout.default), _of_aten_dropout),
    F.scaled_dot_product_attention: _of_sdpa,
    aten.scaled_dot_product_attention.default: _of_sdpa,
}


def _is_rate(p: Any) -> bool:
    return isinstance(p, float) and 0 < p < 1


def seed_dropout(module: fx.GraphModule, devices: Collection[str]) -> None:
    """In its checkpointed regions too."""
    graph = module.graph
    calls = {node for node in graph.nodes if node.op == "call_function" and node.target in _SEEDED}
    regions = {node: body for node in graph.nodes if (body := dynamo_nodes.checkpointed(node))}
    if not (calls or regions) or not devices:
        return
    restyled = dynamo_nodes.restyled(graph)
    with dynamo_nodes.fake_mode(graph), dynamo_nodes.restoring_autocast():
        for node in graph.nodes:
            if dynamo_nodes.switches_autocast(node):
                dynamo_nodes.replay(node)
            elif node in regions:
                seed_dropout(regions[node], devices)
            elif node in calls and dynamo_nodes.is_plain(node, restyled):
                _seed(node, devices)
    module.recompile()


def _seed(node: fx.Node, devices: Collection[str]) -> None:
    want = dynamo_nodes.example(node)
    values = torch_private.tensors_within([want, *map(dynamo_nodes.example, node.all_input_nodes)])
    if want.device.type not in devices or any(
        x.dtype not in (*_FLOATS, torch.bool) for x in values
    ):
        return
    # Inductor will meet the same error, if it is one. Dynamo has made the needed guards.
    with contextlib.suppress(Exception), guards.no_guards(), dynamo_nodes.as_dynamo_runs(node):
        if call := _SEEDED[node.target](*node.args, **node.kwargs):
            target, *args = call
            # Without gradients, or a user's hooks would see tensors being saved.
            have = target(*fx.map_arg(args, dynamo_nodes.plain_value))
            if str((have.shape, have.stride(), have.dtype)) == str(
                (want.shape, want.stride(), want.dtype)
            ):
                node.target, node.args, node.kwargs = target, tuple(args), {}


def save_seeds_not_masks(joint: fx.Graph) -> None:
    """The partitioner would save the mask, and under a memory budget draw new seeds."""
    for drawn in joint.find_nodes(op="call_function", target=rng.as_one_node):
        if all(map(_is_own_seed, drawn.args[:2])):
            for node in (drawn, *drawn.users, drawn.args[2]):
                node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
                node.meta.setdefault("ac_graph_id", 0)
    random = joint.find_nodes(op="call_function", target=aten.rand.default)
    seeds = [node for node in random if _gives_seeds(node)]
    for node in seeds:
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    if seeds:
        torch_private.lift_zero_budget(joint)


def _gives_seeds(rand: fx.Node) -> bool:
    """By its shape, since a fused op's backward may be all that reads it."""
    return rand.meta["val"].ndim > 0 and guards.is_known(rand.meta["val"].shape[-1] == 2)


def _is_own_seed(node: Any) -> bool:
    """Any other could be overwritten between the passes."""
    return node.target is aten.slice.Tensor and node.args[0].target is aten.rand.default


def spell_out_draws(graph: fx.Graph) -> None:
    """Those that no kernel has taken join Inductor's loops."""
    for node in graph.find_nodes(op="call_function", target=rng.as_one_node):
        (result,) = spell_out(node, rng.uniform, node.args)
        node.replace_all_uses_with(result)
        graph.erase_node(node)
