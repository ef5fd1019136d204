"""All that the code of a part depends on. Parts share code only if their signatures are equal."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from mylib.compile_backend import dynamo_nodes, torch_private
from mylib.compile_backend.split import nodes
from mylib.compile_backend.split.parts import Part

_PLAIN = (bool, int, float, complex, str, torch.dtype, torch.device, torch.layout)
_PLAIN_TYPES = (*_PLAIN, torch.memory_format, type(None), type(...))


def signature(part: Part) -> Hashable:
    """It has the source lines too, since `mylib.disable` and reports go by them."""
    inputs = part.graph.find_nodes(op="placeholder")
    aliases: dict[int, int] = {}
    modules: dict[str, int] = {}
    return (
        tuple(_input(dynamo_nodes.example(node), part, aliases) for node in inputs),
        tuple(map(torch_private.is_static_input, inputs)),
        tuple(_structure(part.graph)),
        tuple((x.file, x.line, modules.setdefault(x.module, len(modules))) for x in part.places),
    )


def _structure(graph: fx.Graph) -> Iterator[Hashable]:
    index = {node: number for number, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        if node.op == "get_attr":
            yield _attribute(dynamo_nodes.attribute(node))
        elif node.op == "placeholder":
            yield node.op
        else:
            arguments = _argument((node.args, node.kwargs), index)
            yield node.op, node.target, arguments, _argument(nodes.directives(node), index)


def _attribute(value: Any) -> Hashable:
    if not isinstance(value, fx.GraphModule):
        return id(value)
    return tuple(_structure(value.graph)), _argument(nodes.directives(value), {})


def _argument(value: Any, index: Mapping[fx.Node, int]) -> Any:
    """Unlike `==`, this tells 1 from 1.0 and `True`, and 0.0 from -0.0."""
    if isinstance(value, fx.Node):
        return index[value]
    if isinstance(value, slice):
        return slice, _argument((value.start, value.stop, value.step), index)
    if isinstance(value, dict):
        return dict, _argument(list(value.items()), index)
    if isinstance(value, list | tuple):
        return type(value), *(_argument(item, index) for item in value)
    return type(value), repr(value) if type(value) in _PLAIN_TYPES else id(value)


def _input(value: Any, part: Part, aliases: dict[int, int]) -> Any:
    if not isinstance(value, Tensor):
        return type(value), part.numbers.renamed(value)
    inner, context = torch_private.flattened(value)
    return (
        (type(value), isinstance(value, torch.nn.Parameter), value.dtype, value.device),
        (value.requires_grad, value.is_leaf, value.is_conj(), value.is_neg()),
        tuple(map(part.numbers.renamed, dynamo_nodes.sizes_of(value))),
        value.ndim,
        tuple(aliases.setdefault(x, len(aliases)) for x in dynamo_nodes.storages(value)),
        tuple((name, _input(x, part, aliases)) for name, x in inner.items()),
        _state(context),
    )


def _state(value: Any) -> Hashable:
    """Of a subclass's context, which may be any object."""
    with contextlib.suppress(Exception):
        return pickle.dumps(value)
    return object()
