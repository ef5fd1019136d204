"""One method under Dynamo: its settings, its graphs, and what it leaves in eager."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from mylib.compile_backend.report import records
from mylib.compile_backend.report.decisions import GraphBreak
from mylib.integrations import progress, torch_private
from mylib.integrations.entries import Axes
from mylib.registry.errors import warn_once
from mylib.registry.text import printable

Plain = Callable[..., Any]


@dataclass(frozen=True)
class Graph:
    seconds: float
    """That tracing and compiling took."""
    parts: list[records.Use]


def _call(plain: Plain, args: tuple[Any, ...], kwargs: dict[str, Any], finish: Any) -> Any:
    result = plain(*args, **kwargs)
    return result if finish is None else finish(result)


class Function:
    def __init__(
        self, name: str, dynamic_axes: Callable[[Any], Axes], options: dict[str, Any], backend: Any
    ) -> None:
        self.name, self.options = name, options
        self.graphs: list[Graph] = []
        self.eager: list[GraphBreak] = []
        self._dynamic_axes, self._backend = dynamic_axes, backend
        self._warned = 0
        self._compiled: dict[bool, Plain] = {}
        self._lock = threading.Lock()

    def __call__(
        self,
        plain: Plain,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        finish: Callable[[Any], Any] | None = None,
        as_cuda_graph: bool = False,
    ) -> Any:
        """`finish` picks from the result within the graph, which then computes nothing else."""
        compiled = self._compiled.get(as_cuda_graph) or self._compile(as_cuda_graph)
        result = compiled(plain, args, kwargs, finish)
        if self._warned < len(self.eager):
            self._warn()
        return result

    def _compile(self, as_cuda_graph: bool) -> Plain:
        options = {"triton.cudagraphs": True} | self.options if as_cuda_graph else self.options
        with self._lock:
            if as_cuda_graph not in self._compiled:
                compiled = torch_private.compile_apart(
                    _call, self.name, self._backend, options, self._tracing
                )
                self._compiled[as_cuda_graph] = compiled
        return self._compiled[as_cuda_graph]

    @contextlib.contextmanager
    def _tracing(self, frame: torch_private.Frame) -> Iterator[None]:
        """Around Dynamo's work on each frame, so that a call which finds its graph pays nothing."""
        given = (frame.arguments["args"], frame.arguments["kwargs"]) if frame.is_entry else ()
        start = time.perf_counter()
        with (
            torch_private.marked_dynamic([x for own in given for x in self._dynamic_axes(own)]),
            progress.shown(f"compiling graph {len(self.graphs) + 1} of {self.name}"),
            records.collecting() as parts,
        ):
            yield
        if parts:
            self.graphs.append(Graph(time.perf_counter() - start, parts))
        for where, reason in frame.left_in_eager():
            if not any(known.reason == reason for known in self.eager):
                self.eager.append(GraphBreak(where=where, reason=reason))

    def _warn(self) -> None:
        first, self._warned = self.eager[self._warned], len(self.eager)
        warn_once(
            printable(
                f"Part of {self.name} runs in eager, at {first.where}: {first.reason}. "
                "mylib.status(model) lists every such part."
            ),
            topic=f"{id(self)} {first.reason}",
        )
