"""Which guards on a module depend on nothing but the shallow state of which objects."""

from __future__ import annotations

import dataclasses
import enum
import inspect
from collections import Counter, OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from mylib.runtime.guards import torch_private
from mylib.runtime.guards.torch_private import Edge, Node

_ATOMS = {type(None), bool, int, float, str, torch.dtype, torch.device}
_DICTS = (dict, OrderedDict)
_ON_IDENTITY = {
    "ID_MATCH",
    "NONE_MATCH",
    "NOT_NONE",
    "TRUE_MATCH",
    "FALSE_MATCH",
    "OBJECT_ALIASING",
}
_ON_OBJECTS = _ON_IDENTITY | {"TYPE_MATCH"}
_ON_CONTAINERS = _ON_OBJECTS | {"DICT_LENGTH", "DICT_CONTAINS", "LENGTH_CHECK"}
_ON_CONSTANTS = _ON_CONTAINERS | {"EQUALS_MATCH"}
_ON_TENSORS = _ON_OBJECTS | {"TENSOR_MATCH", "DIMENSION_DYNAMIC_MARKING_GUARD", "NO_HASATTR"}
_UNKNOWN = object()


class Coverage:
    """A guard, an accessor or a type that it does not know stays with Dynamo."""

    def __init__(self, root: Node, modules: list[tuple[Node, nn.Module]]) -> None:
        self.watched: dict[int, Any] = {}
        """By id. Each comes after one that holds it, but for the modules and what is `kept`."""
        self.kept: list[Any] = []
        """What must stay alive, so that its address means the same. None of it holds a tensor."""
        self.covered: list[Node] = []
        """The subtrees that pass for as long as the watched objects are unchanged."""
        self._values: dict[int, tuple[Node, Any, set[str]]] = {}
        self._edges: dict[int, list[Edge]] = {}
        for node, module in modules:
            self._follow(node, module)
        self._sides = Counter[int]()
        self._aliasing: list[Any] = []
        self._count_unwatched_sides(root)
        for node, _ in modules:
            if self._is_covered(node):
                self.covered.append(node)

    def _follow(self, node: Node, value: Any) -> None:
        allowed = self._watch(value)
        self._values[id(node)] = node, value, allowed
        self._edges[id(node)] = list(torch_private.edges(node))
        for edge in self._edges[id(node)] if allowed is not _ON_IDENTITY else ():
            if edge.accessor == "InnerNames" and "SUBCLASS_METADATA" in allowed:
                self._values[id(edge.node)] = edge.node, None, _ON_CONSTANTS
                self._edges[id(edge.node)] = list(torch_private.edges(edge.node))
            elif (inner := _accessed(edge, value)) is not _UNKNOWN:
                self._follow(edge.node, inner)

    def _watch(self, value: Any) -> set[str]:
        """Gives the kinds of guard that this covers."""
        if _is_constant(value):
            self.kept.append(value)
            return _ON_CONSTANTS
        if type(value) in (list, tuple) or _is_dict(value):
            self._add(value)
            return _ON_CONTAINERS
        if isinstance(value, nn.Module):
            self._add_instance(value)
            return _ON_OBJECTS
        if type(value) in (Tensor, nn.Parameter) and _is_strided(value):
            self._add_instance(value)
            return _ON_TENSORS
        if _is_torchaos(value) and _is_strided(value):
            return _ON_TENSORS | ({"SUBCLASS_METADATA"} if self._watch_deeply(value) else set())
        return _ON_IDENTITY

    def _watch_deeply(self, value: Any) -> bool:
        """torchao flattens a tensor from its attributes, by the lists of names in its class."""
        if isinstance(value, Tensor) and not _is_torchaos(value):
            return self._watch(value) is _ON_TENSORS
        if isinstance(value, Tensor) or dataclasses.is_dataclass(type(value)):
            if not hasattr(value, "__dict__"):
                return False
            self._add_instance(value)
            return all([*map(self._watch_deeply, vars(value).values())])
        allowed = self._watch(value)
        is_list = type(value) is list and all(map(self._watch_deeply, value))
        return allowed is _ON_CONSTANTS or is_list

    def _add_instance(self, value: Any) -> None:
        self._add(value)
        self._add(vars(value))
        if id(kind := type(value)) not in self.watched:
            getattr(kind, "forward", None)  # a lookup gives a changed type its next version
            self._add(kind)
            for names in _lists_of_names(kind) if _is_torchaos(value) else ():
                self.kept.append(names)
                self._add(names)

    def _add(self, value: Any) -> None:
        if id(value) not in self.watched:
            self.watched[id(value)] = value
            if type(value) in _DICTS:
                self.kept += value

    def _count_unwatched_sides(self, node: Node) -> None:
        """Two values stay one object only if both places are watched."""
        if id(node) not in self._values:
            guards = [x for kind, x in torch_private.guards_of(node) if kind == "OBJECT_ALIASING"]
            self._aliasing += guards  # or their ids would be used again
            self._sides.update(map(id, guards))
        known = self._edges.get(id(node))
        for edge in torch_private.edges(node) if known is None else known:
            self._count_unwatched_sides(edge.node)

    def _is_covered(self, node: Node) -> bool:
        """If it is not, its covered children are noted."""
        if id(node) not in self._values:
            return False
        allowed, children = self._values[id(node)][2], [x.node for x in self._edges[id(node)]]
        covered = list(filter(self._is_covered, children))
        if len(covered) == len(children) and all(
            kind in allowed and id(guard) not in self._sides
            for kind, guard in torch_private.guards_of(node)
        ):
            return True
        self.covered += covered
        return False


def _accessed(edge: Edge, value: Any) -> Any:
    """What Dynamo's accessor gives, if it reads only the watched state of `value`."""
    accessor, argument, _ = edge
    if type(value) in _DICTS:
        if accessor == "DictGetItem":
            return value.get(argument, _UNKNOWN)
        if accessor in ("Key", "Value") and argument < len(value):
            return list(dict.items(value))[argument][accessor == "Value"]
    elif type(value) in (list, tuple):
        if accessor in ("ListGetItem", "TupleGetItem") and argument < len(value):
            return value[argument]
    elif isinstance(value, nn.Module | Tensor):
        if accessor == "GetGenericDict":
            return vars(value)
        if accessor == "GetAttr" and _is_read_from_the_instance(type(value), argument):
            return vars(value).get(argument, _UNKNOWN)
    return _UNKNOWN


def _is_read_from_the_instance(kind: type, name: str) -> bool:
    is_overridden = inspect.isfunction(kind.__getattribute__)
    return not is_overridden and not any(name in vars(base) for base in kind.__mro__)


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(_is_constant, value))
    return type(value) in _ATOMS or isinstance(value, enum.Enum)


def _is_dict(value: Any) -> bool:
    return type(value) in _DICTS and all(type(key) in (str, int) for key in value)


def _is_strided(tensor: Tensor) -> bool:
    with torch_private.without_overrides():
        return tensor.layout == torch.strided and not tensor.is_nested


def _is_torchaos(value: Any) -> bool:
    flatten = getattr(type(value), "__tensor_flatten__", None)
    is_base = getattr(flatten, "__qualname__", "") == "TorchAOBaseTensor.__tensor_flatten__"
    return is_base and type(value).__module__.startswith("torchao.")


def _lists_of_names(kind: type) -> list[list[str]]:
    found = (getattr(kind, name) for name in dir(kind) if name.endswith("_names"))
    return [names for names in found if type(names) is list]
