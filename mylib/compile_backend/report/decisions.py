"""What the backend decided at each site, in the user's own source lines."""

from __future__ import annotations

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import fx

from mylib.compile_backend import dynamo_nodes, torch_private
from mylib.registry.declare import catalog
from mylib.registry.text import printable, printable_lines, table, without_empty_columns

Status = Literal["fused", "declined", "nearly matched"]
Stage = Literal["inference", "before autograd", "forward", "backward"]
JOINT: Stage = "before autograd"
"""The reports' name for the joint graph, in which the forward and the backward pass are one."""

COLUMNS = ("where", "module", "graph", "op", "sites", "result")
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_NOT_THE_USERS = tuple(
    f"{Path(file).parent}{os.sep}" for file in (torch.__file__, Path(__file__).parents[1])
)


class Place(NamedTuple):
    file: str
    line: int
    module: str


class Decision(BaseModel):
    model_config = ConfigDict(frozen=True)

    file: str
    line: int
    module: str = ""
    """The submodule's name, such as `layers.3.mlp`."""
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

    def moved(self, places: Mapping[Place, Place]) -> Decision:
        """The same decision in an equal layer."""
        own = Place(self.file, self.line, self.module)
        return self.model_copy(update=places.get(own, own)._asdict())


class GraphBreak(BaseModel):
    model_config = ConfigDict(frozen=True)

    where: str
    reason: str


def describe_breaks(breaks: Collection[GraphBreak]) -> list[str]:
    """A paragraph, or none."""
    lines = [printable(f"{x.where}: {x.reason}") for x in dict.fromkeys(breaks)]
    head = f"{len(breaks)} graph break(s), across which nothing is fused:"
    return ["\n    ".join([head, *lines])] if breaks else []


def describe_python(reasons: Collection[str]) -> list[str]:
    """For the graphs that have no plan."""
    start = "A graph runs in Python between its kernels, since"
    return [printable(f"{start} {reason}.") for reason in dict.fromkeys(reasons)]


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
        rows = [(*row[:-1], row[-1].partition("\n")[0]) for row in self.rows(modules=True)]
        longer = dict.fromkeys(d.reason for d in self.decisions if "\n" in d.reason.strip())
        notes = [printable_lines(reason, indent="    ") for reason in longer]
        return "\n\n".join([table(without_empty_columns([COLUMNS, *rows])), *notes])

    def rows(self, modules: bool = False) -> list[tuple[str, ...]]:
        """Equal layers make one row. Near misses come last."""
        groups = defaultdict(list)
        for d in [d for d in self.decisions if d.status != "nearly matched"] + self.near_misses():
            place = (d.where * (d.line > 0), any_layer(d.module)) if modules else (d.where,)
            groups[(*place, d.stage, d.op, f"{d.status}: {d.reason}")].append(d.module)
        return [
            (where, *([one_name(names)] if modules else []), stage, op, str(len(names)), result)
            for (where, *_, stage, op, result), names in groups.items()
        ]

    __repr__ = __str__


def any_layer(module: str) -> str:
    return ".".join("*" if part.isdigit() else part for part in module.split("."))


def one_name(modules: Collection[str]) -> str:
    """For modules that differ in their numbers alone."""
    parts = zip(*(module.split(".") for module in modules), strict=True)
    return ".".join(own[0] if len(set(own)) == 1 else "*" for own in parts)


def place_of(node: fx.Node) -> Place:
    return Place(*source_line(node), torch_private.module_path(node))


def places_in(graph: fx.Graph) -> list[Place]:
    """Of its calls, and of those in its subgraphs."""
    calls = [node for node in graph.nodes if node.op.startswith("call_")]
    inner = (x for node in calls for own in dynamo_nodes.subgraphs(node) for x in own.graph.nodes)
    return [place_of(node) for node in (*calls, *inner) if node.op.startswith("call_")]


def source_line(node: fx.Node) -> tuple[str, int]:
    """The innermost frame outside torch and mylib."""
    return _innermost(node.meta.get("stack_trace") or "")


@functools.lru_cache(1024)  # equal layers have equal traces
def _innermost(stack_trace: str) -> tuple[str, int]:
    frames = _FRAME.findall(stack_trace)
    users = [frame for frame in frames if not frame[0].startswith(_NOT_THE_USERS)]
    file, line = (users or frames or [("unknown", 0)])[-1]
    return file, int(line)
