"""What the backend decided at each site, in the user's own source lines."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict
from torch import fx

from mylib.registry.text import table

Status = Literal["fused", "declined", "nearly matched"]
Stage = Literal["inference", "before autograd", "forward", "backward"]

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_NOT_THE_USERS = tuple(
    f"{Path(file).parent}{os.sep}" for file in (torch.__file__, Path(__file__).parent)
)


class Decision(BaseModel):
    model_config = ConfigDict(frozen=True)

    file: str
    line: int
    op: str
    status: Status
    reason: str
    stage: Stage


class Report:
    """The decisions in all graphs of one call."""

    def __init__(self, decisions: Iterable[Decision]) -> None:
        self.decisions = list(decisions)

    def counts(self) -> dict[str, int]:
        """How many sites each op took."""
        return dict(Counter(d.op for d in self.decisions if d.status == "fused"))

    def __str__(self) -> str:
        if not self.decisions:
            return "No registered op was found."
        rows = [("where", "graph", "op", "sites", "result")]
        for d, count in Counter(self.decisions).items():  # equal layers make one row
            where = f"{Path(d.file).name}:{d.line}"
            rows.append((where, d.stage, d.op, str(count), f"{d.status}: {d.reason}"))
        return table(rows)

    __repr__ = __str__


def source_line(node: fx.Node) -> tuple[str, int]:
    """The innermost frame outside torch and mylib."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    users = [frame for frame in frames if not frame[0].startswith(_NOT_THE_USERS)]
    file, line = (users or frames or [("unknown", 0)])[-1]
    return file, int(line)
