"""Which tokens of each tensor a graph's results depend on, found from the results backwards."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from torch import fx

from mylib.compile_backend import dynamo_nodes, torch_private
from mylib.compile_backend.dynamo_nodes import example, name_of, storages
from mylib.compile_backend.split import nodes
from mylib.compile_backend.unpad import axes, masks
from mylib.compile_backend.unpad.axes import Axes, Key, shape_of
from mylib.compile_backend.unpad.conditions import Condition, Index


class Need(NamedTuple):
    """The tokens that meet any of the conditions."""

    axes: Axes
    conditions: tuple[Condition, ...]


class Liveness:
    def __init__(self, graph: fx.Graph) -> None:
        self.needs: dict[fx.Node, Need | None] = {}
        """None for a tensor that is needed whole."""
        self.operands: dict[fx.Node, dict[Key, Axes]] = {}
        """For each call that is needed in part and treats tokens apart, as `operand_axes`."""
        self.masked: dict[tuple[fx.Node, Key], masks.Use] = {}
        self._masks = masks.Masks(graph)
        for node in reversed(graph.nodes):
            if not nodes.is_size(node):
                self._visit(node)

    def _visit(self, node: fx.Node) -> None:
        need = self.needs.get(node)
        own = (need and axes.operand_axes(node, need.axes)) or {}
        if own:
            self.operands[node] = own
            uses = self._masks.of_attention(node) if axes.reads_other_tokens(node) else ()
        else:
            uses = self._masks.of_pooling(node)
        self.masked |= {(use.call, use.key): use for use in uses}
        read = masks.values_read(node)
        for key, value in axes.arguments(node).items():
            for operand in (x for x in axes.tensors_in(value) if x in read):
                if use := self.masked.get((node, key)):
                    self._add(operand, Need(use.axes, (use.condition,)))
                elif need and key in own and _sizes(operand, own[key]) == _sizes(node, need.axes):
                    self._add(operand, need._replace(axes=own[key]))
                else:
                    self._add(operand, None)

    def _add(self, node: fx.Node, need: Need | None) -> None:
        known = self.needs.get(node, need)
        if known and need and known.axes == need.axes and _sizes(node, need.axes)[1] != 1:
            conditions = dict.fromkeys(known.conditions + need.conditions)
            self.needs[node] = Need(need.axes, tuple(conditions))
        else:
            self.needs[node] = None


def only_index(need: Need) -> int | None:
    """If it is for the same one token of each sequence."""
    first, *others = need.conditions
    return first.index if isinstance(first, Index) and not others else None


def _sizes(node: fx.Node, own: Axes) -> tuple[Any, Any]:
    return own.sizes(shape_of(node))


def is_functional(graph: fx.Graph) -> bool:
    """Whether no gradient is needed, and each write is as in `scores += mask`, to a temporary."""
    calls = [node for node in graph.nodes if node.op.startswith("call_")]
    if any(map(dynamo_nodes.needs_gradient, calls)) or dynamo_nodes.restyled(graph):
        return False
    uncounted = (x for x in calls if name_of(x) != "embedding")  # whose write is counted
    if any(
        dynamo_nodes.hides_writes(x.target) or nodes.written_without_a_trace(x) for x in uncounted
    ):
        return False
    plain = Counter(own for x in calls if _writes_to_temporary(x) for own in storages(example(x)))
    values = torch_private.tensors_within(list(map(example, graph.nodes)))
    return all(nodes.count_of_writes(x) == sum(plain[own] for own in storages(x)) for x in values)


def _writes_to_temporary(node: fx.Node) -> bool:
    if not axes.writes(node):
        return False
    target, *others = axes.tensors_in(node.args)
    if len(target.users) > 1 or not dynamo_nodes.is_pytorchs(target):
        return False
    is_new = storages(example(target)).isdisjoint(storages([*map(example, target.all_input_nodes)]))
    is_alike = name_of(node) == "masked_fill_" or all(
        example(x).dtype == example(node).dtype for x in others
    )
    return is_alike and (is_new or _writes_to_temporary(target))
