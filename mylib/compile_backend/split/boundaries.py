"""What it costs to cut a graph before each of its calls. An illegal cut costs infinity."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
from torch import fx

from mylib.compile_backend import dynamo_nodes, torch_private
from mylib.compile_backend.dynamo_nodes import example, storages
from mylib.compile_backend.split import modes, nodes
from mylib.compile_backend.split.dataflow import Dataflow

Span = tuple[int, int]
"""The positions of two calls. It stands for every cut between them."""


def costs(flow: Dataflow, mode_at: list[modes.Mode]) -> np.ndarray:
    """The bytes that cross each cut, weighted by the fusion that is lost there."""
    owners = Counter(
        storage
        for node in (*flow.inputs, *flow.calls)
        if flow.origin(node) is node and not flow.is_view(node) and _is_plain(node)
        for storage in storages(example(node))
    )
    total = np.zeros(len(flow.calls) + 1)
    for node, last in flow.last_use.items():
        mode = mode_at[flow.position[node]]
        if id(example(node)) in flow.restyled or not _keeps_gradient(node, mode, mode_at[0]):
            cost = math.inf
        elif flow.is_view(node) or modes.is_tracked(node):
            continue
        elif _is_plain(node) and all(owners[x] == 1 for x in storages(example(node))):
            cost = _cost_of_passing(node)
        else:
            cost = math.inf
        total[flow.position[node] + 1 : last + 1] += cost
    illegal = (
        _spans_of_writes(flow),
        _spans_without_gradient(flow, mode_at),
        _span_of_unknown_state(flow),
    )
    for first, last in itertools.chain(*illegal):
        total[first + 1 : last + 1] = math.inf
    return total


def _is_plain(node: fx.Node) -> bool:
    value = example(node)
    return (
        nodes.is_ordinary_tensor(value)
        and torch_private.is_dense(value)
        and torch_private.hint(value.storage_offset()) == 0
    )


def _keeps_gradient(node: fx.Node, mode: modes.Mode, outermost: modes.Mode) -> bool:
    """Tensors are passed on, and views are made again, in the grad mode of the whole graph."""
    return mode.has_grad == outermost.has_grad or not dynamo_nodes.needs_gradient(node)


def _cost_of_passing(node: fx.Node) -> float:
    """A tensor that several calls read is stored anyway. Elementwise work could be an epilogue."""
    value = example(node)
    size = torch_private.hint(value.numel()) * value.element_size()
    if len(node.users) > 1:
        return size
    return size * (3 if any(map(nodes.is_elementwise, node.users)) else 2)


def _spans_of_writes(flow: Dataflow) -> Iterator[Span]:
    """In training, one part may have saved the value that another would overwrite."""
    trains = any(map(dynamo_nodes.needs_gradient, flow.calls))
    given = storages(list(map(example, flow.inputs)))
    uses: defaultdict[int, list[int]] = defaultdict(list)
    for index, node in enumerate(flow.calls):
        for storage in storages(list(map(example, (node, *node.all_input_nodes)))):
            uses[storage].append(index)
    for storage, last in flow.last_write.items():
        if storage not in given and (trains or storage in flow.exposed):
            yield uses[storage][0], last
        elif storage in given and trains:
            yield uses[storage][0], uses[storage][-1]


def _spans_without_gradient(flow: Dataflow, mode_at: list[modes.Mode]) -> Iterator[Span]:
    """If no gradient came back across a cut, zeros would, and zero times infinity is NaN."""
    reached = set(flow.graph.output_node().all_input_nodes)
    last_gradient: dict[fx.Node, int] = {}
    for index, node in reversed(list(enumerate(flow.calls))):
        if node in reached and mode_at[index].has_grad and dynamo_nodes.needs_gradient(node):
            reached.update(node.all_input_nodes)
            for operand in filter(dynamo_nodes.needs_gradient, flow.operands(node)):
                for needed in flow.chain(operand):
                    last_gradient.setdefault(needed, index)
    for node, last in flow.last_use.items():
        if dynamo_nodes.needs_gradient(node) and not flow.is_view(node):
            yield last_gradient.get(node, flow.position[node]), last


def _span_of_unknown_state(flow: Dataflow) -> Iterator[Span]:
    """Any other switch, such as that of `vmap` or of a stream, stays with those that undo it."""
    switches = [
        index
        for index, node in enumerate(flow.calls)
        if nodes.may_switch_state(node) and not modes.is_tracked(node)
    ]
    if switches:
        yield switches[0], switches[-1]
