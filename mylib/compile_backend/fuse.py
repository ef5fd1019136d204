"""The pass: find every site in a graph, settle overlaps, select, and rewrite."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from dataclasses import replace

from torch import fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.confirm.confirmer import Answers, Confirmer
from mylib.compile_backend.form.normalize import NormalForm, op_name
from mylib.compile_backend.form.terms import Term
from mylib.compile_backend.match import exactness, precedence, search, sites
from mylib.compile_backend.match.near_misses import NearMiss
from mylib.compile_backend.match.sites import Site
from mylib.compile_backend.report.decisions import JOINT, Decision, Stage, Status, source_line
from mylib.compile_backend.rewrite.rewriter import REMARK, Rewriter, frozen_operands
from mylib.compile_backend.select.selector import Choice
from mylib.registry.declare.op import FusedOp
from mylib.registry.definition import library_calls
from mylib.registry.definition.library_calls import LibraryCall
from mylib.registry.definition.op import Definition, Derived
from mylib.registry.dispatch import deferred

_NO_PATTERN = "no op has a pattern for this call, with its arguments and dtypes"


def fuse(
    rewriter: Rewriter,
    stage: Stage,
    ops: list[FusedOp],
    choose: Callable[[Site], Choice],
    on_failure: Callable[[str, Exception], None],
    allowed: Collection[str] = (),
    foresee: Callable[[Collection[Site]], None] = lambda sites: None,
    confirmed: Answers | None = None,
) -> list[Decision]:
    """Rewrites the rewriter's graph. A failure of one op leaves the others their sites.

    `allowed` are the approximations that the ops may make. `foresee` is shown a site of each op
    before the first choice. The parts of one graph share what is `confirmed`.
    """
    graph, form = rewriter.graph, rewriter.form
    found: list[Site] = []
    misses: list[NearMiss] = []
    for op in ops:
        try:
            found += _direct_calls(op, graph)
            if stage == JOINT or op.implementation is op:  # else its full form finds those sites
                found += _matches(op, form, misses, stage)
        except Exception as problem:
            on_failure(f"matching {op.name}", problem)

    log, calls = _Log(stage), _library_calls(form)
    if stage != JOINT:
        _log_deferred_calls(graph, ops, log)
    confirm = Confirmer(rewriter, {} if confirmed is None else confirmed)
    writes = sites.mutations(graph)
    taken: set[fx.Node] = set()
    gone: set[fx.Node] = set()  # taken, and no output
    refused: dict[tuple[FusedOp, frozenset[fx.Node]], str] = {}
    outrun: set[fx.Node] = set()  # where the longest steps lost a race, shorter ones are not timed

    def why_illegal(site: Site) -> str | None:
        return sites.why_illegal(site, writes, stage == "forward")

    exact = []
    for site in found:  # before the ranking, or these would hide the steps that can replace them
        if reason := exactness.why_inexact(site, form):
            refused[site.op, site.work] = reason
        else:
            exact.append(site)
    ordered = precedence.in_order(exact, ops, lambda site: not why_illegal(site))
    foresee(_first_of_each_op(ordered, why_illegal))
    with contextlib.closing(rewriter):
        for site in ordered:
            if not taken.isdisjoint(site.work) or (site.gives_way and site.work <= outrun):
                continue
            if not gone.isdisjoint(site.nodes_needed()):  # it looked through another's last cast
                continue
            reason = why_illegal(site) or rewriter.why_unplaceable(site)
            placed, choice = (
                (site, Choice(None, reason)) if reason else _choice(site, choose, allowed)
            )
            if site.yields and choice.lost:
                outrun |= site.work
            if choice.kernel is not None and not site.direct:
                choice = confirm(site, choice)
            if choice.kernel is None:
                refused[site.op, site.work] = choice.reason
                if choice.inlined and not rewriter.inline(site):
                    refused[site.op, site.work] = "it holds a tensor constant, so it stays a call"
            else:
                rewriter.replace(placed, choice)
                taken |= site.work
                gone |= site.work.difference(site.outputs)
                frozen = "its weight is packed once" if frozen_operands(placed) else ""
                notes = choice.reason, frozen, choice.remark or max(site.work).meta.get(REMARK)
                log.add(site.op, site.work, "fused", "; ".join(filter(None, notes)))

    for (op, work), reason in refused.items():
        log.add(op, work, "declined", reason)
    for miss in sorted(misses, key=lambda miss: miss.differences):
        root, culprit = _node_of(miss.root), _node_of(miss.culprit)
        if root is not None and culprit is not None and root not in taken:
            nodes = frozenset([root, culprit])
            log.add(miss.op, nodes, "nearly matched", miss.reason, miss.differences)
    if stage != JOINT:
        _log_what_is_left(calls, form, ops, log)
    return log.in_graph_order()


def _library_calls(form: NormalForm) -> list[tuple[fx.Node, LibraryCall]]:
    """A softmax is several nodes, of which the last one stands for it."""
    found = []
    for node, term in form.term_of.items():
        call = library_calls.named(op_name(node))
        call = call if call.is_matmul or term.node is not node else library_calls.named(term.op)
        found += [(node, call)] if call.is_matmul or call.why_left else []
    return found


def _log_what_is_left(
    calls: list[tuple[fx.Node, LibraryCall]], form: NormalForm, ops: list[FusedOp], log: _Log
) -> None:
    named = {op.name: op for op in ops}
    for node, call in calls:
        if call.op in named and not log.has(node):
            reason = call.why_left(form.term_of[node]) if call.why_left else _NO_PATTERN
            log.add(named[call.op], frozenset([node]), "declined", reason)


def _log_deferred_calls(graph: fx.Graph, ops: list[FusedOp], log: _Log) -> None:
    for node in graph.find_nodes(op="call_function", target=deferred.overload):
        called = deferred.op_of(str(node.args[1]))
        device = torch_private.device_of(node)
        if (called.owner if isinstance(called, Derived) else called) not in ops:
            continue
        if deferred.can_run_a_kernel(called, device):
            how = "each call chooses its kernel, as a number changes"
            log.add(called, frozenset([node]), "fused", how)
        else:
            log.add(called, frozenset([node]), "declined", f"it has no {device.type} kernel")


def _first_of_each_op(ordered: list[Site], why_illegal: Callable[[Site], str | None]) -> list[Site]:
    """Among those that are left if each site is taken."""
    taken: set[fx.Node] = set()
    first: dict[FusedOp, Site] = {}
    for site in ordered:
        if taken.isdisjoint(site.work) and not why_illegal(site):
            taken |= site.work
            first.setdefault(site.op, site)
    return list(first.values())


def _choice(
    site: Site, choose: Callable[[Site], Choice], allowed: Collection[str]
) -> tuple[Site, Choice]:
    """For the site, or for an approximation of it. It is the exact one that gets confirmed."""
    for name in allowed:
        if (rough := sites.approximated(site, name)) and (choice := choose(rough)).kernel:
            return rough, replace(choice, reason=f"with {name}, {choice.reason}")
    return site, choose(site)


def _direct_calls(op: FusedOp, graph: fx.Graph) -> list[Site]:
    calls = graph.find_nodes(op="call_function", target=op.registration.overload)
    return [sites.direct_call(op, node) for node in calls]


def _matches(op: FusedOp, form: NormalForm, misses: list[NearMiss], stage: Stage) -> list[Site]:
    found = []
    for result in search.find(op, form):
        if isinstance(result, NearMiss):
            misses.append(result)
        elif site := sites.locate(result, form, with_backward=stage == JOINT):
            found.append(site)
    return found


def _node_of(term: Term) -> fx.Node | None:
    return term.node or next((user.node for user in term.users if user.node), None)


class _Log:
    """One decision for each op at each place: its other readings of the same nodes are left out."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._covered: set[tuple[str, fx.Node]] = set()
        self._nodes: set[fx.Node] = set()
        self._entries: list[tuple[fx.Node, Decision]] = []

    def add(
        self,
        op: Definition,
        work: frozenset[fx.Node],
        status: Status,
        reason: str,
        differences: int = 0,
    ) -> None:
        places = {(op.spec.public_name, node) for node in work}
        if self._covered.isdisjoint(places):
            file, line = source_line(min(work))
            is_gradient = op.sets_layout and torch_private.is_of_backward(min(work))
            decision = Decision(
                file=file,
                line=line,
                module=torch_private.module_path(min(work)),
                op=op.spec.public_name,
                status=status,
                reason=reason,
                stage="backward" if is_gradient else self._stage,
                differences=differences,
                nodes=tuple(node.name for node in sorted(work)),
            )
            self._entries.append((min(work), decision))
        self._covered |= places
        self._nodes |= work

    def has(self, node: fx.Node) -> bool:
        return node in self._nodes

    def in_graph_order(self) -> list[Decision]:
        return [decision for _, decision in sorted(self._entries, key=lambda entry: entry[0])]
