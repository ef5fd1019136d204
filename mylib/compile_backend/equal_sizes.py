"""Sizes that have symbols of their own, although any valid call makes them equal.

A matcher would take them for different sizes. One guard for each pair gives both one symbol.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import sympy
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_bool

from mylib.compile_backend import dynamo_nodes, guards, torch_private
from mylib.compile_backend.dynamo_nodes import example


def unify(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if dynamo_nodes.name_of(node) == "scaled_dot_product_attention":
            _unify_keys_and_values(node)
    inputs = map(example, graph.find_nodes(op="placeholder"))
    _unify_factors(size for x in inputs if isinstance(x, Tensor) for size in x.shape)


def _unify_keys_and_values(attention: fx.Node) -> None:
    """torch does not compare their lengths while it traces."""
    named = dict(zip(("query", "key", "value"), attention.args, strict=False)) | attention.kwargs
    key, value = (example(named[name]) for name in ("key", "value"))  # type: ignore[arg-type]
    if key.is_nested:
        return
    lengths = key.shape[-2], value.shape[-2]
    hints = torch_private.hint(lengths)
    if all(map(guards.is_dynamic, lengths)) and hints[0] is not None and hints[0] == hints[1]:
        guard_bool(lengths[0] == lengths[1])


def _unify_factors(sizes: Iterable[Any]) -> None:
    """Where `a * b == c * d` is guarded, guards `a == c` and `b == d` if those hold now.

    Flattened logits and labels give such a guard. `sizes` are those of the inputs, whose order
    pairs the factors.
    """
    hints = {symbol: n for size in sizes for symbol, n in guards.symbols_in(size).items()}
    if not hints or not (env := torch_private.shape_environment()):
        return
    for equation in [x.expr for x in env.guards if isinstance(x.expr, sympy.Eq)]:
        sides = [sympy.Mul.make_args(env.replace(side)) for side in equation.args]
        if len(sides[0]) == len(sides[1]) > 1 and {*sides[0], *sides[1]} <= hints.keys():
            pairs = list(zip(*(sorted(side, key=[*hints].index) for side in sides), strict=True))
            if all(hints[a] == hints[b] for a, b in pairs):
                for a, b in pairs:
                    env.evaluate_expr(sympy.Eq(a, b))
