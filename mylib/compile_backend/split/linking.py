"""Running the compiled parts of a graph one after another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.split import nodes
from mylib.compile_backend.split.dataflow import Dataflow
from mylib.compile_backend.split.parts import Part


class Call(NamedTuple):
    run: Callable[..., Any]
    arguments: list[int]
    freed: list[int]
    """The values that nothing reads afterwards."""


class Linked:
    """Values are numbered: the graph's inputs, and then each part's results."""

    def __init__(self, flow: Dataflow, compiled: list[tuple[Part, Callable[..., Any]]]) -> None:
        passed = {node: number for number, node in enumerate(flow.inputs)}
        returned, count = dict(passed), len(passed)
        last_reader: dict[int, Call] = {}
        self._calls = []
        for part, run in compiled:
            if part.is_plain_inference():  # the wrappers would be 4% of a decoding step
                run = torch_private.without_wrappers(run, len(part.passed))
            call = Call(run, [passed[node] for node in part.arguments], [])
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
        for run, arguments, freed in self._calls:
            values += run(*map(value, arguments))
            for number in freed:
                values[number] = None
        return list(map(value, self._results))


def _named(result: fx.Node, flow: Dataflow) -> fx.Node:
    return result if nodes.is_size(result) else flow.origin(result)
