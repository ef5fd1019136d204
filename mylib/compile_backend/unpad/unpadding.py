"""Deciding which calls run on fewer tokens, and running the graph that results."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from mylib.compile_backend import dynamo_nodes, guards, torch_private
from mylib.compile_backend.dynamo_nodes import example, name_of
from mylib.compile_backend.split import whole
from mylib.compile_backend.split.dataflow import Dataflow
from mylib.compile_backend.split.symbols import Inexpressible
from mylib.compile_backend.unpad import axes, liveness
from mylib.compile_backend.unpad.conditions import Index
from mylib.compile_backend.unpad.layouts import Layout, OneToken, Packed
from mylib.compile_backend.unpad.rewrite import Rewrite
from mylib.compile_backend.unpad.tokens import FEWEST, Tokens
from mylib.registry.torch_private import is_fake

LEAST_WORK = 1 << 26
"""Multiply-adds of the linear layers. With fewer, finding the tokens costs more than it saves."""
_USUAL_TOKENS = 512  # of a dynamic graph, whose first call may be a small one
_MATMULS = ("linear", "matmul", axes.ATTENTION)

Group = int | tuple[Any, Any]
"""The calls that share a layout: by the index of their one token, or by their batch and length."""


class Unpadding:
    """The rewritten graph has more inputs, among them sizes that Dynamo does not know."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        found = liveness.Liveness(module.graph)
        self._module, self._graph, self._found = module, module.graph, found
        self._inputs = list(inputs)
        self._groups = _groups(found)
        moves = {group: _moved(found, members) for group, members in self._groups.items()}
        self._moves = {group: calls for group, calls in moves.items() if _work(calls) >= LEAST_WORK}
        self._tokens: dict[Group, Tokens] = {}
        self._counts: list[torch_private.OwnSize] = []

    def has_work(self) -> bool:
        is_fit = bool(self._moves) and liveness.is_functional(self._graph)
        return is_fit and not whole.why_by_content(Dataflow(self._graph))

    def prepare(self) -> bool:
        """False if no group of calls is left whose tokens can be found ahead."""
        for group in [group for group in self._moves if not isinstance(group, int)]:
            if tokens := self._finder(self._groups[group]):
                self._tokens[group] = tokens
            else:
                del self._moves[group]
        return bool(self._moves)

    def notes(self) -> list[str]:
        """Before the rewrite."""
        return [
            f"{sum(map(_is_linear, calls))} linear layer(s) "
            + (f"run on token {group} alone." if isinstance(group, int) else "skip the padding.")
            for group, calls in self._moves.items()
        ]

    def rewrite(self) -> tuple[fx.GraphModule, list[Any]]:
        """Gives the module and its example inputs."""
        layouts: dict[fx.Node, Layout] = {}
        for group, calls in self._moves.items():
            layout = OneToken(group) if isinstance(group, int) else self._packed(calls[0])
            layouts |= dict.fromkeys(self._groups[group], layout)
        moved = {node for calls in self._moves.values() for node in calls}
        Rewrite(self._graph, self._found, layouts).run(moved)
        self._graph.lint()
        self._module.recompile()
        return self._module, self._inputs

    def holds_for_any_count(self) -> bool:
        """After the compile. Dynamo could not check a guard on a count, so it forgets them."""
        return not [count for count in self._counts if count.drop_guards()]

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        finders = list(self._tokens.values())

        def run(*inputs: Any) -> Any:
            return compiled(*inputs, *(x for tokens in finders for x in tokens.operands(inputs)))

        return run if finders else compiled

    def _finder(self, members: list[fx.Node]) -> Tokens | None:
        needs = filter(None, map(self._found.needs.get, members))
        conditions = list(dict.fromkeys(x for need in needs for x in need.conditions))
        sizes = _sizes(self._found, members[0])
        try:
            tokens = Tokens(self._graph, sizes, conditions)
        except Inexpressible:
            return None
        if torch_private.expression(sizes[0]) == 1:  # one sequence is seldom padded
            given = list(map(torch_private.hint, self._inputs))
            has_values = not any(is_fake(x) for x in given if isinstance(x, torch.Tensor))
            if not has_values or tokens.live(given).float().mean() > 7 / 8:
                return None
        return tokens

    def _packed(self, member: fx.Node) -> Packed:
        sizes = _sizes(self._found, member)
        usual = max(math.prod(torch_private.hint(sizes)) // 2 | 1, FEWEST)
        count = torch_private.OwnSize(f"tokens{len(self._counts)}", usual, FEWEST)
        self._counts.append(count)
        shapes = [count.value], [count.value], sizes, sizes
        dtypes = *[torch.int64] * 3, torch.bool
        like = axes.value_of(member)
        tensors = (
            torch_private.empty_fake(shape, like, dtype=dtype)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        )
        return Packed(*map(self._input, (count.value, *tensors)))

    def _input(self, value: Any) -> fx.Node:
        with self._graph.inserting_after(self._graph.find_nodes(op="placeholder")[-1]):
            node = self._graph.placeholder(f"live{len(self._inputs)}")
        torch_private.copy_input(None, node)
        dynamo_nodes.set_example(node, value)
        is_size = torch_private.is_symbolic(value)
        self._inputs.append(value if is_size else torch_private.as_backend_input(value))
        return node


def plan(module: fx.GraphModule, inputs: Sequence[Any], config: dict[str, Any]) -> Unpadding | None:
    """If the graph has enough work on tokens that no result depends on. It gets a copy."""
    if whole.why_by_settings(module, config) or torch_private.has_sizes_from_data():
        return None
    if not any(map(_is_linear, module.graph.nodes)) or any(
        map(dynamo_nodes.needs_gradient, module.graph.output_node().all_input_nodes)
    ):
        return None
    if not Unpadding(module, inputs).has_work():
        return None
    unpadding = Unpadding(torch_private.copy_of_whole(module), inputs)
    return unpadding if unpadding.prepare() else None


def _groups(found: liveness.Liveness) -> dict[Group, list[fx.Node]]:
    """The calls that are needed in part, each group in the graph's order."""
    groups: dict[Group, list[fx.Node]] = defaultdict(list)
    for node in sorted(node for node, need in found.needs.items() if need):
        need = found.needs[node]
        assert need is not None
        if (index := liveness.only_index(need)) is not None:
            groups[index].append(node)
        elif not all(isinstance(x, Index) for x in need.conditions):
            groups[need.axes.sizes(axes.shape_of(node))].append(node)
    return groups


def _moved(found: liveness.Liveness, members: list[fx.Node]) -> list[fx.Node]:
    """The matmuls, and what follows them token by token."""
    moved: dict[fx.Node, None] = {}
    for node in (node for node in members if node in found.operands):
        need, given = found.needs[node], axes.arguments(node)
        assert need is not None
        if axes.reads_other_tokens(node):
            is_causal = name_of(node) == axes.ATTENTION and axes.argument(node, 5, "is_causal")
            if liveness.only_index(need) is None or is_causal:
                continue
        operands = axes.tensors_in([given.get(key) for key in found.operands[node]])
        are_packable = all(x in moved or axes.is_tensor(x) for x in operands)
        if are_packable and (name_of(node) in _MATMULS or not moved.keys().isdisjoint(operands)):
            moved[node] = None
    return list(moved)


def _is_linear(node: fx.Node) -> bool:
    return name_of(node) in _MATMULS and axes.is_tensor(node) and not axes.reads_other_tokens(node)


def _work(calls: list[fx.Node]) -> int:
    total = 0
    for node in filter(_is_linear, calls):
        *tokens, features = example(node).shape
        count = math.prod(torch_private.hint(tuple(tokens)))
        count = max(count, _USUAL_TOKENS) if any(map(guards.is_dynamic, tokens)) else count
        depth = example(node.all_input_nodes[0]).shape[-1]
        total += count * math.prod(torch_private.hint((features, depth)))
    return total


def _sizes(found: liveness.Liveness, node: fx.Node) -> tuple[Any, Any]:
    need = found.needs[node]
    assert need is not None
    return need.axes.sizes(tuple(axes.value_of(node).shape))
