"""Finding the layers of a graph: runs of calls that repeat back to back.

This only proposes cuts. Which parts share code is settled by their signatures.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor, fx, nn

from mylib.compile_backend import dynamo_nodes, torch_private
from mylib.compile_backend.split.dataflow import Dataflow

LEAST_SAVED_CALLS = 96
"""Each part is a run of Inductor and the C++ compiler, which takes as long as some dozen calls."""
_LEAST_CALLS = 16  # smaller blocks go into one part together, as each part costs time at run time


class Run(NamedTuple):
    start: int
    stop: int
    period: int


class Repeats:
    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        numbers: dict[object, int] = {}
        self._tokens = np.array([numbers.setdefault(_token(x), len(numbers)) for x in flow.calls])
        self._calls_before = np.cumsum([0, *map(_calls_in, flow.calls)])

    def size(self, start: int, stop: int) -> int:
        """The number of calls, with those in subgraphs."""
        return int(self._calls_before[stop] - self._calls_before[start])

    def exist(self) -> bool:
        return bool(self._runs(0, len(self._tokens)))

    def cuts(self, costs: np.ndarray, start: int, stop: int) -> list[int]:
        """A layer may itself consist of repeats, as where each sixth has global attention."""
        for run in self._runs(start, stop):
            if found := self._cheapest_cuts(run, costs):
                bounds = sorted({start, *found, stop})
                within = (self.cuts(costs, *pair) for pair in itertools.pairwise(bounds))
                return sorted([*bounds[1:-1], *itertools.chain(*within)])
        return []

    def _runs(self, start: int, stop: int) -> list[Run]:
        """Those that are worth cutting, the one that saves most first."""
        if self.size(start, stop) <= LEAST_SAVED_CALLS:
            return []
        saved = {}
        for run in _tandem_repeats(self._tokens[start:stop]):
            first, last = start + run.start, start + run.stop
            period = run.period * math.ceil(_LEAST_CALLS / self.size(first, first + run.period))
            if first + 2 * period <= last and self._has_weights(last - period, last):
                saved[Run(first, last, period)] = self.size(first + period, last)
        worthwhile = (run for run, calls in saved.items() if calls >= LEAST_SAVED_CALLS)
        return sorted(worthwhile, key=lambda run: -saved[run])

    def _has_weights(self, start: int, stop: int) -> bool:
        """An unrolled iteration, such as Sinkhorn's, is no layer. It may well be a user's op."""
        calls = set(self._flow.calls[start:stop])
        operands = {source for node in calls for source in node.all_input_nodes}
        values = {x: dynamo_nodes.example(x) for x in operands if x.op == "placeholder"}
        return any(
            isinstance(value, nn.Parameter) or calls.issuperset(node.users)
            for node, value in values.items()
            if isinstance(value, Tensor) and value.ndim > 1
        )

    def _cheapest_cuts(self, run: Run, costs: np.ndarray) -> list[int]:
        """One in each period. The costs are compared in the middle, where every layer is alike."""
        middle = run.start + max(0, (run.stop - run.start) // run.period - 2) // 2 * run.period
        phase = min(range(run.period), key=lambda shift: costs[middle + run.period + shift])
        cuts = range(run.start + phase, run.stop + 1, run.period)
        legal = [cut for cut in cuts if math.isfinite(costs[cut])]
        return legal if len(legal) > 2 else []


def _tandem_repeats(tokens: np.ndarray) -> Iterator[Run]:
    """Each longest stretch that holds its period twice. Some token occurs once in a period."""
    order = np.argsort(tokens, kind="stable")
    gaps = np.diff(order)[np.diff(tokens[order]) == 0]
    for period in np.unique(gaps).tolist():
        repeats = tokens[:-period] == tokens[period:]
        edges = np.flatnonzero(np.diff(repeats, prepend=False, append=False)).reshape(-1, 2)
        for start, stop in edges[edges[:, 1] - edges[:, 0] >= period].tolist():
            yield Run(start, stop + period, period)


def _token(node: fx.Node) -> object:
    """Equal for the same call in two layers, whose dynamic sizes may have different symbols.

    Texts count for nothing: a GGUF model's layers take turns in the formats of their weights.
    """
    results = torch_private.tensors_within(dynamo_nodes.example(node))
    sizes = [torch_private.expression(size) for x in results for size in x.shape]
    arguments = fx.node.map_aggregate(
        (node.args, node.kwargs), lambda x: type(x).__name__ if isinstance(x, fx.Node | str) else x
    )
    return node.target, repr(arguments), *(x if isinstance(x, int) else ... for x in sizes)


def _calls_in(node: fx.Node) -> int:
    return 1 + sum(len(inner.graph.nodes) for inner in dynamo_nodes.subgraphs(node))
