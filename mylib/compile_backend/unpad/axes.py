"""Which calls of Dynamo's graph treat each token by itself, and where their operands have it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, fx

from mylib.compile_backend import dynamo_nodes, torch_private
from mylib.compile_backend.dynamo_nodes import example, name_of
from mylib.compile_backend.split import nodes

Key: TypeAlias = int | str
"""The position or the keyword of an argument."""
Origins: TypeAlias = list[int | None]
"""For each axis of a result, the operand's axis, counted from the end. None if indices mix."""

ATTENTION = "scaled_dot_product_attention"
RESHAPES = frozenset(
    {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"}
)
WRITES = {
    **dict.fromkeys(("iadd", "add_"), "add"),
    **dict.fromkeys(("isub", "sub_"), "sub"),
    **dict.fromkeys(("imul", "mul_"), "mul"),
    **dict.fromkeys(("itruediv", "div_"), "div"),
    "masked_fill_": "masked_fill",
}
"""Each with the method that gives a new tensor."""
CASTS = frozenset({"to", "float", "half", "bfloat16", "bool", "type_as"})
_ELEMENTWISE = CASTS | {*WRITES, "masked_fill", "gelu", "silu", "and_", "or_", "invert"}
_BY_OVERLOAD = ("max", "min")  # elementwise only with two tensors


class Axes(NamedTuple):
    """Where a tensor has its tokens, counted from the end. A batch of one has no axis."""

    batch: int | None
    length: int

    @property
    def present(self) -> tuple[int, ...]:
        return tuple(axis for axis in self if axis is not None)

    def sizes(self, shape: tuple[Any, ...]) -> tuple[Any, Any]:
        """An axis that the tensor lacks is broadcast."""
        batch, length = (1 if a is None or -a > len(shape) else shape[a] for a in self)
        return batch, length


def value_of(node: fx.Node) -> Tensor:
    """The pieces of a split are alike on the axes that matter."""
    value = example(node)
    return value if isinstance(value, Tensor) else value[0]


def shape_of(node: fx.Node) -> tuple[Any, ...]:
    return tuple(map(torch_private.expression, value_of(node).shape))


def arguments(node: fx.Node) -> dict[Key, Any]:
    return {**dict(enumerate(node.args)), **node.kwargs}  # type: ignore[dict-item]


def argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def is_tensor(value: Any) -> bool:
    return isinstance(value, fx.Node) and isinstance(example(value), Tensor)


def tensors_in(value: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(value, found.append)
    return [node for node in found if torch_private.tensors_within(example(node))]


def is_view(node: fx.Node) -> bool:
    """For a call with `operand_axes`. Whether a reshape copies makes no difference here."""
    return hands_back(node) or name_of(node) in _VIEWS


def writes(node: fx.Node) -> bool:
    """To its first argument. `0 += x` has the same name."""
    return name_of(node) in WRITES and is_tensor(node.args[0])


def hands_back(node: fx.Node) -> bool:
    """As a needless cast does, or dropout in eval mode."""
    if name_of(node) == "dropout":
        return not (argument(node, 2, "training", True) and argument(node, 1, "p", 0.5))
    is_same = bool(node.args) and is_tensor(node.args[0]) and example(node.args[0]) is example(node)  # type: ignore[arg-type]
    return is_same and name_of(node) not in WRITES


def reads_other_tokens(node: fx.Node) -> bool:
    """Attention's products. Each query is by itself, but needs the keys of its own sequence."""
    is_batched = name_of(node) == "matmul" and value_of(node.all_input_nodes[-1]).ndim > 2
    return is_batched or name_of(node) == ATTENTION


def operand_axes(node: fx.Node, axes: Axes) -> dict[Key, Axes] | None:
    """The arguments of which a token reads only its own part, if its result has it on `axes`."""
    # A quantised weight may scale its input by the largest value of all tokens.
    if not dynamo_nodes.is_pytorchs(node) or not node.args or dynamo_nodes.has_subclass(node):
        return None
    if reads_other_tokens(node) and axes.length != -2:
        return None
    found: dict[Key, Axes] = {}
    for key, origins in _origins(node).items():
        batch, length = (None if axis is None else origins[axis] for axis in axes)
        if length is None or (batch is None) != (axes.batch is None):
            return None
        found[key] = Axes(batch, length)
    return found or None


def _origins(node: fx.Node) -> dict[Key, Origins]:
    name, rank = name_of(node), value_of(node).ndim
    if hands_back(node) or name in CASTS:
        return {0: _all_but(rank)}
    if name == ATTENTION:
        return dict.fromkeys((0, 3, "attn_mask"), _all_but(rank, -1))
    if rule := _VIEWS.get(name) or _ALONG_AN_AXIS.get(name):
        origins = rule(node, rank)
        return {0: origins} if origins else {}
    is_elementwise = name in _ELEMENTWISE or nodes.is_elementwise(node)
    if is_elementwise and name not in (*_BY_OVERLOAD, "prelu") and not is_random(node):
        return dict.fromkeys(arguments(node), _all_but(rank)) if is_tensor(node) else {}
    return {}


def is_random(node: fx.Node) -> bool:
    packet: Any = getattr(torch.ops.aten, name_of(node), None)
    overloads: Any = getattr(packet, "overloads", list)()
    return any(torch.Tag.nondeterministic_seeded in getattr(packet, x).tags for x in overloads)


# The rules. Each gives the origins in the first argument.

Rule: TypeAlias = Callable[[fx.Node, int], Origins | None]


def _source(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0]


def _all_but(rank: int, *mixed: int) -> Origins:
    return [None if {axis, axis + rank} & {*mixed} else axis for axis in range(-rank, 0)]


def _dims(value: Any) -> list[int] | None:
    dims = list(value) if isinstance(value, list | tuple) else [value]
    return dims if dims and all(type(dim) is int for dim in dims) else None


def _along(position: int, default: int | None = None) -> Rule:
    """For a call that mixes the indices of its `dim`, and may drop that axis."""

    def rule(node: fx.Node, rank: int) -> Origins | None:
        first = tensors_in(node.args[0])
        dims = _dims(argument(node, position, "dim", node.kwargs.get("axis", default)))
        if dims is None or len(ranks := {value_of(x).ndim for x in first}) != 1:
            return None
        origins = _all_but(ranks.pop(), *dims)
        kept: Origins = (
            origins if len(origins) == rank else [axis for axis in origins if axis is not None]
        )
        return kept if len(kept) == rank else None

    return rule


def _normalised(node: fx.Node, rank: int) -> Origins | None:
    shape = argument(node, 1, "normalized_shape")
    return _all_but(rank, *range(-len(shape), 0)) if isinstance(shape, list | tuple) else None


def _product(node: fx.Node, rank: int) -> Origins | None:
    is_matrix = len(node.args) > 1 and value_of(node.args[1]).ndim >= 2  # type: ignore[arg-type]
    bias = argument(node, 2, "bias")
    has_plain_bias = bias is None or value_of(bias).ndim <= 1
    is_plain = is_matrix and has_plain_bias and value_of(_source(node)).ndim == rank
    return _all_but(rank, -1) if is_plain else None


def _reshaped(node: fx.Node, rank: int) -> Origins | None:
    if value_of(node).dtype != value_of(_source(node)).dtype:
        return None
    old, new = shape_of(_source(node)), shape_of(node)
    places = {(math.prod(old[:axis]), old[axis]): axis for axis in range(-len(old), 0)}
    return [places.get((math.prod(new[:axis]), new[axis])) for axis in range(-rank, 0)]


def _expanded(node: fx.Node, rank: int) -> Origins:
    old, new = shape_of(_source(node)), shape_of(node)
    return [a if -a <= len(old) and old[a] == new[a] else None for a in range(-rank, 0)]


def _transposed(node: fx.Node, rank: int) -> Origins | None:
    given = [argument(node, 1, "dim0"), argument(node, 2, "dim1")]
    if (dims := [-1, -2] if name_of(node) == "mT" else _dims(given)) is None:
        return None
    origins = _all_but(rank)
    origins[dims[0]], origins[dims[1]] = origins[dims[1]], origins[dims[0]]
    return origins


def _permuted(node: fx.Node, rank: int) -> Origins | None:
    dims = _dims(node.args[1:] if len(node.args) > 2 else argument(node, 1, "dims"))
    return [dim % rank - rank for dim in dims] if dims else None


def _indexed(node: fx.Node, rank: int) -> Origins | None:
    if not is_tensor(_source(node)):  # a piece of a split
        return _all_but(rank)
    if (index := spelled_index(node)) is None:
        return None
    axes = iter(range(-value_of(_source(node)).ndim, 0))
    origins: Origins = []
    for item in index:
        axis = None if item is None else next(axes)
        if type(item) is not int:
            origins.append(axis if item == slice(None) else None)
    return origins


def spelled_index(node: fx.Node) -> list[Any] | None:
    """An item for each axis, if all are slices, numbers or None."""
    index: list[Any] = list(x if isinstance(x := node.args[1], tuple) else (x,))
    if node.target is not operator.getitem or not all(
        item is None or item is ... or type(item) in (int, slice) for item in index
    ):
        return None
    at = index.index(...) if ... in index else len(index)
    rest = value_of(_source(node)).ndim - sum(x is not None and x is not ... for x in index)
    return [*index[:at], *[slice(None)] * rest, *index[at + 1 :]]


_VIEWS: dict[str, Rule] = {
    **dict.fromkeys(RESHAPES, _reshaped),
    **dict.fromkeys(("transpose", "mT"), _transposed),
    **dict.fromkeys(("split", "chunk"), _along(2, 0)),
    **dict.fromkeys(("unbind", "select", "narrow"), _along(1, 0)),
    "expand": _expanded,
    "permute": _permuted,
    "getitem": _indexed,
}
_ALONG_AN_AXIS: dict[str, Rule] = {
    **dict.fromkeys(("linear", "matmul"), _product),
    **dict.fromkeys(("layer_norm", "rms_norm"), _normalised),
    **dict.fromkeys(("mean", "sum", "var", "amax", "softmax", "log_softmax"), _along(1)),
    "cat": _along(1, 0),
    "glu": _along(1, -1),
    "normalize": _along(2, 1),
}
