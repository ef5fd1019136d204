"""One plan for all the parts of an inference graph, in place of AOTAutograd's wrappers."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mylib.compile_backend import torch_private
from mylib.runtime import replay
from mylib.runtime.plan import linking
from mylib.runtime.plan.instructions import Inexpressible
from mylib.runtime.plan.native import Plan
from mylib.runtime.plan.planned import Planned

_logger = logging.getLogger("mylib")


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
