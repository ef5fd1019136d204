"""A graph as a sequence of parts, of which each distinct one is compiled once."""

from __future__ import annotations

import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.report.decisions import Place
from mylib.compile_backend.split import boundaries, modes, repeats, whole
from mylib.compile_backend.split.dataflow import Dataflow
from mylib.compile_backend.split.linking import Code, Linked
from mylib.compile_backend.split.parts import Boundaries, Part
from mylib.compile_backend.split.signature import signature
from mylib.compile_backend.split.symbols import Inexpressible

_logger = logging.getLogger("mylib")


@dataclass(frozen=True)
class _Compiled:
    code: Code
    places: list[Place]
    assumptions: torch_private.Assumptions


class Layers:
    def __init__(self, shared: Boundaries, parts: list[tuple[Part, Hashable]]) -> None:
        self._boundaries, self._parts = shared, parts

    def compile(
        self,
        inputs: Sequence[Any],
        compile_part: Callable[[fx.GraphModule, list[Any]], Code],
        in_order: bool,
    ) -> Callable[..., Any]:
        """Gives what stands for the whole graph.

        Unless `in_order`, the layers go first. They are then timed while no compiler runs, and
        what they need is built while the other parts are compiled.
        """
        given = dict(zip(self._boundaries.flow.inputs, inputs, strict=True))
        compiled: defaultdict[Hashable, list[_Compiled]] = defaultdict(list)
        counts = Counter(key for _, key in self._parts)
        layers_first = sorted(self._parts, key=lambda pair: counts[pair[1]] == 1)
        calls = []
        for part, key in self._parts if in_order else layers_first:
            if torch_private.were_replaced(part.numbers.symbols):  # by an earlier part's compile
                part = Part(self._boundaries, part.start, part.stop)
                key = signature(part)
            own, symbols = part.places, part.numbers.symbols
            for other in compiled[key]:
                moved = dict(zip(other.places, own, strict=True))
                if other.assumptions.extend_to(symbols) and other.code.reuse(moved):
                    code = other.code
                    break
            else:
                with torch_private.collecting_assumptions(symbols) as assumptions:
                    code = compile_part(part.module(), part.example_inputs(given))
                compiled[key].append(_Compiled(code, own, assumptions))
            calls.append((part, code))
        count = sum(map(len, compiled.values()))
        _logger.info("The graph runs as %d parts, of which %d were compiled.", len(calls), count)
        calls.sort(key=lambda call: call[0].start)
        return Linked(self._boundaries.flow, calls).as_one_plan()


def find(module: fx.GraphModule, config: dict[str, Any]) -> Layers | None:
    """Or nothing, where the graph is to be compiled whole."""
    flow = Dataflow(module.graph)
    found = repeats.Repeats(flow)
    if not found.exist():
        return None
    if reason := whole.why_by_settings(module, config) or whole.why_by_content(flow):
        _logger.info("The graph is compiled whole, since %s.", reason)
        return None
    try:
        return _layers(flow, found)
    except Inexpressible as problem:
        _logger.info("The graph is compiled whole, since a part could not compute %s.", problem)
        return None


def _layers(flow: Dataflow, found: repeats.Repeats) -> Layers | None:
    mode_at, end = modes.before_each(flow.calls), len(flow.calls)
    cuts = [0, *found.cuts(boundaries.costs(flow, mode_at), 0, end), end]
    shared = Boundaries(flow, mode_at, cuts)
    parts = [Part(shared, *bounds) for bounds in itertools.pairwise(cuts)]
    keys = list(map(signature, parts))
    counts = Counter(keys)
    sizes = {key: found.size(x.start, x.stop) for x, key in zip(parts, keys, strict=True)}
    if sum(sizes[key] * (count - 1) for key, count in counts.items()) < repeats.LEAST_SAVED_CALLS:
        _logger.info("The graph is compiled whole, since too few of its layers are equal.")
        return None
    chosen = []
    pairs = zip(parts, keys, strict=True)
    for is_shared, group in itertools.groupby(pairs, lambda pair: counts[pair[1]] > 1):
        neighbours = list(group)
        if not is_shared and len(neighbours) > 1:  # a cut between these would save nothing
            joined = Part(shared, neighbours[0][0].start, neighbours[-1][0].stop)
            neighbours = [(joined, signature(joined))]
        chosen += neighbours
    return Layers(shared, chosen)
