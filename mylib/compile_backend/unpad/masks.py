"""Reading the masks by which a call ignores tokens: those of pooling and of attention."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from mylib.compile_backend import dynamo_nodes
from mylib.compile_backend.dynamo_nodes import example, name_of
from mylib.compile_backend.split import nodes
from mylib.compile_backend.unpad import axes
from mylib.compile_backend.unpad.axes import Axes, Key, argument, is_tensor, shape_of, value_of
from mylib.compile_backend.unpad.conditions import Condition, Index, Mask, Picked, Visible, Weighted

READ_FOR_THEIR_TYPE = ("expand_as", "type_as")
_COSTLY = ("linear", "mm", "conv", "einsum", "attention")  # parts of names
_COPIES = ("expand", "expand_as", "contiguous")
_MASK_BESIDE = {("mul", 0): 1, ("mul", 1): 0, ("masked_fill", 0): 1, ("where", 1): 0}
"""For a call and the position of its hidden states, that of the mask."""


class Use(NamedTuple):
    """An argument of which the call needs only some tokens."""

    call: fx.Node
    key: Key
    axes: Axes
    condition: Condition


class Masks:
    def __init__(self, graph: fx.Graph) -> None:
        self._cheap: set[fx.Node] = set()
        """What can be computed once more before the graph runs."""
        for node in graph.nodes:
            is_given = node.op == "placeholder" or nodes.is_size(node)
            if is_given or (_is_light(node) and self._cheap.issuperset(values_read(node))):
                self._cheap.add(node)

    def of_pooling(self, node: fx.Node) -> Iterator[Use]:
        """For a call that reads hidden states of the shape [batch, length, features]."""
        args: Any = node.args[:2] if dynamo_nodes.is_pytorchs(node) else ()
        for key, x in enumerate(args):
            is_state = is_tensor(x) and x not in self._cheap and value_of(x).ndim == 3
            if is_state and (condition := self._pooling(node, key)):
                yield Use(node, key, _axes(x, -3, -2), condition)

    def _pooling(self, node: fx.Node, key: int) -> Condition | None:
        name, args = name_of(node), node.args
        shape = shape_of(args[key])  # type: ignore[arg-type]
        if key == 0 and (index := _index_of_token(node)) is not None:
            return Index(index)
        if key == 0 and name in ("getitem", "gather"):
            picked = Picked(node, shape[-1])
            is_by_tensors = any(map(is_tensor, picked.sources())) and type(shape[-1]) is int
            is_small = math.prod(shape_of(node)) in (shape[0] * shape[2], shape[0])
            fits = is_by_tensors and is_small and self._cheap.issuperset(picked.sources())
            return picked if fits else None
        place = (
            _MASK_BESIDE.get((name, key)) if (name, node.op) != ("where", "call_method") else None
        )
        mask: Any = None if place is None or len(args) < 2 else args[place]
        if not is_tensor(mask) or mask not in self._cheap or shape_of(node) != shape:
            return None
        # A cast keeps a zero, so it can only spare more tokens than are marked.
        mask = _before(mask, *_COPIES, *(axes.CASTS if name == "mul" else ()))
        is_by_token = shape_of(mask)[-1:] == (1,) or name != "mul"
        fits = is_by_token and shape_of(mask)[:-1] == shape[:-1]
        return Weighted(mask, name == "masked_fill") if fits else None

    def of_attention(self, node: fx.Node) -> Iterator[Use]:
        """For SDPA, or the product of a softmax with values. Tensors have four axes."""
        if name_of(node) == axes.ATTENTION:
            mask = argument(node, 3, "attn_mask")
            if mask is None or mask not in self._cheap or len(node.args) < 3:
                return
            is_boolean = value_of(mask).dtype == torch.bool
            masks = [Mask(_before(mask, *_COPIES), -math.inf, False)] if is_boolean else []
            masks = masks or self._terms(mask)
            places = [(node, 1, -2), (node, 2, -2)]
        elif found := self._before_softmax(node.all_input_nodes[0]):
            masks, places = found[1], [(found[0], 1, -1), (node, 1, -2)]
        else:
            return
        shapes = [shape_of(x) for x in (node, *(call.args[key] for call, key, _ in places))]  # type: ignore[arg-type]
        if masks and all(len(shape) == 4 and shape[0] == shapes[0][0] for shape in shapes):
            for call, key, length in places:
                yield Use(call, key, _axes(call.args[key], -4, length), Visible(tuple(masks)))

    def _before_softmax(self, node: fx.Node) -> tuple[fx.Node, list[Mask]] | None:
        """The product of queries and keys, and its masks. Nothing else may read the scores."""
        while name_of(node) in axes.CASTS or axes.hands_back(node):
            node = node.all_input_nodes[0]
        if name_of(node) != "softmax" or argument(node, 1, "dim") not in (-1, 3):
            return None
        masks: list[Mask] = []
        shape, is_scaled = shape_of(node), False
        while len(_readers(node := self._scores_in(node))) == 1 and shape_of(node) == shape:
            name = axes.WRITES.get(name_of(node), name_of(node))
            if not dynamo_nodes.is_pytorchs(node) or not example(node).is_floating_point():
                return None
            if name == "matmul":
                return (node, masks) if len(node.args) == 2 else None
            if sum(x not in self._cheap for x in values_read(node)) != 1:
                return None
            scores = self._scores_in(node)
            if name in ("mul", "tanh") or (name in ("div", "truediv") and node.args[0] is scores):
                is_scaled = True  # which could undo a mask before it
            elif (own := self._masks_of(name, node, scores)) and not is_scaled:
                masks[:0] = own
            elif name not in axes.CASTS and not axes.hands_back(node):
                return None
        return None

    def _scores_in(self, node: fx.Node) -> fx.Node:
        return min(values_read(node), key=self._cheap.__contains__)

    def _masks_of(self, name: str, node: fx.Node, scores: fx.Node) -> list[Mask]:
        if node.kwargs:
            return []
        match name, node.args:
            case "add", (left, right) if is_tensor(other := right if left is scores else left):
                return self._terms(other) if other is not scores else []  # type: ignore[arg-type]
            case "masked_fill", (first, fx.Node() as mask, int() | float() as fill) if (
                first is scores
            ):
                return [Mask(_before(mask, *_COPIES), float(fill))]
        return []

    def _terms(self, mask: fx.Node) -> list[Mask]:
        """A sum of a mask and a bias is as large as the scores, and its terms are not."""
        mask = _before(mask, *_COPIES)
        terms: Any = mask.args if name_of(mask) == "add" and not mask.kwargs else ()
        if terms and all(is_tensor(x) and example(x).dtype == example(mask).dtype for x in terms):
            return [term for x in terms for term in self._terms(x)]
        return [Mask(mask)]


def values_read(node: fx.Node) -> list[fx.Node]:
    return node.all_input_nodes[: 1 if name_of(node) in READ_FOR_THEIR_TYPE else None]


def _is_light(node: fx.Node) -> bool:
    name = name_of(node)
    is_costly = name == "matmul" or any(word in name for word in _COSTLY)
    if is_costly or not dynamo_nodes.is_pytorchs(node) or dynamo_nodes.has_subclass(node):
        return False
    return axes.hands_back(node) or not (axes.is_random(node) or "empty" in name)


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if not nodes.is_size(user) and node in values_read(user)]


def _before(node: fx.Node, *names: str) -> fx.Node:
    while name_of(node) in names:
        node = node.all_input_nodes[0]
    return node


def _axes(node: Any, batch: int, length: int) -> Axes:
    return Axes(None if shape_of(node)[batch] == 1 else batch, length)


def _index_of_token(node: fx.Node) -> int | None:
    if name_of(node) == "select":
        index = argument(node, 2, "index")
        return index if argument(node, 1, "dim") in (1, -2) and type(index) is int else None
    items = axes.spelled_index(node) if name_of(node) == "getitem" else None
    match [item for item in items or () if item is not None][1:2]:
        case [int(index)]:
            return index
        case [slice(start=None | 0, stop=1, step=None)]:
            return 0
        case [slice(start=-1, stop=None, step=None)]:
            return -1
    return None
