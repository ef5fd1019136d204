"""`mylib.status`."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from mylib.compile_backend.report.decisions import GraphBreak, Report, describe_python
from mylib.integrations import functions
from mylib.integrations.methods import Method
from mylib.registry.text import printable, table


@dataclass(frozen=True)
class Graph:
    method: str
    seconds: float
    """That tracing and compiling took."""
    parts: int
    """Equal layers are parts that run the same code."""
    report: Report | None
    """As from `explain`. A graph that came from another machine's cache has none."""


class Status:
    def __init__(self, methods: list[Method]) -> None:
        self.is_compiled = bool(methods)
        own = [method.function for method in methods]
        self.graphs = [_graph(function.name, x) for function in own for x in function.graphs]
        self.eager: list[GraphBreak] = [x for function in own for x in function.eager]
        records = [part.record for function in own for x in function.graphs for part in x.parts]
        self._notes = [
            *dict.fromkeys(note for record in records for note in record.notes),
            *describe_python([reason for record in records for reason in record.without_plan]),
        ]

    def counts(self) -> dict[str, int]:
        """How many sites each op took, in all graphs together."""
        reports = (graph.report for graph in self.graphs if graph.report)
        return dict(sum((Counter(report.counts()) for report in reports), Counter()))

    def __str__(self) -> str:
        if not self.is_compiled:
            return "The model runs in eager. mylib.compile(model) compiles it."
        rows = [(x.method, f"{x.seconds:.1f}", str(x.parts), _fused(x.report)) for x in self.graphs]
        graphs = table([("graph of", "seconds", "parts", "fused"), *rows])
        eager = [printable(f"In eager, at {x.where}: {x.reason}") for x in self.eager]
        if not rows:
            return "\n".join(eager) or "No graph is compiled yet. The first call compiles one."
        notes = *(eager or ["No part has run in eager."]), *self._notes
        return "\n".join([graphs, "", *notes])

    __repr__ = __str__


def _graph(method: str, graph: functions.Graph) -> Graph:
    found = [part.decisions() for part in graph.parts]
    report = None if None in found else Report(x for own in found for x in own or ())
    return Graph(method, graph.seconds, len(found), report)


def _fused(report: Report | None) -> str:
    if report is None:
        return "not recorded, as the graph came from a cache"
    counts = report.counts().items()
    return ", ".join(f"{count} {op.removeprefix('mylib::')}" for op, count in counts) or "nothing"
