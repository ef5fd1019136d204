"""Replacing the Python between a graph's kernels with a plan."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.report.decisions import describe_python
from mylib.registry.errors import BuildError, warn_once
from mylib.runtime import library, replay
from mylib.runtime.plan import linking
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
        with torch_private.collecting_products() as products:
            run = compile()
        for graph in products.graphs:
            self.attach(graph)
        self.interface = torch_private.interface_of(run, products)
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


class Use(NamedTuple):
    """A compiled part within a graph."""

    interface: torch_private.Interface | None
    arguments: Sequence[int]
    """Values are numbered: the graph's inputs, and then each part's results."""


def linked(
    python: Callable[..., Any], arity: int, uses: Sequence[Use], results: Sequence[int]
) -> Callable[..., Any]:
    """`python` as one plan, with none of AOTAutograd's wrappers, if those have little to do."""
    parts = [(x.interface, x.arguments) for x in uses if x.interface and _suits(x)]
    if len(parts) < len(uses):
        return python
    axes = [*[None] * arity, *(x for interface, _ in parts for x in interface.dynamic_axes)]
    marks = [(index, axes[number]) for index, number in enumerate(results) if axes[number]]
    planned = Planned(lambda inputs: python(*inputs), lambda: _link(arity, parts, results))
    has_run = False

    def run(*inputs: Any) -> Any:
        nonlocal has_run
        if not has_run:  # in their first call, the wrappers check that no op returns an alias
            has_run = True
            return python(*inputs)
        outputs = planned(inputs)
        for index, own in marks:
            torch_private.mark_dynamic_axes(outputs[index], own)
        if (trace := replay.current.get()) is not None:
            trace.calls.append(replay.PlanCall(planned.plan(), inputs, outputs))
        return outputs

    return run


def _suits(use: Use) -> bool:
    assert use.interface is not None
    given = {index for index, _ in use.interface.operands}
    return isinstance(use.interface.call, Planned) and len(given) == len(use.arguments)


def _link(
    arity: int, parts: list[tuple[torch_private.Interface, Sequence[int]]], results: Sequence[int]
) -> Plan | None:
    uses = []
    for interface, arguments in parts:
        plan = interface.call.plan()
        if plan is None or len(plan.program.outputs) != len(interface.dynamic_axes):
            return None
        operands = [linking.Operand(arguments[index], path) for index, path in interface.operands]
        uses.append(linking.Use(plan, operands, [arguments[index] for index in interface.written]))
    try:
        return linking.link(arity, uses, results)
    except Inexpressible as problem:
        _logger.info("Each part of a graph has a plan of its own, since %s.", problem)
        return None


def unwrapped(
    run: Callable[..., Any], interface: torch_private.Interface | None, arity: int
) -> Callable[..., Any]:
    """As `linked`, for a graph that is compiled whole."""
    results = range(arity, arity + len(interface.dynamic_axes if interface else ()))
    return linked(run, arity, [Use(interface, range(arity))], results)
