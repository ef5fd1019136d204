"""Carrying a rewrite of the shadow over to Dynamo's graph.

A site need not start or end where one of Dynamo's nodes does. The views and casts in between are
copied from the shadow. No other node is ever replaced by its trace.
"""

from __future__ import annotations

import bisect
import functools
import operator
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx

from mylib.compile_backend import dynamo_nodes, torch_private
from mylib.compile_backend.form.normalize import VIEWS, detached, op_name
from mylib.compile_backend.match import operands
from mylib.compile_backend.match.sites import Site
from mylib.compile_backend.rewrite.layouts import in_layout
from mylib.compile_backend.rewrite.rewriter import REMARK, Rewriter
from mylib.compile_backend.select.selector import Choice
from mylib.compile_backend.training.exposure import Exposure
from mylib.compile_backend.training.shadow import Shadow, opaque
from mylib.registry.definition.kernel import Kernel
from mylib.registry.lists import gathered, spread

aten = torch.ops.aten

_CHEAP = VIEWS | {"detached", "getitem", "convert_element_type", "bitwise_not", "logical_not"}
_WITH_GRADIENT = {
    "convert_element_type": aten._to_copy.default,
    "detached": aten.detach.default,
    "view": aten.reshape.default,
    "_unsafe_view": aten.reshape.default,
}


class Lifter(Rewriter):
    """Inserts the op itself, so that autograd finds its backward. Kernels are chosen after that."""

    def __init__(self, shadow: Shadow, checkpointed: bool) -> None:
        super().__init__(shadow.graph)
        self.exposure = Exposure(shadow, self.form, checkpointed)
        self._shadow = shadow
        self._ends: dict[fx.Node, fx.Node] = {}
        """Dynamo's nodes that get a new value, and ours that held the old one."""
        self._covered: set[fx.Node] = set()
        self._replaced: dict[fx.Node, fx.Node] = {}
        """For each new result, the node whose place it took."""
        self._successors: dict[fx.Node, fx.Node] = {}
        """For each of Dynamo's nodes that has got its new value, the node that holds it."""
        self._remarks: dict[Any, str] = {}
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
        if all(shadow.origin[y] in shadow.dead_ends for y in site.outputs):
            return "its gradient ends at a view that was made without gradients"
        last = max(site.work)
        if _any_between(shadow.writes, min(site.inside), last):
            return "a tensor may be changed in place midway"
        if _any_between(shadow.switches, min(site.work), last):
            return "gradients are switched on or off midway"
        if reason := self._why_not_hoistable(site):
            return reason
        passed_by = site.inside.difference(site.outputs)
        if any(user.target is opaque for node in passed_by for user in node.users):
            return "an inner value goes to a call that may watch its gradient"
        needed = site.nodes_needed()
        ends = [shadow.value[shadow.origin[node]] for node in site.outputs]
        if not all(isinstance(end, fx.Node) for end in ends) or not all(
            self._is_cheap(node, site, node in ends) for node in needed + ends
        ):
            return "it covers only a part of one call"
        if self.exposure.is_unguarded(site):
            return "it saves a tensor whose changes `.data` or an unsafe view hides from autograd"
        return None

    def _why_not_hoistable(self, site: Site) -> str | None:
        """An op with several outputs runs at the first, and its inputs move before that."""
        shadow, node = self._shadow, min(site.outputs)
        state = shadow.autocast[shadow.origin[node]]
        while (node := node.next) <= max(site.outputs):
            if node in shadow.origin and shadow.autocast[shadow.origin[node]] != state:
                return "autocast is switched on or off between its outputs"
            if torch_private.is_random(node) or (node.target is opaque and not _is_number(node)):
                return "a step with side effects lies between its outputs"
        return None

    def needs_gradient(self, node: fx.Node) -> bool:
        if _is_number(node) or node.target is detached:
            return False
        if (holder := self._shadow.holder.get(node)) is not None:
            return dynamo_nodes.needs_gradient(holder)
        if (old := self._replaced.get(node)) is not None:
            return self.needs_gradient(old)
        is_float = getattr(node.meta["val"], "is_floating_point", lambda: True)()
        return is_float and any(map(self.needs_gradient, node.all_input_nodes))

    def needs_grad(self, site: Site) -> list[bool]:
        """For each of the op's parameters."""
        return [any(map(self.needs_gradient, operands.nodes_in(x))) for x in site.recipes.values()]

    def _is_cheap(self, node: fx.Node, site: Site, anew: bool = False) -> bool:
        """Whether views and casts give this value from those that Dynamo's graph will have."""
        if node in site.outputs or (node in self._shadow.holder and not anew):
            return True
        if node not in self._shadow.origin:  # an earlier site's result
            return True
        if self._follows_from_symbols(node):
            return True
        is_seed = op_name(node) == "rand" and site.inside.issuperset(node.users)
        cheap = is_seed or op_name(node) in _CHEAP or torch_private.is_symbolic(node.meta["val"])
        return cheap and all(self._is_cheap(source, site) for source in node.all_input_nodes)

    def target(self, site: Site, kernel: Kernel) -> Any:
        return site.op.registration.overload

    def replace(self, site: Site, choice: Choice) -> None:
        shadow = self._shadow
        self._covered |= {shadow.origin[node] for node in site.work}
        self._ends |= {shadow.origin[y]: shadow.value[shadow.origin[y]] for y in site.outputs}
        super().replace(site, choice)
        self._replaced |= {self.current(old): old for old in site.outputs}

    def _call(self, site: Site, choice: Choice, call: Any) -> list[fx.Node]:
        shields = self.exposure.shields(site)
        recipes = {
            name: operands.Step(shields[name], (recipe,)) if name in shields else recipe
            for name, recipe in spread(site.recipes).items()
        }
        results = super()._call(
            replace(site, recipes=gathered(recipes)), replace(choice, deferred=False), call
        )
        if choice.remark:
            is_piece = results[0].target is operator.getitem
            self._remarks[results[0].args[0] if is_piece else results[0]] = choice.remark
        return [call(shields[i], y) if i in shields else y for i, y in enumerate(results)]

    def close(self) -> None:
        for old, value in sorted(self._ends.items()):
            del self._lifted[value]
            for source in self._sources(value):
                _hoist(source, old)
            with dynamo_nodes.inserting_without_autocast(old, self._shadow.autocast[old]):
                # A trace has no gradients, and so may pick a kernel with another layout than eager.
                lifted, call = self._lift(value, old), functools.partial(dynamo_nodes.call_for, old)
                new = in_layout(dynamo_nodes.example(old), value.meta["val"], lifted, call)
            if new is not lifted:
                dynamo_nodes.set_example(new, dynamo_nodes.example(old))
            old.replace_all_uses_with(new)
            self._successors[old] = new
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
        return torch_private.size_node(size, self._symbols, lambda f, *x: graph.call_function(f, x))

    def _sources(self, node: fx.Node) -> list[fx.Node]:
        """Dynamo's nodes from which this value follows."""
        node = self.current(node)
        if self._follows_from_symbols(node):
            return []
        if node in self._lifted:
            return [self._held(node)]
        return [found for source in node.all_input_nodes for found in self._sources(source)]

    def _lift(self, node: fx.Node, place: fx.Node) -> fx.Node:
        node = self.current(node)
        if self._follows_from_symbols(node):
            return self._size(torch_private.expression(node.meta["val"]), place.graph)
        if node in self._lifted:
            return self._held(node)

        if op_name(node) == "rand" and place is not (origin := self._shadow.origin[node]):
            with place.graph.inserting_before(origin):  # draws keep their order
                return self._lift(node, origin)

        target: Any = _WITH_GRADIENT.get(op_name(node), node.target)
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: self._lift(x, place))
        if op_name(node) == "convert_element_type":
            args, kwargs = args[:1], {"dtype": args[1]}
        new = self._lifted[node] = dynamo_nodes.call_for(place, target, *args, **kwargs)
        if node in self._remarks:
            new.meta["custom"] = new.meta.get("custom", {}) | {REMARK: self._remarks[node]}
        dynamo_nodes.set_example(new, node.meta["val"])
        return new

    def _held(self, node: fx.Node) -> fx.Node:
        return self._successors.get(self._lifted[node], self._lifted[node])


def _hoist(node: fx.Node, place: fx.Node) -> None:
    if node > place:
        for source in node.all_input_nodes:
            _hoist(source, place)
        place.prepend(node)


def _is_number(node: fx.Node) -> bool:
    return torch_private.is_symbolic(node.meta["val"])


def _any_between(nodes: list[fx.Node], first: fx.Node, last: fx.Node) -> bool:
    return bisect.bisect_left(nodes, first) != bisect.bisect_right(nodes, last)
