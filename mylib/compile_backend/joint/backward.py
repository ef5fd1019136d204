"""The nodes with which autograd differentiates a site.

Autograd adds up a tensor's gradient from all its readers, so some sums hold terms of other nodes
beside the site's. Views of an operand may serve other readers too. Those are linear, so the site's
share of a gradient is what they give with the other terms left out.
"""

from __future__ import annotations

import functools
import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.form.normalize import op_name, reads_values
from mylib.compile_backend.form.shapes import shape_of
from mylib.compile_backend.joint.graph import JointGraph, holds_floats
from mylib.compile_backend.match import operands
from mylib.compile_backend.match.sites import Site, early_users, is_view

Terms: TypeAlias = tuple[fx.Node, ...]
"""A gradient, as the nodes that add up to it."""

_WITHOUT_DERIVATIVE_NODES = ("add", "sub", "convert_element_type", "copy")


class Sum(NamedTuple):
    own: Terms
    others: Terms


class Routing(NamedTuple):
    """What the op is to make of the gradients that reach the site, by their place in `incoming`."""

    outputs: tuple[int | None, ...]
    """For each output, its gradient."""
    included: tuple[int | None, ...]
    """For each open sum, the one of its other terms that the op's gradients include.

    An addition in a site hands its gradient on with no node, so that looks like another's term.
    """


@dataclass(frozen=True)
class Wiring:
    """How the op's backward takes the place of autograd's nodes."""

    routing: Routing
    operands: tuple[tuple[int, ...], ...]
    """For each outgoing gradient, the places in `Site.reads` whose gradients add up to it."""


class Backward:
    def __init__(self, site: Site, joint: JointGraph) -> None:
        self.site, self.joint = site, joint
        self.steps: list[fx.Node] = []
        """The gradients that the site has a share in, in the graph's order."""
        self.sums: dict[fx.Node, Sum] = {}
        """Those of them that autograd accumulates."""
        self.partial_sums: set[fx.Node] = set()
        self.replaced, self._shared = self._derivatives()
        """The steps that are the site's alone."""
        self._follow_gradients()
        self.open_sums = [x for x in self.sums if x not in self.replaced and self.sums[x].others]
        """The sums whose other terms may well stay where they are."""
        within = {*self.steps, *self.partial_sums}
        self.outgoing = [x for x in self.steps if not within.issuperset(joint.readers(x))]
        self._needed = list(dict.fromkeys(self._read_by_replaced()))

    # Finding the nodes

    def _derivatives(self) -> tuple[set[fx.Node], set[fx.Node]]:
        """Of the calls that only the site needs, and of the views that it shares."""
        site, joint = self.site, self.joint
        alone = set(site.work)
        for node in sorted(site.inside - site.work, reverse=True):
            if all(user in alone for user in node.users if reads_values(user)):
                alone.add(node)
        own: set[fx.Node] = set()
        shared: set[fx.Node] = set()
        for call in {joint.call_of[node] for node in site.inside if node in joint.call_of}:
            if not site.work.isdisjoint(call.forward) or alone.issuperset(call.forward):
                own.update(call.backward)
            elif site.inside.issuperset(call.forward):
                shared.update(call.backward)
        own &= joint.gradients
        return own | self._without_a_call(own), shared & joint.gradients

    def _without_a_call(self, own: set[fx.Node]) -> set[fx.Node]:
        """The derivatives of replayed views and of products with a dynamic float name no call."""
        site, joint = self.site, self.joint
        has_floats = any(map(_is_unnumbered, site.work))
        replayed = filter(torch_private.is_replayed_view, site.inside)
        undone = {(permutes, after, before) for permutes, before, after in map(_change, replayed)}

        def belongs(node: fx.Node) -> bool:
            if self._is_sum(node):
                return node < max(own)
            if _is_unnumbered(node):
                return has_floats
            if not undone:
                return False
            is_inner = node in joint.orphans and node < max(own)
            return is_inner or (is_view(node) and _change(node) in undone)

        found = {node for node in _reached(own, joint.readers, belongs) if not self._is_sum(node)}
        if any(map(_is_unnumbered, site.outputs)):
            found |= _reached(own, joint.sources, _is_unnumbered)
        return found

    def _follow_gradients(self) -> None:
        waiting = sorted(self.replaced)
        reached: set[fx.Node] = set()
        while waiting:
            if (node := heapq.heappop(waiting)) in reached:
                continue
            if self._is_free_sum(node):
                terms = self._terms(node)
                own = tuple(x for x in terms if x in reached)
                self.sums[node] = Sum(own, tuple(x for x in terms if x not in reached))
            elif node in self._shared and not reached.issuperset(self.joint.sources(node)):
                continue
            reached.add(node)
            self.steps.append(node)
            for user in self.joint.readers(node):
                if user in self._shared:
                    heapq.heappush(waiting, user)
                elif node not in self.sums and self._is_free_sum(user) and not _doubles(user):
                    heapq.heappush(waiting, self._whole_sum(user))
        for node in reversed(self.steps):
            if node in self.replaced:
                self.replaced |= reached.intersection(self.inputs_of(node))

    def inputs_of(self, step: fx.Node) -> Collection[fx.Node]:
        """The gradients that it reads. Of a sum, the site's own."""
        return self.sums[step].own if step in self.sums else self.joint.sources(step)

    def _is_sum(self, node: fx.Node) -> bool:
        if node.target is not torch.ops.aten.add.Tensor or not torch_private.is_accumulation(node):
            return False
        values = [x.meta["val"] for x in _addends(node) if x in self.joint.gradients]
        kinds = {(shape_of(x), x.dtype) for x in values}
        return len(values) == 2 and len(kinds) == 1 and not node.kwargs

    def _is_free_sum(self, node: fx.Node) -> bool:
        return self._is_sum(node) and node not in self.replaced

    def _is_partial_sum(self, node: fx.Node) -> bool:
        readers = self.joint.readers(node)
        is_read_once = len(readers) == 1 and not _doubles(readers[0])
        return self._is_free_sum(node) and is_read_once and self._is_free_sum(readers[0])

    def _whole_sum(self, node: fx.Node) -> fx.Node:
        while self._is_partial_sum(node):
            (node,) = self.joint.readers(node)
        return node

    def _terms(self, whole: fx.Node) -> list[fx.Node]:
        terms, waiting = [], _addends(whole)
        while waiting:
            if self._is_partial_sum(node := waiting.pop()):
                self.partial_sums.add(node)
                waiting += _addends(node)
            else:
                terms.append(node)
        return sorted(terms)

    def _read_by_replaced(self) -> Iterator[Terms]:
        for step in self.steps:
            if step not in self.sums:
                yield from ((x,) for x in self.joint.sources(step) if x not in self.steps)
            elif step in self.replaced and self.sums[step].others:
                yield self.sums[step].others

    # What it reads

    @functools.cached_property
    def incoming(self) -> list[Terms]:
        """The gradients that its nodes need, then those that may belong to a further output."""
        further = [self.sums[x].others for x in self.open_sums if len(self.site.outputs) > 1]
        return list(dict.fromkeys([*self._needed, *filter(self._comes_first, further)]))

    def _comes_first(self, terms: Terms) -> bool:
        return set(terms).isdisjoint(self.nodes_before(max(terms)))

    def nodes_before(self, last: fx.Node) -> list[fx.Node]:
        """Its own steps and all that depends on them, up to `last`."""
        own = tuple(self.steps)
        return sorted(x for x in {*own, *early_users(own, last, frozenset())} if x <= last)

    @functools.cached_property
    def helpers(self) -> list[fx.Node]:
        """What its steps need and the forward pass does not, such as a transposed operand."""

        def is_helper(node: fx.Node) -> bool:
            is_number = torch_private.is_symbolic(node.meta.get("val"))
            return not (is_number or node in self.joint.gradients or node in self.joint.copy_of)

        return sorted(_reached(self.steps, lambda node: node.all_input_nodes, is_helper))

    def forward_values(self) -> list[fx.Node]:
        """Those that it reads, in the copy."""
        read = (x for node in (*self.helpers, *self.steps) for x in node.all_input_nodes)
        return [self.joint.copy_of[x] for x in read if x in self.joint.copy_of]

    def structure(self, place: Callable[[fx.Node], object]) -> object:
        """Equal for equal layers, if `place` names the forward values alike."""
        numbers: dict[fx.Node, int] = {}

        def name(node: fx.Node) -> Any:
            if node in self.joint.copy_of:
                return place(self.joint.copy_of[node])
            if torch_private.is_symbolic(node.meta["val"]):
                return node.meta["val"]
            return numbers.setdefault(node, len(numbers)), node in self.replaced

        calls: Any = [
            (x, tuple(self.sums[x]) if x in self.sums else (x.target, x.args, x.kwargs))
            for x in (*self.helpers, *self.steps)
        ]
        trained = list(map(self.may_get_gradient, self.site.reads()))
        return fx.map_arg((calls, self.incoming, self.outgoing), name), trained

    def routings(self) -> list[Routing]:
        """Those that fit by size, the ones that leave the least to Inductor first."""
        sizes = [_elements(terms[0]) for terms in self.incoming]
        for_outputs = [
            [None, *(index for index, size in enumerate(sizes) if size == _elements(output))]
            for output in self.site.outputs
        ]
        for_sums = [
            [None, *(i for i, terms in enumerate(self.incoming) if Counter(terms) <= others)]
            for others in (Counter(self.sums[node].others) for node in self.open_sums)
        ]
        found = [
            Routing(outputs, included)
            for outputs in itertools.product(*for_outputs)
            for included in itertools.product(*for_sums)
            if {*outputs, None} == {*range(len(self._needed)), *included, None}
        ]
        return sorted(found, key=lambda x: (x.included.count(None), -x.outputs.count(None)))

    def may_get_gradient(self, operand: fx.Node) -> bool:
        """Only the wiring tells for sure."""
        fits = holds_floats(operand) and _elements(operand) in map(_elements, self.outgoing)
        return fits and operand in self.joint.trained

    def needs_grad(self) -> list[bool]:
        """For each of the op's parameters."""
        read = map(operands.nodes_in, self.site.recipes.values())
        return [any(map(self.may_get_gradient, nodes)) for nodes in read]

    # Whether it can be replaced

    def why_irreplaceable(self) -> str | None:
        if not all(map(self._comes_first, self._needed)):
            return "a hook or a write changes a gradient inside it"
        if not self.routings():
            return "a gradient enters it elsewhere than at its outputs"
        known = {"aten", "prims", *map(_namespace, self.site.work)}
        for node in (*self.helpers, *self.steps):
            if node.is_impure() or (op_name(node) != "getitem" and _namespace(node) not in known):
                return f"its backward pass calls {node.target}"
        return None

    def is_cut(self, wiring: Wiring) -> bool:
        """Whether `detach` or `no_grad` stops a gradient that the op would pass on.

        Samples show most cuts, but not one of a clamp that they never reach.
        """
        site, places = self.site, {index for each in wiring.operands for index in each}
        trained = {node for index, node in enumerate(site.reads()) if index in places}
        frozen = {node for index, node in enumerate(site.reads()) if index not in places}

        def is_followed(node: fx.Node) -> bool:
            # A detached maximum before a softmax has no gradient to lose, as samples show.
            return (
                node in site.inside and holds_floats(node) and op_name(node) not in ("amax", "max")
            )

        later = _reached(trained, lambda x: x.users, is_followed) & site.work
        calls = {node: self.joint.call_of.get(node) for node in later}
        differentiated = {node for node, call in calls.items() if call and call.backward}
        inner = _reached(differentiated | (trained - frozen), lambda x: x.users, is_followed)
        return not all(map(self._passes_gradient, inner))

    def _passes_gradient(self, node: fx.Node) -> bool:
        if _is_unnumbered(node) or is_view(node):
            return not torch_private.is_detach(node)
        call = self.joint.call_of.get(node)
        return call is not None and bool(
            call.backward or op_name(node) in _WITHOUT_DERIVATIVE_NODES
        )


def _reached(
    start: Iterable[fx.Node],
    neighbours: Callable[[fx.Node], Iterable[fx.Node]],
    admits: Callable[[fx.Node], bool],
) -> set[fx.Node]:
    """The admitted nodes to which such nodes lead from the start."""
    found: set[fx.Node] = set()
    waiting = list(start)
    while waiting:
        new = {x for x in neighbours(waiting.pop()) if x not in found and admits(x)}
        found |= new
        waiting += new
    return found


def _addends(total: fx.Node) -> list[fx.Node]:
    return [arg for arg in total.args if isinstance(arg, fx.Node)]


def _doubles(total: fx.Node) -> bool:
    return len(total.all_input_nodes) == 1


def _change(view: fx.Node) -> tuple[bool, object, object]:
    """Whether it permutes, and from which shapes to which."""
    values = (torch_private.tensors_within(x.meta["val"]) for x in (view.all_input_nodes[0], view))
    before, after = (tuple(map(shape_of, tensors)) for tensors in values)
    return op_name(view) == "permute", before, after


def _is_unnumbered(node: fx.Node) -> bool:
    return node.op == "call_function" and torch_private.sequence_number(node) is None


def _elements(node: fx.Node) -> int | None:
    value = node.meta["val"]
    return torch_private.hint(value.numel()) if isinstance(value, torch.Tensor) else None


def _namespace(node: fx.Node) -> str | None:
    name = torch_private.qualified_name(node.target)
    return name and name.partition("::")[0]
