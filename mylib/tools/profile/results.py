"""What a profile found, as data and as text."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, PrivateAttr, computed_field

from mylib.compile_backend.report.decisions import GraphBreak, describe_breaks
from mylib.registry.text import printable, table, without_empty_columns
from mylib.tools.bench.results import BUSY, Machine
from mylib.tools.errors import BadInput
from mylib.tools.scaffold import write_op

Kind = Literal["mylib", "library", "inductor", "eager"]

_SPOKEN = {
    "mylib": "mylib's kernels",
    "library": "library calls",
    "inductor": "Inductor's loops",
    "eager": "ops outside any graph",
    "overhead": "overhead",
}
_SHOWN_ROWS, _SHOWN_REGIONS = 20, 5


class Row(BaseModel):
    """Equal layers make one row. Its figures are their sums, for one call of the model."""

    module: str
    op: str
    kind: Kind
    calls: int
    ms: float
    share_of_limit: float | None
    """The time that its arithmetic or its bytes need at the machine's best rates, over `ms`."""


class Region(BaseModel):
    """What runs between two products or kernels of ours."""

    where: str
    module: str
    ops: str
    sites: int
    ms: float
    _nodes: list[Any] = PrivateAttr(default_factory=list)


class Profile(BaseModel):
    format: Literal[1] = 1
    machine: Machine = Field(default_factory=Machine)
    calls: int
    call_ms: float
    """The mean, under the profiler."""
    unprofiled_ms: float | None = None
    """The median without it. Most of the difference is counted as overhead."""
    rows: list[Row]
    regions: list[Region]
    """The costliest first."""
    was_busy: bool = False
    graph_breaks: list[GraphBreak] = []
    recompiles: dict[str, int] = {}
    """By function: how often it compiled again before the calls settled."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def shares(self) -> dict[str, float]:
        """Of a call, for each kind of row and for the overhead."""
        shares = dict.fromkeys(_SPOKEN, 0.0)
        for row in self.rows:
            shares[row.kind] += row.ms / self.call_ms
        return shares | {"overhead": max(1 - sum(shares.values()), 0)}

    def scaffold(self, folder: str | PathLike[str], region: int = 1) -> list[Path]:
        """Writes that region, counted from 1, as an op with a C++ kernel. Gives the new files."""
        if not 1 <= region <= len(self.regions):
            raise BadInput(f"There is no region {region}: the profile has {len(self.regions)}.")
        found = self.regions[region - 1]
        return write_op(Path(folder), found._nodes, f"{found.where} {found.module}")

    def __str__(self) -> str:
        shares = [(_SPOKEN[kind], f"{x:.0%}") for kind, x in self.shares.items() if x]
        parts = [
            f"A call takes {self.call_ms:.4g} ms, as the mean of {self.calls} on {self.machine}"
            + (
                f"\nWithout the profiler: {self.unprofiled_ms:.4g} ms" if self.unprofiled_ms else ""
            ),
            *[BUSY] * self.was_busy,
            table(shares),
            self._rows(),
            *(describe_breaks(self.graph_breaks) or ["No graph breaks."]),
        ]
        again = ", ".join(f"{printable(name)} {n} time(s)" for name, n in self.recompiles.items())
        advice = "TORCH_LOGS=recompiles says why."
        parts[-1] += f"\nCompiled again: {again}. {advice}" if again else "\nNo recompiles."
        return "\n\n".join([*parts, self._regions()])

    def _rows(self) -> str:
        lines = [("module", "op", "runs as", "calls", "ms", "share", "of the limit")]
        for row in self.rows[:_SHOWN_ROWS]:
            limit = "" if row.share_of_limit is None else f"{row.share_of_limit:.0%}"
            lines.append((row.module, row.op, row.kind, str(row.calls), *self._time(row.ms), limit))
        if rest := self.rows[_SHOWN_ROWS:]:
            calls, ms = sum(row.calls for row in rest), sum(row.ms for row in rest)
            lines.append(("", f"{len(rest)} more", "", str(calls), *self._time(ms), ""))
        return table(without_empty_columns(lines))

    def _regions(self) -> str:
        if not self.regions:
            return "No unfused region is left."
        lines = [("region", "where", "module", "ops", "sites", "ms", "share")]
        for number, x in enumerate(self.regions[:_SHOWN_REGIONS], 1):
            lines.append((str(number), x.where, x.module, x.ops, str(x.sites), *self._time(x.ms)))
        return f"The costliest unfused regions:\n{table(without_empty_columns(lines))}"

    def _time(self, ms: float) -> tuple[str, str]:
        return f"{ms:.3g}", f"{ms / self.call_ms:.0%}"

    __repr__ = __str__
