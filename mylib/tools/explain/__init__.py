"""`mylib.explain`."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from mylib.compile_backend.recorder import Recorder
from mylib.compile_backend.report.decisions import (
    COLUMNS,
    GraphBreak,
    Report,
    describe_breaks,
    describe_python,
)
from mylib.compile_backend.report.journal import Journal
from mylib.tools import markup, torch_private
from mylib.tools.errors import BadInput
from mylib.tools.explain import drawing
from mylib.tools.models import calls


class Explanation(Report):
    """A report that can draw its graphs."""

    def __init__(
        self,
        journals: list[Journal],
        graph_breaks: Sequence[GraphBreak] = (),
        notes: Sequence[str] = (),
    ) -> None:
        super().__init__(d for journal in journals for d in journal.decisions)
        self._snapshots = [snapshot for journal in journals for snapshot in journal.snapshots]
        self.graph_breaks, self._notes = list(graph_breaks), notes

    def __str__(self) -> str:
        notes = *describe_breaks(self.graph_breaks), *self._notes
        return "\n\n".join([super().__str__(), *notes])

    __repr__ = __str__

    def draw(self, file: str | PathLike[str]) -> None:
        """Writes the graphs, with each site marked, to an .svg file or with the table to .html."""
        text = drawing.svg(self._snapshots)
        if drawing.format_of(file) == ".html":
            sites = markup.table(COLUMNS, self.rows(modules=True))
            text = markup.page("What mylib fused", sites, markup.element("figure", text))
        Path(file).write_text(text, "utf-8")


def explain(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Explanation:
    """Says what `torch.compile(model, backend="mylib", options=options)` does with this call.

    The model runs once. Where gradients are needed, the report covers the backward graphs too.
    """
    args, recorder = calls.positional(model, args), Recorder()
    with (
        calls.uncompiled(model, options) as (plain, options),
        torch_private.compiled_aside(plain, recorder, options) as compiled,
    ):
        compiled(*args, **(kwargs or {}))
    if not recorder.journals:
        raise BadInput(calls.NO_GRAPH)
    notes = [*recorder.notes, *describe_python(recorder.without_plan)]
    return Explanation(recorder.journals, recorder.graph_breaks, notes)
