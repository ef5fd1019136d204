"""Where the last bit of a value matters.

A comparison, a rounding or an index turns a difference of one ulp into another result, wherever two
values tie. So the elementwise work before one must give eager's bits. A sum need not: its order is
free, and so the search ends there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from mylib.compile_backend import torch_private
from mylib.registry.definition import library_calls

_COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
_ROUNDINGS = frozenset({"round", "floor", "ceil", "trunc", "frac"})
_CASTS = frozenset({"convert_element_type", "_to_copy"})
_OTHER_JUMPS = frozenset(
    {
        *("sign", "sgn", "signbit", "copysign", "heaviside", "remainder", "fmod", "floor_divide"),
        *("logical_not", "logical_and", "logical_or", "logical_xor", "any", "all", "nonzero"),
        *("argmax", "argmin", "topk", "sort", "kthvalue", "median", "mode", "cummax", "cummin"),
        *("bucketize", "searchsorted", "histc", "isin", "_unique2", "unique_consecutive"),
    }
)
# These decompose into comparisons, but both sides of the tie give one value.
_CONTINUOUS = frozenset(
    {"leaky_relu", "_prelu_kernel", "elu", "celu", "softplus", "softshrink", "_safe_softmax"}
)
_EXTREMES = frozenset({"amax", "amin"})
REDUCTIONS = frozenset({"sum", "mean", "var", "var_mean", "cumsum", "avg_pool2d"})


def name_of(target: Any) -> str:
    return (torch_private.qualified_name(target) or "").rpartition(":")[2]


def is_sum(node: fx.Node) -> bool:
    name = (torch_private.qualified_name(node.target) or "").removeprefix("aten::")
    is_attention = name.startswith("_scaled_dot_product")
    return is_attention or library_calls.is_matmul(name) or name_of(node.target) in REDUCTIONS


def is_discontinuous(target: Any, args: Sequence[Any], kwargs: Any, result: Any) -> bool:
    """Whether this call can jump where a float argument changes by one ulp."""
    name, floats = name_of(target), [x for x in args if _is_float(x)]
    if not floats:
        return False
    if name in _COMPARISONS:  # but not the tests for NaN and infinity
        return args[0] is not args[1] and not (isinstance(args[1], float) and math.isinf(args[1]))
    if name in _CASTS:
        return not result.is_floating_point() or result.element_size() == 1
    if name == "div":
        return kwargs.get("rounding_mode") is not None
    if name == "view":
        return result.dtype != args[0].dtype
    gives_indices = name in ("max", "min") and not isinstance(result, Tensor)
    return gives_indices or name in _ROUNDINGS or name in _OTHER_JUMPS


def jumps(node: fx.Node) -> bool:
    """Whether the node is discontinuous, and is no part of a function that is not."""
    if node.op != "call_function" or "val" not in node.meta:
        return False
    source = name_of(node.meta.get("original_aten"))
    if source in _CONTINUOUS or source.endswith("_backward") or _gives_only_values(node):
        return False
    args = fx.map_arg(node.args, lambda x: x.meta.get("val"))
    return is_discontinuous(node.target, args, node.kwargs, node.meta["val"])


def before_ties(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose floats reach a comparison, a rounding or an index, with no sum between.

    A quantiser that scales a row by its own maximum does not count. It expects noise in its input,
    and all of a quantised model's activations lead to one.
    """
    scaled = _scaled_by_extremes(graph)

    def is_tie(node: fx.Node) -> bool:
        quantises = node in scaled and name_of(node.target) in _ROUNDINGS | _CASTS
        return not quantises and jumps(node)

    return _before(graph, is_tie)


def before_results(graph: fx.Graph) -> set[fx.Node]:
    """Likewise for the graph's results, which the caller may compare."""
    return _before(graph, lambda node: node.op == "output")


def _before(graph: fx.Graph, is_end: Callable[[fx.Node], bool]) -> set[fx.Node]:
    found: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if (node in found and not is_sum(node)) or is_end(node):
            found.update(filter(_holds_floats, node.all_input_nodes))
    return found


def _scaled_by_extremes(graph: fx.Graph) -> set[fx.Node]:
    """What follows, before any sum, from a product or a quotient with a maximum or a minimum."""
    from_extremes: set[fx.Node] = set()
    scaled: set[fx.Node] = set()
    for node in graph.nodes:
        name, sources = name_of(node.target), node.all_input_nodes
        if name in _EXTREMES or not (from_extremes.isdisjoint(sources) or is_sum(node)):
            from_extremes.add(node)
            if name in ("mul", "div") or not scaled.isdisjoint(sources):
                scaled.add(node)
    return scaled


def _gives_only_values(node: fx.Node) -> bool:
    """As `x.max(-1).values` does."""
    has_indices = name_of(node.target) in ("max", "min") and len(node.args) > 1
    return has_indices and all(user.args[1:] == (0,) or not user.users for user in node.users)


def _holds_floats(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return any(map(_is_float, value)) if isinstance(value, list | tuple) else _is_float(value)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
