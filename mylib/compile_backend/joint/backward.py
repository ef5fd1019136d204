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
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.form.normalize import op_name
from mylib.compile_backend.joint import derivatives, sums
from mylib.compile_backend.joint.graph import JointGraph, holds_floats, reachable
from mylib.compile_backend.match import operands
from mylib.compile_backend.match.sites import Site, early_users

Terms: TypeAlias = tuple[fx.Node, ...]
"""A gradient, as the nodes that add up to it."""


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

    def places(self) -> list[int]:
        return sorted({place for each in self.operands for place in each})


class Backward:
    def __init__(self, site: Site, joint: JointGraph) -> None:
        self.site, self.joint = site, joint
        self.steps: list[fx.Node] = []
        """The gradients that the site has a share in, in the graph's order."""
        self.sums: dict[fx.Node, Sum] = {}
        """Those of them that autograd accumulates."""
        self.partial_sums: set[fx.Node] = set()
        self.replaced, shared = derivatives.of_site(site, joint)
        """The steps that are the site's alone."""
        self._follow_gradients(shared)
        self.open_sums = [x for x in self.sums if x not in self.replaced and self.sums[x].others]
        """The sums whose other terms may well stay where they are."""
        within = {*self.steps, *self.partial_sums}
        self.outgoing = [x for x in self.steps if not within.issuperset(joint.readers(x))]
        self._needed = list(dict.fromkeys(self._read_by_replaced()))

    def _follow_gradients(self, shared: set[fx.Node]) -> None:
        joint, waiting = self.joint, sorted(self.replaced)
        reached: set[fx.Node] = set()
        while waiting:
            if (node := heapq.heappop(waiting)) in reached:
                continue
            later = [user for user in joint.readers(node) if user in shared]
            if sums.is_sum(node, joint):
                terms, partial = sums.taken_apart(node, joint)
                own = tuple(x for x in terms if x in reached)
                self.sums[node] = Sum(own, tuple(x for x in terms if x not in reached))
                self.partial_sums.update(partial)
            else:  # past a sum, the next ones would lead down the whole residual stream
                later += sums.sums_with(node, joint)
            reached.add(node)
            self.steps.append(node)
            for user in later:
                heapq.heappush(waiting, user)
        for node in reversed(self.steps):
            if node in self.replaced:
                read = self.sums[node].own if node in self.sums else joint.sources(node)
                self.replaced |= reached.intersection(read)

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

        return sorted(reachable(self.steps, lambda node: node.all_input_nodes, is_helper))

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
        return derivatives.is_cut(self.site, self.joint, wiring.places())


def _elements(node: fx.Node) -> int | None:
    value = node.meta["val"]
    return torch_private.hint(value.numel()) if isinstance(value, torch.Tensor) else None


def _namespace(node: fx.Node) -> str | None:
    name = torch_private.qualified_name(node.target)
    return name and name.partition("::")[0]
