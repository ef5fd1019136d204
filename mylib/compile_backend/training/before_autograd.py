"""The stage before autograd, for ops that bring their own backward."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

from torch import fx

from mylib.compile_backend import dynamo_nodes
from mylib.compile_backend.fuse import fuse
from mylib.compile_backend.match.sites import Site
from mylib.compile_backend.report.decisions import Decision
from mylib.compile_backend.select.selector import Choice
from mylib.compile_backend.training.dropout import seed_dropout
from mylib.compile_backend.training.fresh_writes import leave_fresh_tensors_alone
from mylib.compile_backend.training.lift import Lifter
from mylib.compile_backend.training.shadow import Shadow
from mylib.compile_backend.training.unfold import unfold_layers
from mylib.registry.declare.op import FusedOp

_LARGEST_COPY = 32 << 20  # beyond it, a site would take much more memory than under Inductor
_TOO_COSTLY = (
    "its backward would need a copy of {} MB, since that tensor is an input or a result of the "
    "graph and may change"
)


class BeforeAutograd:
    def __init__(
        self,
        ops: list[FusedOp],
        choose: Callable[[Site, list[bool]], Choice],
        on_failure: Callable[[str, Exception], None],
        forced: bool,
        seeded_devices: Collection[str],
    ) -> None:
        self._seeded_devices = seeded_devices
        self._largest_copy = math.inf if forced else _LARGEST_COPY
        self._ops = [op for op in ops if op.gradient is not None]
        self._has_ops = bool(ops)
        self._choose = choose
        self._on_failure = on_failure
        self._traces: dict[Any, fx.Graph | None] = {}

    def run(
        self, module: fx.GraphModule, checkpointed: bool = False, selective: bool = False
    ) -> list[Decision]:
        """Rewrites the graph and its checkpointed regions. Gives what was not fused, and why."""
        if self._has_ops:
            unfold_layers(module)
            leave_fresh_tensors_alone(module)
            if not checkpointed:
                seed_dropout(module, self._seeded_devices)
        graph = module.graph
        calls = [node for node in graph.nodes if node.op not in ("placeholder", "get_attr")]
        if not self._ops or not any(map(dynamo_nodes.needs_gradient, calls)):
            return []
        decisions = []
        with dynamo_nodes.fake_mode(graph):
            shadow = Shadow(graph, self._traces)
            for node in calls:
                if (body := dynamo_nodes.checkpointed(node)) is not None:
                    with dynamo_nodes.autocast(shadow.autocast[node]):
                        decisions += self.run(
                            body, True, selective or dynamo_nodes.is_selective(body)
                        )
            lifter = Lifter(shadow, checkpointed)

            def choose(site: Site) -> Choice:
                results = [shadow.origin[node] for node in site.outputs]
                if site.direct or not any(map(dynamo_nodes.needs_gradient, results)):
                    return Choice(None, "")  # the passes after autograd serve these
                if selective:
                    return Choice(None, "selective checkpointing decides what is saved here")
                if reason := lifter.why_unsafe(site):
                    return Choice(None, reason)
                choice = self._choose(site, lifter.needs_grad(site))
                copied = lifter.exposure.copied_bytes(site) if choice.kernel else 0
                if copied > self._largest_copy:
                    return Choice(None, _TOO_COSTLY.format(copied >> 20))
                return choice

            with dynamo_nodes.autocast((None, None)):
                decisions += fuse(lifter, "before autograd", self._ops, choose, self._on_failure)
        module.recompile()
        return [
            decision for decision in decisions if decision.reason and decision.status != "fused"
        ]
