"""Putting a call's steps in its place, where one of Dynamo's nodes holds a whole layer.

A site can then start and end between those steps.
"""

from __future__ import annotations

import contextlib
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from mylib.compile_backend import dynamo_nodes, guards
from mylib.compile_backend.training import fast_paths

aten = torch.ops.aten

_LAYERS: dict[Any, Callable[..., Any]] = {
    F.multi_head_attention_forward: F.multi_head_attention_forward,
    torch._native_multi_head_attention: fast_paths.attention,
    torch._transformer_encoder_layer_fwd: fast_paths.encoder_layer,
}
# A trace has no gradients, and so may see another layout than the real call.
_FOR_ANY_LAYOUT = {aten.view.default: aten.reshape.default}


def unfold_layers(module: fx.GraphModule) -> None:
    graph = module.graph
    if not any(map(_is_layer, graph.nodes)):
        return
    restyled = dynamo_nodes.restyled(graph)
    with dynamo_nodes.fake_mode(graph), dynamo_nodes.restoring_autocast():
        for node in list(graph.nodes):
            if dynamo_nodes.switches_autocast(node):
                dynamo_nodes.replay(node)
            elif _is_layer(node) and _is_plain(node, restyled) and (steps := _steps(node)):
                _replace(node, *steps)
    module.recompile()


def _is_layer(node: fx.Node) -> bool:
    """AOTAutograd unfolds a Python function itself: early enough, but for its dropout."""
    if node.op != "call_function" or (layer := _LAYERS.get(node.target)) is None:
        return False
    if layer is not node.target:
        return not dynamo_nodes.needs_gradient(node)
    given = inspect.signature(layer).bind(*node.args, **node.kwargs).arguments
    return bool(given["dropout_p"] and given.get("training", True))


def _is_plain(node: fx.Node, restyled: set[int]) -> bool:
    has_pieces = not isinstance(dynamo_nodes.example(node), torch.Tensor)
    is_taken_apart = all(user.target is operator.getitem or not has_pieces for user in node.users)
    return is_taken_apart and dynamo_nodes.is_plain(node, restyled)


def _steps(node: fx.Node) -> tuple[fx.Graph, dict[fx.Node, Any]] | None:
    """The layer's graph, and the example value that Dynamo would have given each step."""
    values = list(map(dynamo_nodes.example, node.all_input_nodes))
    # Inductor will meet the same error, if it is one. Dynamo has made the needed guards.
    with contextlib.suppress(Exception), guards.no_guards():
        graph = dynamo_nodes.trace_calls(node, _LAYERS[node.target])
        examples = dict(zip(graph.find_nodes(op="placeholder"), values, strict=True))
        for step in graph.nodes:
            if step.op not in ("placeholder", "output"):
                step.target = _FOR_ANY_LAYOUT.get(step.target, step.target)
                args, kwargs = fx.map_arg((step.args, step.kwargs), examples.__getitem__)
                with dynamo_nodes.as_dynamo_runs(node):
                    examples[step] = step.target(*args, **kwargs)
        return graph, examples
    return None


def _replace(node: fx.Node, steps: fx.Graph, examples: dict[fx.Node, Any]) -> None:
    graph = node.graph
    copies = dict(zip(steps.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
    with graph.inserting_before(node):
        for step in (step for step in steps.nodes if step.op == "call_function"):
            args, kwargs = fx.map_arg((step.args, step.kwargs), copies.__getitem__)
            copies[step] = dynamo_nodes.call_for(node, step.target, *args, **kwargs)
            dynamo_nodes.set_example(copies[step], examples[step])
    results: Any = fx.map_arg(steps.output_node().args[0], copies.__getitem__)
    pieces: list[Any] = [] if isinstance(results, fx.Node) else list(node.users)
    for old in pieces or [node]:
        if (new := results[old.args[1]] if pieces else results) is not None:
            # Later examples share their memory with the old one.
            dynamo_nodes.set_example(new, dynamo_nodes.example(old))
            old.replace_all_uses_with(new)
    for old in (*pieces, node):
        if not old.users:
            graph.erase_node(old)
