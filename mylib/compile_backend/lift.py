"""Carrying a rewrite of the shadow over to Dynamo's graph.

A site need not start or end where one of Dynamo's nodes does. The views and casts in between are
copied from the shadow. No other node is ever replaced by its trace.
"""

from __future__ import annotations

import bisect
import functools
import operator
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from mylib.compile_backend import dynamo_nodes, operands, torch_private
from mylib.compile_backend.normalize import VIEWS, op_name
from mylib.compile_backend.rewrite import Rewriter
from mylib.compile_backend.shadow import Shadow, opaque
from mylib.compile_backend.sites import Site
from mylib.registry.kernel import Kernel

aten = torch.ops.aten

_CHEAP = VIEWS | {"getitem", "convert_element_type", "bitwise_not", "logical_not"}
_INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")


class Lifter(Rewriter):
    """Inserts the op itself, so that autograd finds its backward. Kernels are chosen after that."""

    def __init__(self, shadow: Shadow) -> None:
        super().__init__(shadow.graph)
        self._shadow = shadow
        self._ends: dict[fx.Node, fx.Node] = {}
        """Dynamo's nodes that get a new value, and ours that held the old one."""
        self._covered: set[fx.Node] = set()
        self._shielded: set[Any] = set()
        """The ops after which a tensor is changed in place."""
        self._lifted = dict(shadow.holder)
        self._symbols = {
            torch_private.expression(value): node
            for node in shadow.value
            if node.op == "placeholder"
            and isinstance(value := dynamo_nodes.example(node), torch.SymInt)
        }

    def why_unsafe(self, site: Site) -> str | None:
        shadow = self._shadow
        origins = [shadow.origin[node] for node in sorted(site.inside)]
        if reason := next(filter(None, map(shadow.unsafe.get, origins)), None):
            return reason
        last = max(site.work)
        if _any_between(shadow.writes, min(site.inside), last):
            return "a tensor may be changed in place midway"
        if _any_between(shadow.grad_switches, min(site.work), last):
            return "gradients are switched on or off midway"
        if len({shadow.autocast[shadow.origin[node]] for node in site.outputs}) > 1:
            return "autocast is switched on or off between its outputs"
        passed_by = site.inside.difference(site.outputs)
        if any(user.target is opaque for node in passed_by for user in node.users):
            return "an inner value goes to a call that may watch its gradient"
        needed = operands.nodes_in([*site.recipes.values(), *site.shapes.values()])
        ends = [shadow.value[shadow.origin[node]] for node in site.outputs]
        if not all(isinstance(end, fx.Node) for end in ends) or not all(
            self._is_cheap(node, site, node in ends) for node in needed + ends
        ):
            return "it covers only a part of one call"
        return None

    def needs_grad(self, site: Site) -> list[bool]:
        """For each of the op's parameters."""

        def flows(node: fx.Node) -> bool:
            if (holder := self._shadow.holder.get(node)) is not None:
                return dynamo_nodes.needs_gradient(holder)
            return (
                any(map(flows, _tensors(node.all_input_nodes))) or node not in self._shadow.origin
            )

        return [any(map(flows, _tensors(operands.nodes_in(x)))) for x in site.recipes.values()]

    def _is_cheap(self, node: fx.Node, site: Site, anew: bool = False) -> bool:
        """Whether views and casts give this value from those that Dynamo's graph will have."""
        if node in site.outputs or (node in self._shadow.holder and not anew):
            return True
        if node not in self._shadow.origin:  # an earlier site's result
            return True
        if self._follows_from_symbols(node):
            return True
        cheap = op_name(node) in _CHEAP or torch_private.is_symbolic(node.meta["val"])
        return cheap and all(self._is_cheap(source, site) for source in node.all_input_nodes)

    def target(self, site: Site, kernel: Kernel) -> Any:
        return site.op.registration.overload

    def replace(self, site: Site, kernel: Kernel) -> None:
        shadow = self._shadow
        changes = [node for node in shadow.writes if node.target is not opaque]
        changed_later = bool(changes) and changes[-1] > max(site.work)
        if changed_later:
            self._shielded.add(self.target(site, kernel))
        self._covered |= {shadow.origin[node] for node in site.work}
        self._ends |= {shadow.origin[y]: shadow.value[shadow.origin[y]] for y in site.outputs}
        super().replace(site, kernel)

    def close(self) -> None:
        self.commit_guards()
        for old, value in sorted(self._ends.items()):
            del self._lifted[value]
            # An op with several outputs runs at the first, and an input may come after that.
            for source in self._sources(value):
                _hoist(source, old)
            with dynamo_nodes.inserting_without_autocast(old, self._shadow.autocast[old]):
                new = self._lift(value, old)
            old.replace_all_uses_with(new)
        for node in sorted(self._covered, reverse=True):
            if not node.users:
                node.graph.erase_node(node)

    def _follows_from_symbols(self, node: fx.Node) -> bool:
        """A size that is read off an inner tensor would keep that tensor's computation alive."""
        if not isinstance(node.meta["val"], torch.SymInt):
            return False
        parts = sympy.preorder_traversal(sympy.sympify(torch_private.expression(node.meta["val"])))
        return all(x.is_Add or x.is_Mul or x.is_Integer or x in self._symbols for x in parts)

    def _size(self, size: Any, graph: fx.Graph) -> Any:
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size in self._symbols:
            return self._symbols[size]
        combine = operator.add if size.is_Add else operator.mul
        parts = [self._size(part, graph) for part in size.args]
        return functools.reduce(lambda *pair: graph.call_function(combine, pair), parts)

    def _sources(self, node: fx.Node) -> list[fx.Node]:
        """Dynamo's nodes from which this value follows."""
        node = self.current(node)
        if self._follows_from_symbols(node):
            return []
        if node in self._lifted:
            return [self._lifted[node]]
        return [found for source in node.all_input_nodes for found in self._sources(source)]

    def _lift(self, node: fx.Node, place: fx.Node) -> fx.Node:
        node = self.current(node)
        if self._follows_from_symbols(node):
            return self._size(torch_private.expression(node.meta["val"]), place.graph)
        if node in self._lifted:
            return self._lifted[node]

        def call(target: Any, args: Any, kwargs: Any) -> fx.Node:
            new = place.graph.call_function(target, tuple(args), dict(kwargs))
            new.meta.update({key: place.meta[key] for key in _INHERITED if key in place.meta})
            return new

        def operand(source: fx.Node) -> fx.Node:
            lifted = self._lift(source, place)
            is_tensor = isinstance(source.meta["val"], Tensor)
            return call(aten.clone.default, [lifted], {}) if shielded and is_tensor else lifted

        # Our backward saves other tensors than eager's did, and autograd refuses one that has
        # changed since. Inductor removes these copies again.
        shielded = node.target in self._shielded
        args, kwargs = fx.map_arg((node.args, node.kwargs), operand)
        if op_name(node) == "convert_element_type":  # which has no gradient
            new = call(aten._to_copy.default, args[:1], {"dtype": args[1]})
        elif op_name(node) in ("view", "_unsafe_view"):
            new = call(aten.reshape.default, args, kwargs)
        else:
            new = call(node.target, args, kwargs)
        makers = [node, *node.all_input_nodes] if op_name(node) == "getitem" else [node]
        if isinstance(node.meta["val"], Tensor) and any(n.target in self._shielded for n in makers):
            new = call(aten.clone.default, [new], {})
        self._lifted[node] = new
        return new


def _hoist(node: fx.Node, place: fx.Node) -> None:
    if node > place:
        for source in node.all_input_nodes:
            _hoist(source, place)
        place.prepend(node)


def _tensors(nodes: list[fx.Node]) -> list[fx.Node]:
    return [node for node in nodes if not torch_private.is_symbolic(node.meta["val"])]


def _any_between(nodes: list[fx.Node], first: fx.Node, last: fx.Node) -> bool:
    return bisect.bisect_left(nodes, first) != bisect.bisect_right(nodes, last)
