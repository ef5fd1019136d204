"""A backend that makes the real one's decisions and records them, but generates no code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.compilation import Compilation
from mylib.compile_backend.entry import Backend
from mylib.compile_backend.planning.planner import why_no_plan
from mylib.compile_backend.report.decisions import GraphBreak, Place, Report
from mylib.compile_backend.report.journal import Journal


class Recorder(Backend):
    """The rewritten graphs run node by node, with the kernels that were chosen."""

    compiles_in_order = True

    def __init__(self) -> None:
        super().__init__()
        self.journals: list[Journal] = []
        self.graph_breaks: list[GraphBreak] = []
        self.without_plan: list[str] = []
        """Why graphs would run in Python between their kernels."""
        self.notes: list[str] = []

    def __call__(self, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        compiled = super().__call__(module, *args, **kwargs)
        if found := torch_private.graph_break(module):
            self.graph_breaks.append(GraphBreak(where=found[0], reason=found[1]))
        return compiled

    def compile(
        self,
        compilation: Compilation,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        config: dict[str, Any],
        lower: Callable[..., Any] = torch_private.lower_to_python,
    ) -> Callable[..., Any]:
        def noting(graph: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
            self.without_plan += filter(None, [why_no_plan(graph.graph)])
            return lower(graph, *args, **kwargs)

        compilation.journal = Journal(keeps_graphs=True)
        with torch_private.uncached(), torch_private.eager_backward():  # a cache hit runs no pass
            compiled = super().compile(compilation, module, example_inputs, config, noting)
        self.journals.append(compilation.journal)
        return compiled

    def reuse(self, compilation: Compilation, places: dict[Place, Place]) -> bool:
        self.journals.append(compilation.journal.moved(places))
        return True

    def remark(self, notes: list[str]) -> None:
        self.notes += notes

    def report(self) -> Report:
        return Report(d for journal in self.journals for d in journal.decisions)
