"""Where the decisions on a graph go: to the logger, torch's structured trace and `explain`."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from torch import Tensor, fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.form.normalize import op_name
from mylib.compile_backend.report.decisions import Decision, Place, Report, Stage, source_line
from mylib.registry.definition.kernel import dtype_name
from mylib.registry.text import printable, printable_lines

_logger = logging.getLogger("mylib")


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    value: str
    where: str
    inputs: tuple[str, ...]
    module: str


@dataclass(frozen=True)
class Snapshot:
    """A graph as it was before the pass, and what was decided on it."""

    stage: Stage
    nodes: list[Node]
    decisions: list[Decision]


class Journal:
    def __init__(self, keeps_graphs: bool = False) -> None:
        self.decisions: list[Decision] = []
        self.snapshots: list[Snapshot] = []
        self._keeps_graphs = keeps_graphs

    def record_pass(self, graph: fx.Graph, stage: Stage, run: Callable[[], list[Decision]]) -> None:
        nodes = [_node(node) for node in graph.nodes] if self._keeps_graphs else []
        decisions = run()
        self.snapshots.append(Snapshot(stage, nodes, decisions))
        self.record(decisions)

    def moved(self, places: Mapping[Place, Place]) -> Journal:
        """What it would hold for an equal layer."""
        modules = {old.module: new.module for old, new in places.items()}
        other = Journal(self._keeps_graphs)
        other.decisions = [decision.moved(places) for decision in self.decisions]
        other.snapshots = [
            Snapshot(
                snapshot.stage,
                [replace(x, module=modules.get(x.module, x.module)) for x in snapshot.nodes],
                [decision.moved(places) for decision in snapshot.decisions],
            )
            for snapshot in self.snapshots
        ]
        return other

    def mark(self) -> tuple[int, int]:
        return len(self.decisions), len(self.snapshots)

    def roll_back(self, mark: tuple[int, int]) -> None:
        """Forgets what was recorded since, as that graph is about to be rewritten again."""
        del self.decisions[mark[0] :], self.snapshots[mark[1] :]

    def record(self, decisions: list[Decision]) -> None:
        self.decisions += decisions
        if decisions:
            torch_private.trace_artifact(
                "mylib_decisions", lambda: json.dumps([d.model_dump() for d in decisions])
            )
        if _logger.isEnabledFor(logging.INFO):
            for row in Report(decisions).rows():
                _logger.info(
                    "%s, %s: %s at %s site(s) %s",
                    *map(printable, row[:-1]),
                    printable_lines(row[-1], indent="    "),
                )


def _node(node: fx.Node) -> Node:
    value = node.meta.get("val")
    shown = f"{dtype_name(value.dtype)}{list(value.shape)}" if isinstance(value, Tensor) else ""
    op = "output" if node.op == "output" else op_name(node)
    where = "{}:{}".format(*source_line(node)) if node.meta.get("stack_trace") else ""
    inputs = tuple(x.name for x in node.all_input_nodes)
    module = torch_private.module_path(node) if node.op == "call_function" else ""
    return Node(node.name, op, shown, where, inputs, module)
