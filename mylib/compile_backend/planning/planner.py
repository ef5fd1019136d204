"""A plan for each of Inductor's graphs, or the reason why it has none."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

from torch import fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.report.decisions import describe_python
from mylib.registry.errors import BuildError, warn_once
from mylib.runtime import library
from mylib.runtime.plan.instructions import Inexpressible
from mylib.runtime.plan.native import Plan
from mylib.runtime.plan.planned import Planned
from mylib.runtime.plan.translation import translate
from mylib.runtime.torch_private import Wrapper, is_beyond_tensors

_logger = logging.getLogger("mylib")


class Planner:
    """For the graphs that Inductor makes of one part."""

    def __init__(self, is_strict: bool) -> None:
        self._is_strict = is_strict
        self.interface: torch_private.Interface | None = None
        self.declined: list[str] = []
        """Why graphs run in Python. It is known after their first call."""

    def compile(self, compile: Callable[[], Any]) -> Any:
        with torch_private.collecting_artifacts() as artifacts:
            run = compile()
        for graph in artifacts.graphs:
            self.attach(graph)
        self.interface = torch_private.interface_of(run, artifacts)
        return run

    def attach(self, graph: Any) -> None:
        if (wrapper := torch_private.wrapper_of(graph)) is not None:
            if wrapper.can_divide_by_zero():
                with contextlib.suppress(BuildError):  # then no plan runs
                    library.module().serialise_loops()
            make = functools.partial(_plan, wrapper, self._is_strict, self.declined)
            torch_private.wrap_call(graph, lambda call: Planned(call, make))


def _plan(wrapper: Wrapper, is_strict: bool, declined: list[str]) -> Plan | None:
    try:
        return Plan(translate(wrapper))
    except Inexpressible as problem:
        reason = str(problem)
    except Exception as problem:
        if is_strict:
            raise
        reason = f"its plan failed ({type(problem).__name__}: {problem})"
        warn_once(*describe_python([reason]))
    _logger.info("%s", *describe_python([reason]))
    declined.append(reason)
    return None


def why_no_plan(graph: fx.Graph) -> str | None:
    """As far as the ATen graph tells, for `explain`, which generates no code."""
    if any(x.device.type != "cpu" for x in torch_private.tensors_within(_values(graph))):
        return None  # there, CUDA graphs have the plan's job
    for node in graph.nodes:
        if name := torch_private.control_flow_of(node):
            return f"it branches or loops, in `{name}`"
        if torch_private.makes_number_from_data(node):
            return f"it reads a size or a number from a tensor, in `{node.target}`"
        if is_beyond_tensors(node.target):
            return f"`{node.target}` does more than read and write tensors"
    return None


def _values(graph: fx.Graph) -> list[Any]:
    return [node.meta.get("val") for node in graph.nodes]
