"""Sites: matches as sets of FX nodes, and whether it is legal to replace those with one call."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any

import networkx as nx
import torch
from torch import Tensor, fx

from mylib.compile_backend import guards, torch_private
from mylib.compile_backend.form.normalize import COPIES, VIEWS, NormalForm, op_name, reads_values
from mylib.compile_backend.form.terms import Term
from mylib.compile_backend.match import operands, views
from mylib.compile_backend.match.search import Match
from mylib.registry.declare.op import FusedOp
from mylib.registry.definition import library_calls
from mylib.registry.lists import gathered, spread
from mylib.registry.schema.numbers import Varying, present
from mylib.registry.schema.signature import Arguments, bind, map_tensors, tensors_in

_SPOKEN = dict.fromkeys(("mm", "addmm", "bmm", "baddbmm", "int_mm"), "matrix product") | {
    "sdpa": "attention",
    "convert_element_type": "cast",
}


@dataclass(frozen=True, eq=False)
class Site:
    op: FusedOp
    outputs: tuple[fx.Node, ...]
    recipes: Arguments
    """For each parameter a node, a step, a list of those, or a plain value."""
    work: frozenset[fx.Node]
    """The nodes that the call makes needless. Not among them: views of operands, and constants."""
    size: float = 0
    views: dict[int, list[Any]] = field(default_factory=dict)
    """For outputs that the graph holds only as another view: each op on the way, with its list."""
    direct: bool = False
    """Whether the user called the op by name."""
    inside: frozenset[fx.Node] = frozenset()
    """All nodes between the operands and the outputs."""
    numbers: Arguments = field(default_factory=dict)
    """For each float parameter that changes from call to call, the steps that give its value."""
    match: Match | None = None
    extent: int = 0
    """How many nodes inside compute something, if only a mask."""

    @property
    def yields(self) -> bool:
        return self.match is not None and self.match.yields

    @functools.cached_property
    def gives_way(self) -> bool:
        return self.yields and not self.op.has_basic_steps(self.recipes)

    def reads(self) -> list[fx.Node]:
        """The nodes that the operands are computed from, once for each time that one is read."""
        return operands.nodes_in(list(self.recipes.values()))

    def origin(self) -> fx.Node:
        """The node whose source line, module and checkpoint the call takes over."""
        return max((x for x in self.work if "stack_trace" in x.meta), default=max(self.outputs))

    def nodes_needed(self) -> list[fx.Node]:
        """What the call is computed from."""
        return operands.nodes_in(
            [*self.recipes.values(), *self.views.values(), *self.numbers.values()]
        )


def direct_call(op: FusedOp, node: fx.Node) -> Site:
    recipes = gathered(spread(bind(op.spec, node.args, node.kwargs)))  # with lists, never tuples
    return Site(op, (node,), recipes, frozenset([node]), direct=True)


def approximated(site: Site, name: str) -> Site | None:
    if name not in site.op.approximations:
        return None
    with torch_private.fake_mode_of(site.work), torch.no_grad(), guards.no_guards():
        fakes = {key: operands.fake_value(recipe) for key, recipe in site.recipes.items()}
        if not torch_private.has_hints(tensors_in(fakes)):
            return None
        hinted = map_tensors(torch_private.at_hint, fakes)
        call = site.op.approximations[name](site.recipes, hinted, site.direct)
    return call and replace(site, op=call[0], recipes=call[1])


def locate(match: Match, form: NormalForm, with_backward: bool = False) -> Site | None:
    """None if the graph does not hold the match's operands as values."""
    ways = list(map(_way_to_a_node, match.outputs))
    outputs = tuple(way[-1].node for way in ways if way[-1].node is not None)
    if not 0 < len(set(outputs)) == len(match.outputs) <= match.op.spec.outputs:
        return None
    given = spread(match.arguments)
    boundary = [x for x in given.values() if isinstance(x, Term)]
    for term in boundary:
        boundary += [source for source in operands.derived_from(term) if source not in boundary]
    walk = _walk_to_single_entries if with_backward else _walk
    reached, inside = walk(outputs, set(boundary), form)
    entries = {term: min(nodes) for term, nodes in reached.items()}
    recipes = {name: present(x) for name, x in given.items()}
    for name, term in given.items():
        if isinstance(term, Term):
            recipes[name] = operands.recipe_for(term, entries, form)
            if recipes[name] is None:
                return None
    work = _work(inside, form)
    work -= _shared_positions(inside) if match.yields else set()
    if not work.issuperset(outputs):
        return None
    size: float = sum(not is_view(node) for node in work)
    size -= 0.5 * sum(map(operands.is_inside_addmm, boundary))
    numbers = {
        p.name: operands.number_recipe(match.arguments[p.name])
        for p in match.op.spec.parameters
        if p.kind == "float" and isinstance(match.arguments[p.name], Varying)
    }
    steps = {
        index: [operands.undoing(*pair, form) for pair in itertools.pairwise(way)]
        for index, way in enumerate(ways)
        if len(way) > 1
    }
    return Site(
        match.op,
        outputs,
        gathered(recipes),
        frozenset(work),
        size,
        steps,
        inside=frozenset(inside),
        numbers=numbers,
        match=match,
        extent=sum(not is_view(x) and form.term_of[x].op != "cast" for x in inside),
    )


def _way_to_a_node(output: Term) -> list[Term]:
    """The output, what it is a view of, and so on to a value that the graph has."""
    way = [output]
    while way[-1].node is None:
        if way[-1].source is None and way[-1].op not in ("permute", "reshape"):
            break
        way.append(way[-1].source or way[-1].args[0])
    return way


def _walk(
    outputs: tuple[fx.Node, ...],
    boundary: set[Term],
    form: NormalForm,
    past: Container[fx.Node] = (),
) -> tuple[dict[Term, set[fx.Node]], set[fx.Node]]:
    """The nodes at which the operands enter, and the nodes between those and the outputs."""
    entries: dict[Term, set[fx.Node]] = {}
    inside: set[fx.Node] = set()
    waiting = list(outputs)
    while waiting:
        node = waiting.pop()
        term = form.term_of.get(node)
        if term is None or node in inside:
            continue
        if term in boundary and op_name(node) not in COPIES and node not in past:
            entries.setdefault(term, set()).add(node)
        else:
            inside.add(node)
            waiting += node.all_input_nodes
    return entries, inside


def _walk_to_single_entries(
    outputs: tuple[fx.Node, ...], boundary: set[Term], form: NormalForm
) -> tuple[dict[Term, set[fx.Node]], set[fx.Node]]:
    """Where the graph makes one view or cast twice, each gets a part of the gradient.

    The op has only the sum of those, so the site must reach back to where they meet.
    """
    past: set[fx.Node] = set()
    while True:
        entries, inside = _walk(outputs, boundary, form, past)
        passed = len(past)
        for term, nodes in ((term, nodes) for term, nodes in entries.items() if len(nodes) > 1):
            if term.op in operands.REPEATABLE:
                past |= nodes
                boundary = boundary.union(term.operands)
            else:
                past |= {node for node in nodes if term.node in views.back_to_base(node)[1:]}
        if len(past) == passed:
            return entries, inside


def _work(inside: set[fx.Node], form: NormalForm) -> set[fx.Node]:
    work: set[fx.Node] = set()
    varying: set[fx.Node] = set()
    for node in sorted(inside):
        sources = [source for source in node.all_input_nodes if source in form.term_of]
        # What comes from constants and masks alone is cheap, and often shared between layers.
        if any(s in varying or (s not in inside and not _is_mask(s)) for s in sources):
            varying.add(node)
            cheap = is_view(node) or form.term_of[node].op == "cast"
            if not cheap or not work.isdisjoint(sources):
                work.add(node)
    return work


def _shared_positions(inside: set[fx.Node]) -> set[fx.Node]:
    """What steps compute again from positions, although others read it: a mask of all layers."""
    counted: set[fx.Node] = set()
    multiplied: set[fx.Node] = set()
    for node in sorted(inside):
        if is_matmul(node) or not multiplied.isdisjoint(node.all_input_nodes):
            multiplied.add(node)
        elif op_name(node) == "prims::iota" or not counted.isdisjoint(node.all_input_nodes):
            counted.add(node)
    shared = [x for x in counted if any(reads_values(y) and y not in inside for y in x.users)]
    for node in shared:
        shared += [x for x in node.all_input_nodes if x in inside and x not in shared]
    return set(shared)


def is_matmul(node: fx.Node) -> bool:
    """Inductor hands these to a library, and generates loops for everything else."""
    return library_calls.is_matmul(op_name(node))


def is_view(node: fx.Node) -> bool:
    return op_name(node.all_input_nodes[0] if op_name(node) == "getitem" else node) in VIEWS


def _is_mask(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.dtype == torch.bool


def mutations(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if torch_private.mutates(node)]


def why_illegal(site: Site, writes: list[fx.Node], is_forward: bool) -> str | None:
    for node in sorted(site.work.difference(site.outputs)):
        users = [user for user in node.users if user not in site.work and reads_values(user)]
        if is_forward and any(map(_only_returns, users)):
            return f"the result of its {_spoken(node)} is returned, or kept for the backward pass"
        if any(map(_only_returns, users)):
            advice = site.match.if_returned if site.match else ""
            return f"the result of its {_spoken(node)} is also returned. {advice}".strip(". ")
        if users:
            return f"the result of its {_spoken(node)} is also used elsewhere"
    if bisect.bisect(writes, min(site.work)) != bisect.bisect(writes, max(site.work)):
        return "a tensor is changed in place midway"
    return None


def _spoken(node: fx.Node) -> str:
    """What a user would call the step that gave this value."""
    while node.all_input_nodes and (op_name(node) == "getitem" or is_view(node)):
        node = node.all_input_nodes[0]
    name = op_name(node).removeprefix("prims::").removeprefix("native_").lstrip("_")
    return _SPOKEN.get(name, name)


def _only_returns(node: fx.Node) -> bool:
    return node.op == "output" or (op_name(node) in VIEWS and all(map(_only_returns, node.users)))


def early_users(
    outputs: tuple[fx.Node, ...], last: fx.Node, work: frozenset[fx.Node]
) -> list[fx.Node]:
    """The nodes up to `last` that depend on an output. They must move behind the call."""
    window = nx.DiGraph()
    window.add_nodes_from(outputs)
    node = min(outputs)
    while node <= last:
        window.add_edges_from((source, node) for source in node.all_input_nodes)
        node = node.next
    return sorted(set().union(*(nx.descendants(window, output) for output in outputs)) - work)
