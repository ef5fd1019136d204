"""Marking the steps of Inductor's generated code for the profiler. It rests on private names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import fx
from torch._inductor import ir
from torch._inductor.scheduler import NopKernelSchedulerNode, Scheduler
from torch._inductor.virtualized import V

PREFIX = "mylib_step_"


@dataclass(eq=False)
class Step:
    """One call of an op, or all the loops that Inductor runs between two."""

    is_call: bool
    nodes: set[fx.Node] = field(default_factory=set)
    """What it computes. A cheap node may be in several steps."""
    moved_bytes: int = 0


class _Marker:
    def __init__(self, scheduler: Any, steps: list[Step]) -> None:
        self._scheduler, self._steps = scheduler, steps
        self._open: Step | None = None

    def enter(self, node: Any) -> None:
        if isinstance(node, NopKernelSchedulerNode) or isinstance(node.node, ir.MultiOutput):
            return
        is_call = node.is_extern() or node.is_template()
        if self._open is None or self._open.is_call or is_call:
            self.close()
            name = f"{PREFIX}{len(self._steps)}"
            V.graph.wrapper_code.writeline(
                f"step = torch._C._profiler._RecordFunctionFast({name!r})"
            )
            V.graph.wrapper_code.writeline("step.__enter__()")
            self._open = Step(is_call)
            self._steps.append(self._open)
        self._open.nodes.update(x for part in node.get_nodes() for x in part.node.get_origins())
        self._open.moved_bytes += node.get_read_write_buffers_sizes()

    def close(self) -> None:
        if self._open is not None:
            self._scheduler.flush()  # C++ loops are held back until a call follows
            V.graph.wrapper_code.writeline("step.__exit__(None, None, None)")
            self._open = None


@contextlib.contextmanager
def marking(steps: list[Step]) -> Iterator[None]:
    """Appends to `steps`. A step's range in the profiler is `PREFIX` and its index."""
    owner: Any = Scheduler
    generate = owner._codegen

    def with_marks(scheduler: Any, nodes: Any) -> None:
        if hasattr(V.graph, "parent"):  # a branch or a loop's body is within a step already
            return generate(scheduler, nodes)
        marker, enter = _Marker(scheduler, steps), scheduler.enter_context
        scheduler.enter_context = lambda node: marker.enter(node) or enter(node)  # type: ignore[func-returns-value]
        try:
            generate(scheduler, nodes)
        finally:
            del scheduler.enter_context
        return marker.close()

    owner._codegen = with_marks
    try:
        yield
    finally:
        owner._codegen = generate
