"""Inputs of a tensor subclass with its own `__torch_function__`, which our ops must not meet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx, nn

from mylib.compile_backend import torch_private


def are_active(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """A weight's override, as bitsandbytes has one, gives its type to no result."""
    is_traced = torch_private.has_traced_overrides()
    return not all(
        isinstance(value, nn.Parameter) and (is_traced or _is_unwrapped(node))
        for node, value in _overriding(module, inputs)
    )


def switched_off(
    run: Callable[..., Any], module: fx.GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    """Where the graph only unwraps them. Where it has traced one, Dynamo does this itself."""
    if not _overriding(module, inputs) or are_active(module, inputs):
        return run
    return torch_private.without_overrides(run)


def _overriding(module: fx.GraphModule, inputs: Sequence[Any]) -> list[tuple[fx.Node, Any]]:
    pairs = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    return [(node, value) for node, value in pairs if torch_private.overrides_functions(value)]


def _is_unwrapped(node: fx.Node) -> bool:
    """Dynamo spells `_make_subclass(Tensor, weight)` so, which diffusers' GGUF weights call."""
    return all((user.op, user.target) == ("call_method", "detach") for user in node.users)
