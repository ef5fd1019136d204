"""Sizes that have symbols of their own, although any valid call makes them equal.

A matcher would take them for different sizes. One guard for each pair gives both one symbol.
"""

from __future__ import annotations

from torch import Tensor, fx

from mylib.compile_backend import dynamo_nodes, guards
from mylib.compile_backend.dynamo_nodes import example


def unify(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if dynamo_nodes.name_of(node) == "scaled_dot_product_attention":
            _unify_keys_and_values(node)
    inputs = map(example, graph.find_nodes(op="placeholder"))
    guards.unify_factors(size for x in inputs if isinstance(x, Tensor) for size in x.shape)


def _unify_keys_and_values(attention: fx.Node) -> None:
    """torch does not compare their lengths while it traces."""
    named = dict(zip(("query", "key", "value"), attention.args, strict=False)) | attention.kwargs
    key, value = (example(named[name]) for name in ("key", "value"))  # type: ignore[arg-type]
    if not key.is_nested:
        guards.unify(key.shape[-2], value.shape[-2])
