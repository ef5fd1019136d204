"""Running the compiled parts of a graph one after another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.planning.linking import Use, linked
from mylib.compile_backend.report.decisions import Place
from mylib.compile_backend.split import nodes
from mylib.compile_backend.split.dataflow import Dataflow
from mylib.compile_backend.split.parts import Part


class Code(NamedTuple):
    """A compiled part."""

    run: Callable[..., Any]
    interface: torch_private.Interface | None
    reuse: Callable[[dict[Place, Place]], bool]
    """Asks to run it for an equal part, whose nodes are at other places."""


class Call(NamedTuple):
    code: Code
    arguments: list[int]
    freed: list[int]
    """The values that nothing reads afterwards."""


class Linked:
    """Values are numbered: the graph's inputs, and then each part's results."""

    def __init__(self, flow: Dataflow, compiled: list[tuple[Part, Code]]) -> None:
        passed = {node: number for number, node in enumerate(flow.inputs)}
        returned, count = dict(passed), len(passed)
        last_reader: dict[int, Call] = {}
        self._calls = []
        self._arity = count
        for part, code in compiled:
            call = Call(code, [passed[node] for node in part.arguments], [])
            self._calls.append(call)
            last_reader |= dict.fromkeys(call.arguments, call)
            for numbers, own in ((passed, part.passed), (returned, part.returned)):
                numbers.update({node: number for number, node in enumerate(own, count)})
                count += len(own)
        for number, call in last_reader.items():
            if number >= len(flow.inputs):
                call.freed.append(number)
        results: Any = flow.graph.output_node().args[0]
        self._results = [returned[_named(node, flow)] for node in results]

    def __call__(self, *inputs: Any) -> list[Any]:
        values = list(inputs)
        value = values.__getitem__
        for code, arguments, freed in self._calls:
            values += code.run(*map(value, arguments))
            for number in freed:
                values[number] = None
        return list(map(value, self._results))

    def as_one_plan(self) -> Callable[..., Any]:
        """Or itself, where that cannot be."""
        uses = [Use(call.code.interface, call.arguments) for call in self._calls]
        return linked(self, self._arity, uses, self._results)


def _named(result: fx.Node, flow: Dataflow) -> fx.Node:
    return result if nodes.is_size(result) else flow.origin(result)
