"""The part of a region that can be one op: a function of some tensors, with one result."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.form.normalize import op_name
from mylib.compile_backend.match.sites import is_view
from mylib.tools.errors import BadInput

CAST = "convert_element_type"
_SMALL_SIZES = 3, 5, 35, 6, 9, 10, 11, 12  # none divides a vector
ORDINARY = ("add", "sub", "mul", "div", CAST, "clone", "full", "where", "iota")
"""Steps that say little about a region."""


@dataclass(frozen=True)
class Outline:
    name: str
    inputs: list[fx.Node]
    nodes: list[fx.Node]
    """The last is the result."""
    names: dict[fx.Node, str]
    shapes: list[tuple[int, ...]]
    """Of the example."""


def outline_of(region: Sequence[fx.Node]) -> Outline:
    results = [user for node in region for user in node.users if user.target is operator.getitem]
    usable = sorted(filter(_is_usable, {*region, *results}))
    roots = [node for node in usable if _is_float(node) and not is_view(node)]
    cones = [cone for root in roots if any(map(_is_float, _inputs(cone := _cone(root, usable))))]
    if not cones:
        raise BadInput(
            "No part of this region can be an op, which needs ATen steps from floats to floats, "
            "with no indices, writes or random numbers. Choose another region."
        )
    nodes = max(cones, key=_worth)
    inputs = sorted(_inputs(nodes), key=lambda node: not _is_float(node))
    names = dict(
        zip(inputs, ["x", "y", "z", *(f"x{i}" for i in range(3, len(inputs)))], strict=False)
    )
    names |= {node: f"t{i}" for i, node in enumerate(nodes)}
    telling = [op_name(x).strip("_") for x in nodes if _computes(x)]
    name = f"fused_{min(telling, key=lambda name: name in ORDINARY, default='op')}"
    return Outline(name, inputs, nodes, names, _example_shapes(inputs, nodes))


def arguments(node: fx.Node) -> tuple[Any, Any]:
    """With plain numbers for symbolic sizes."""
    return fx.map_arg(
        (node.args, node.kwargs), lambda x: x if _tensors(x) else torch_private.hint(x.meta["val"])
    )


def run(nodes: Sequence[fx.Node], given: Mapping[fx.Node, Any]) -> dict[fx.Node, Any]:
    values = dict(given)
    for node in nodes:
        args, kwargs = fx.map_arg(arguments(node), values.__getitem__)
        values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return values


def is_elementwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or op_name(node) == CAST


def _tensors(node: fx.Node) -> list[Tensor]:
    return torch_private.tensors_within(node.meta.get("val"))


def _is_float(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.is_floating_point()


def _computes(node: fx.Node) -> bool:
    return node.target is not operator.getitem and not is_view(node)


def _is_usable(node: fx.Node) -> bool:
    """An example's random indices could be out of range, so nothing that takes any is."""
    if node.target is operator.getitem:
        return _is_usable(node.all_input_nodes[0])
    operands = [x for source in node.all_input_nodes for x in _tensors(source)]
    is_known = (torch_private.qualified_name(node.target) or "").startswith("aten::")
    takes_indices = any(x.dtype in (torch.int32, torch.int64) for x in operands)
    return (
        (is_known or op_name(node) == CAST)
        and bool(_tensors(node))
        and torch_private.has_hints([*operands, *_tensors(node)])
        and (is_elementwise(node) or not takes_indices)
        and not (torch_private.mutates(node) or torch_private.is_random(node))
    )


def _cone(root: fx.Node, usable: list[fx.Node]) -> list[fx.Node]:
    """The root and what nothing else reads, but for views of the inputs, which fix sizes."""
    cone = {root}
    for node in reversed(usable):
        if node.users and all(
            user in cone or not (user.users or user.op == "output") for user in node.users
        ):
            cone |= {node} if not cone.isdisjoint(node.users) else set()
    kept: list[fx.Node] = []
    for node in sorted(cone):
        if not is_view(node) or any(source in kept for source in node.all_input_nodes):
            kept.append(node)
    # One result of several is an input as it is.
    return [x for x in kept if x.target is not operator.getitem or x.args[0] in kept]


def _inputs(nodes: list[fx.Node]) -> list[fx.Node]:
    read = dict.fromkeys(x for node in nodes for x in node.all_input_nodes)
    return [x for x in read if x not in nodes and _tensors(x)]


def _worth(nodes: list[fx.Node]) -> int:
    """How many elements they read, where a step that is not elementwise counts for several."""
    return sum(
        math.prod(torch_private.hint(tuple(x.shape))) * (1 if is_elementwise(node) else 4)
        for node in filter(_computes, nodes)
        for source in node.all_input_nodes
        for x in _tensors(source)
    )


def _example_shapes(inputs: list[fx.Node], nodes: list[fx.Node]) -> list[tuple[int, ...]]:
    """Small ones, where no node names a size. Equal sizes stay equal."""
    shapes = [torch_private.hint(tuple(node.meta["val"].shape)) for node in inputs]
    sizes = dict.fromkeys(n for shape in shapes for n in shape if n > 1)
    smaller = dict(zip(sizes, itertools.chain(_SMALL_SIZES, itertools.count(13)), strict=False))
    small = [tuple(smaller.get(n, n) for n in shape) for shape in shapes]
    with torch_private.fresh_fake_mode():
        fakes = {
            node: torch.empty(shape, dtype=node.meta["val"].dtype, device=node.meta["val"].device)
            for node, shape in zip(inputs, small, strict=True)
        }
        try:
            fits = run(nodes, fakes)[nodes[-1]].numel() > 0
        except (RuntimeError, IndexError, ValueError, AssertionError):
            fits = False
    return small if fits else shapes
