"""What the backend decided at each site, in the user's own source lines."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import fx

from mylib.registry import catalog
from mylib.registry.text import printable_lines, table

Status = Literal["fused", "declined", "nearly matched"]
Stage = Literal["inference", "before autograd", "forward", "backward"]

COLUMNS = ("where", "graph", "op", "sites", "result")
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_NOT_THE_USERS = tuple(
    f"{Path(file).parent}{os.sep}" for file in (torch.__file__, Path(__file__).parents[1])
)


class Decision(BaseModel):
    model_config = ConfigDict(frozen=True)

    file: str
    line: int
    op: str
    status: Status
    reason: str
    stage: Stage
    differences: int = 0
    """For a near miss: how many constants, axes and dtypes are not the op's."""
    nodes: tuple[str, ...] = Field((), exclude=True)

    @property
    def where(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


class Report:
    """The decisions in all graphs of one call."""

    def __init__(self, decisions: Iterable[Decision]) -> None:
        self.decisions = list(decisions)

    def counts(self) -> dict[str, int]:
        """How many sites each op took."""
        return dict(Counter(d.op for d in self.decisions if d.status == "fused"))

    def near_misses(self) -> list[Decision]:
        """The nearest first."""
        misses = (d for d in self.decisions if d.status == "nearly matched")
        return sorted(misses, key=lambda d: d.differences)

    def require(self, counts: Mapping[str, int]) -> None:
        """Raises `AssertionError` unless each named op took exactly that many sites."""
        wanted = {catalog.full_name(name): count for name, count in counts.items()}
        found = Counter(self.counts())
        if wrong := {op: count for op, count in wanted.items() if found[op] != count}:
            lines = [f"{op} took {found[op]} site(s), not {count}" for op, count in wrong.items()]
            related = Report(d for d in self.decisions if d.op in wrong)
            raise AssertionError("\n".join([*lines, str(related)]))

    def __str__(self) -> str:
        if not self.decisions:
            return "No registered op was found."
        # A compiler's message follows the table, in its own lines.
        rows = [(*row[:-1], row[-1].partition("\n")[0]) for row in self.rows()]
        longer = dict.fromkeys(d.reason for d in self.decisions if "\n" in d.reason.strip())
        notes = [printable_lines(reason, indent="    ") for reason in longer]
        return "\n\n".join([table([COLUMNS, *rows]), *notes])

    def rows(self) -> list[tuple[str, ...]]:
        """Equal layers make one row. Near misses come last."""
        ordered = [d for d in self.decisions if d.status != "nearly matched"] + self.near_misses()
        rows = Counter((d.where, d.stage, d.op, f"{d.status}: {d.reason}") for d in ordered)
        return [(*row[:3], str(count), row[3]) for row, count in rows.items()]

    __repr__ = __str__


def source_line(node: fx.Node) -> tuple[str, int]:
    """The innermost frame outside torch and mylib."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    users = [frame for frame in frames if not frame[0].startswith(_NOT_THE_USERS)]
    file, line = (users or frames or [("unknown", 0)])[-1]
    return file, int(line)
