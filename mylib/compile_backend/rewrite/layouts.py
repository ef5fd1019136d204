"""Letting a layout of our own pass from one kernel to the next.

The rewriter copies each result back to eager's layout. Here that copy moves behind every node
whose values do not depend on strides, so that it stays only where a view, a foreign op or the
caller could tell. It vanishes where the next reader is one of our calls.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.form.normalize import op_name
from mylib.compile_backend.match import views

aten = torch.ops.aten

_VIEWS = frozenset({"permute", "slice", "select", "squeeze", "unsqueeze", "expand"})
_SPLITS = frozenset({"split", "split_with_sizes"})
_COMPUTED = frozenset(
    {
        *("convert_element_type", "cat", "constant_pad_nd", "_unsafe_index"),
        *("sum", "mean", "amax", "var_mean", "convolution"),
        *("avg_pool2d", "_adaptive_avg_pool2d", "prims::_low_memory_max_pool_with_offsets"),
    }
)
_IN_BACKWARD = frozenset(
    {"getitem", "view", "reshape", "mm", "bmm", "slice_scatter", "select_scatter"}
)


def in_layout(want: Tensor, have: Tensor, new: fx.Node, call: Any) -> fx.Node:
    """`new`, whose value is like `have`, with its axes in memory as those of `want` lie."""
    return _in_order(_axis_order(want), have, new, call)


def pass_on(
    graph: fx.Graph,
    copies: Mapping[fx.Node, fx.Node],
    calls: Collection[fx.Node],
    insert: Callable[..., fx.Node],
) -> None:
    """`copies` maps a copy in eager's layout to its source. `calls` take any layout."""
    ours = {copy: source for copy, source in copies.items() if copy.users}
    made = {node for copy in ours for node in _parts_of(copy)}
    # The backward pass gets a result for free. It would compute a twin in our layout again, from
    # inputs that eager does not save, and which the caller may write to.
    is_training = torch_private.is_joint(graph)
    for node in [node for node in graph.nodes if node not in made]:
        call = functools.partial(insert, node, node)
        if node in calls:
            node.args = fx.map_arg(node.args, lambda x: ours.get(x, x))
            ours.update(_prefer_own_layout(node, call))
            torch_private.propagate(node)
        elif not ours.keys().isdisjoint(node.all_input_nodes) and _ignores_strides(node):
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: ours.get(x, x))
            ours[node] = new = call(node.target, *args, **kwargs)
            # A view stays on eager's copy too: it may be returned, and share that memory.
            if isinstance(want := node.meta["val"], Tensor) and not _is_view(node):
                copy = in_layout(want, new.meta["val"], new, call)
                node.replace_all_uses_with(copy)
                if copy is not new and not (is_training and _is_returned(copy)):
                    ours[copy] = new


def propagate(
    graph: fx.Graph,
    eagers: Mapping[fx.Node, Tensor],
    calls: Collection[fx.Node],
    insert: Callable[..., fx.Node],
) -> None:
    """Lets gradients keep the op's layout. `eagers` has the values that later nodes were traced on.

    `calls` take any layout. A node that may count on its input's gets a copy in eager's.
    """
    changed = {
        node: old for node, old in eagers.items() if _strides(old) != _strides(node.meta["val"])
    }
    for node in list(graph.nodes):
        if node.op == "output" or not (sources := changed.keys() & node.all_input_nodes):
            continue
        if node in calls or op_name(node) in _IN_BACKWARD or _ignores_strides(node):
            node.target = aten.reshape.default if node.target is aten.view.default else node.target
            old = node.meta["val"]
            torch_private.propagate(node)
            if _strides(old) != _strides(node.meta["val"]):
                changed.setdefault(node, old)
        else:
            for source in sources:
                call = functools.partial(insert, node, node)
                copy = in_layout(changed[source], source.meta["val"], source, call)
                node.replace_input_with(source, copy)


def _is_returned(node: fx.Node) -> bool:
    return any(user.op == "output" for user in node.users)


def _strides(value: Any) -> str:
    return str([x.stride() for x in torch_private.tensors_within(value)])


def pin_visible_strides(graph: fx.Graph, insert: Callable[..., fx.Node]) -> None:
    """Inductor would lay a loop's result out like its inputs.

    `as_strided` cannot pin it. Inductor later drops steps such as `* 1`, and it would then read the
    wrong elements of a view.
    """
    parts = [node for node in graph.nodes if views.is_part(node) and views.shows_strides(node)]
    for base in dict.fromkeys(views.back_to_base(part)[-1] for part in parts):
        if base.op == "call_function" and not torch_private.mutates(base) and not _has_gaps(base):
            call, users = functools.partial(insert, base.next, base), [*base.users]
            pinned = call(torch_private.force_stride_order, base, _strides_of(base, call))
            base.replace_all_uses_with(pinned, users.__contains__)


def _has_gaps(node: fx.Node) -> bool:
    value = node.meta["val"]
    return torch_private.has_hints([value]) and not torch_private.is_dense(value)


def _strides_of(node: fx.Node, call: Any) -> list[Any]:
    return [
        call(aten.sym_stride.int, node, dim) if torch_private.is_symbolic(step) else step
        for dim, step in enumerate(node.meta["val"].stride())
    ]


def _prefer_own_layout(node: fx.Node, call: Any) -> dict[fx.Node, fx.Node]:
    """Inductor's loop can write the first operand as the call wants it, which saves a pass."""
    if not isinstance(x := node.args[0], fx.Node):
        return {}
    source = x
    while _is_view(source) or op_name(source) in ("view", "reshape"):
        source = source.all_input_nodes[0]
    if _ignores_strides(source):
        value = x.meta["val"]
        node.update_arg(0, _in_order([0, *range(2, value.ndim), 1], value, x, call))
    return {} if node.args[0] is x else {x: node.all_input_nodes[0]}


def _ignores_strides(node: fx.Node) -> bool:
    if op_name(node) == "getitem":
        return _ignores_strides(node.all_input_nodes[0])
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_known = is_pointwise or op_name(node) in _VIEWS | _SPLITS | _COMPUTED
    return is_known and not (torch_private.mutates(node) or torch_private.is_random(node))


def _is_view(node: fx.Node) -> bool:
    if op_name(node) == "getitem":
        return op_name(node.all_input_nodes[0]) in _SPLITS
    return op_name(node) in _VIEWS | _SPLITS


def _parts_of(copy: fx.Node) -> list[fx.Node]:
    clone = copy.all_input_nodes[0]
    return [copy, clone, clone.all_input_nodes[0]]


def _in_order(order: list[int], have: Tensor, new: fx.Node, call: Any) -> fx.Node:
    shape = torch_private.hint(have.shape)
    if [dim for dim in order if shape[dim] != 1] == [d for d in _axis_order(have) if shape[d] != 1]:
        return new
    permuted = call(aten.permute.default, new, order)
    dense = call(aten.clone.default, permuted, memory_format=torch.contiguous_format)
    return call(aten.permute.default, dense, [order.index(dim) for dim in range(have.ndim)])


def _axis_order(tensor: Tensor) -> list[int]:
    """Outermost axis first."""
    strides = torch_private.hint(tensor.stride())
    return sorted(range(tensor.ndim), key=lambda dim: -(strides[dim] or 0))
