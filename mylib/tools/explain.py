"""`mylib.explain`."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from mylib.compile_backend import torch_private
from mylib.compile_backend.options import split
from mylib.compile_backend.recorder import Recorder
from mylib.compile_backend.report.decisions import COLUMNS, Report
from mylib.compile_backend.report.journal import Journal
from mylib.tools import drawing, markup


class Explanation(Report):
    """A report that can draw its graphs."""

    def __init__(self, journals: list[Journal]) -> None:
        super().__init__(d for journal in journals for d in journal.decisions)
        self._snapshots = [snapshot for journal in journals for snapshot in journal.snapshots]

    def draw(self, file: str | PathLike[str]) -> None:
        """Writes the graphs, with each site marked, to an .svg file or with the table to .html."""
        text = drawing.svg(self._snapshots)
        if drawing.format_of(file) == ".html":
            sites = markup.table(COLUMNS, self.rows())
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
    split(options)  # a bad option should not reach the user wrapped in Dynamo's error
    recorder = Recorder()
    compiled = torch.compile(model, backend=recorder, options=dict(options or {}), dynamic=False)
    try:
        with torch_private.unlimited_recompiles():
            compiled(*((args,) if isinstance(args, torch.Tensor) else args), **(kwargs or {}))
    finally:
        recorder.forget()
    return Explanation(recorder.journals)
