"""Moving calls to the tokens that are needed."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx

from mylib.compile_backend import dynamo_nodes, torch_private
from mylib.compile_backend.dynamo_nodes import example, name_of
from mylib.compile_backend.split import nodes
from mylib.compile_backend.split.symbols import Numbers
from mylib.compile_backend.unpad import axes
from mylib.compile_backend.unpad.axes import Axes, Key
from mylib.compile_backend.unpad.layouts import Call, Layout, Packed
from mylib.compile_backend.unpad.liveness import Liveness


class Rewrite:
    """Each call that moves gets a twin in its layout, and its other readers get that unpacked.

    A view is made in either form only where it is read, so what attention reads is unpacked once.
    """

    def __init__(
        self, graph: fx.Graph, liveness: Liveness, layouts: Mapping[fx.Node, Layout]
    ) -> None:
        """`layouts` has each call that is needed in part, whether it moves or not."""
        self._graph, self._liveness, self._layouts = graph, liveness, layouts
        self._start = next(node for node in graph.nodes if node.op != "placeholder")
        self._numbers = Numbers(nodes.symbol_inputs(graph).__getitem__, self._size)
        self._packed: dict[tuple[fx.Node, Layout, Axes], fx.Node] = {}
        self._unpacked: dict[fx.Node, fx.Node] = {}
        self._without_dead_queries: dict[fx.Node, fx.Node] = {}

    def run(self, moved: set[fx.Node]) -> None:
        before = list(self._graph.nodes)
        unset: set[fx.Node] = set()  # calls that have run on the zeros of dead tokens
        for node in before:
            for key, value in axes.arguments(node).items():
                if (node, key) in self._liveness.masked and value in unset:
                    self._clear(node, key, value)
            if node in moved:
                self._move(node)
            elif isinstance(layout := self._layouts.get(node), Packed):
                if any(x in moved or x in unset for x in node.all_input_nodes):
                    unset.add(node)
                if name_of(node) == axes.ATTENTION and node in self._liveness.operands:
                    self._hide_dead_queries(node, layout)
        for old, new in self._unpacked.items():
            old.replace_all_uses_with(new)
        kept = set(before) - moved
        for node in reversed(self._graph.nodes):
            if not node.users and node not in kept:
                self._graph.erase_node(node)

    def _move(self, node: fx.Node) -> None:
        layout, own = self._layouts[node], self._axes(node)
        given = axes.arguments(node)
        for key, operand_axes in self._liveness.operands[node].items():
            if key in given:
                pack = functools.partial(self._pack, layout, operand_axes)
                given[key] = fx.map_arg(given[key], pack)
        args = tuple(value for key, value in given.items() if isinstance(key, int))
        kwargs = {key: value for key, value in given.items() if isinstance(key, str)}
        with self._calls_after(node) as call:
            if axes.is_view(node):
                twin = self._view(node, args, kwargs, call)
            else:
                twin = self._computed(node, args, kwargs)
                self._unpacked[node] = self._unpack(twin, node, call)
        self._packed[node, layout, own] = twin

    def _view(self, node: fx.Node, args: Any, kwargs: Any, call: Call) -> fx.Node:
        if axes.hands_back(node):
            return args[0]
        if name_of(node) in axes.RESHAPES or name_of(node) == "expand":
            shape = self._numbers.value(tuple(self._shape(node)))
            return call("expand" if name_of(node) == "expand" else "reshape", args[0], shape)
        return call(node.target, *args, **kwargs)

    def _computed(self, node: fx.Node, args: Any, kwargs: Any) -> fx.Node:
        """It is not run here, since that would need the autocast state at its place."""
        if axes.writes(node):  # the twin of its target may be a view of another tensor
            twin = self._graph.call_method(axes.WRITES[name_of(node)], args, kwargs)
        else:
            twin = self._graph.create_node(node.op, node.target, args, kwargs)
        twin.meta = dict(node.meta)
        shape, order = self._shape(node), dynamo_nodes.memory_order(example(node))
        dense = torch_private.empty_fake([shape[axis] for axis in order], example(node))
        dynamo_nodes.set_example(twin, dense.permute(dynamo_nodes.inverse(order)))
        return twin

    def _pack(self, layout: Layout, own: Axes, node: fx.Node) -> fx.Node:
        """Next to its source, so that a table which all layers read leaves them equal."""
        if (node, layout, own) not in self._packed and axes.is_tensor(node):
            with self._calls_after(full := self._unpacked.get(node, node)) as call:
                self._packed[node, layout, own] = layout.pack(full, own, call)
        return self._packed.get((node, layout, own), node)

    def _unpack(self, twin: fx.Node, node: fx.Node, call: Call) -> fx.Node:
        """With the strides of `node`, on which later views count."""
        shape = self._numbers.value(tuple(example(node).shape))
        full = self._layouts[node].unpack(twin, self._axes(node), shape, call)
        order = dynamo_nodes.memory_order(example(node))
        dense = call("contiguous", call("permute", full, order))
        return call("permute", dense, dynamo_nodes.inverse(order))

    def _clear(self, reader: fx.Node, key: Key, node: fx.Node) -> None:
        """A weight of zero would not hide a NaN that the dead tokens' zeros have led to."""
        twin = self._pack(self._layouts[node], self._axes(node), node)
        with self._calls_after(reader.prev) as call:
            _set_argument(reader, key, self._unpack(twin, node, call))

    def _hide_dead_queries(self, attention: fx.Node, layout: Packed) -> None:
        """The kernel skips a block that the mask rules out."""
        mask = axes.argument(attention, 3, "attn_mask")
        is_batch_first = example(attention).ndim == 4 and self._axes(attention).batch in (None, -4)
        if mask is None or example(mask).dtype != torch.bool or not is_batch_first:
            return
        if mask not in self._without_dead_queries:
            with self._calls_after(mask) as call:
                dead = call(operator.getitem, layout.dead, (slice(None), None, slice(None), None))
                self._without_dead_queries[mask] = call(
                    "bitwise_and", mask, call("logical_not", dead)
                )
        key: Key = 3 if len(attention.args) > 3 else "attn_mask"
        _set_argument(attention, key, self._without_dead_queries[mask])

    def _axes(self, node: fx.Node) -> Axes:
        need = self._liveness.needs[node]
        assert need is not None
        return need.axes

    def _shape(self, node: fx.Node) -> list[Any]:
        return self._layouts[node].shape(example(node).shape, self._axes(node))

    @contextlib.contextmanager
    def _calls_after(self, place: fx.Node) -> Iterator[Call]:
        def call(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
            node = dynamo_nodes.add_call(self._graph, target, *args, **kwargs)
            dynamo_nodes.inherit(node, place)
            return node

        is_input = place.op == "placeholder"
        with self._graph.inserting_before(self._start if is_input else place.next):
            yield call

    def _size(self, target: Any, *args: Any) -> fx.Node:
        with self._graph.inserting_before(self._start):
            return dynamo_nodes.add_call(self._graph, target, *args)


def _set_argument(node: fx.Node, key: Key, value: fx.Node) -> None:
    if isinstance(key, int):
        node.update_arg(key, value)
    else:
        node.update_kwarg(key, value)
