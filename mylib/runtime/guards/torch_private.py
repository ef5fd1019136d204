"""Dynamo's tree of guards. A node has guards on one value, and accessors that lead to others."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch._dynamo.guards import GuardManagerWrapper
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator

Node = Any
Check = Callable[[dict[str, Any]], bool]

_guards: Any = torch._C._dynamo.guards
without_overrides = torch._C.DisableTorchFunction
_ACCESSOR = re.compile(r"(\w+?)(?:GuardAccessor)(?:\((.*)\))?")


class Edge(NamedTuple):
    accessor: str
    """Such as `DictGetItem`. A dictionary whose order counts has `Key` and `Value`."""
    argument: Any
    node: Node


def edges(node: Node) -> Iterator[Edge]:
    if isinstance(node, _guards.DictGuardManager):
        for index, pair in node.get_key_value_managers().items():
            yield from (
                Edge(name, index, x) for name, x in zip(("Key", "Value"), pair, strict=True) if x
            )
    for accessor, child in zip(node.get_accessors(), node.get_child_managers(), strict=True):
        yield Edge(*_parsed(accessor.repr(), child), child)


def _parsed(text: str, child: Node) -> tuple[str, Any]:
    name, argument = found.groups("") if (found := _ACCESSOR.fullmatch(text)) else ("", "")
    if name == "PythonLambda" and child.get_source().endswith(".__tensor_flatten__()[0]"):
        return "InnerNames", None
    if name not in ("DictGetItem", "ListGetItem", "TupleGetItem"):
        return name, argument
    if argument.startswith("'") and argument[1:-1].isidentifier():  # most are, and parsing is slow
        return name, argument[1:-1]
    try:
        return name, ast.literal_eval(argument)
    except (SyntaxError, ValueError):
        return "", None


def guards_of(node: Node) -> list[tuple[str, Any]]:
    """With their kinds. A guard that relates several values is one object at all their nodes."""
    return [(_kind(guard), guard) for guard in node.get_leaf_guards()]


def _kind(guard: Any) -> str:
    kind = type(guard).__name__
    if kind == "LAMBDA_GUARD" and "".join(guard.verbose_code_parts()).startswith(
        "___check_metadata_"
    ):
        return "SUBCLASS_METADATA"
    return kind


def type_of(node: Node) -> Any:
    """Of its value when the graph was traced."""
    return node.get_type_of_guarded_value()


def source_of(node: Node) -> str:
    """An expression in `L` and `G`, the frame's locals and globals."""
    return str(node.get_source())


def without(root: Node, nodes: Collection[Node]) -> Node:
    """A copy of the tree that lacks those subtrees."""
    left_out = set(map(id, nodes))
    return root.clone_manager(lambda node: id(node) not in left_out)


def thread_state() -> tuple[int, int, bool]:
    """A guard on a tensor sees it through these. A copy of a tree has them from the original."""
    included = torch._C._dispatch_tls_local_include_set()
    excluded = torch._C._dispatch_tls_local_exclude_set()
    return included.raw_repr(), excluded.raw_repr(), torch.is_grad_enabled()


class _Gated(GuardManagerWrapper):
    """Dynamo's cache reads `root` once, before it sets `cache_entry`. Reports get the real tree."""

    gate: Node

    @property
    def root(self) -> Node:  # type: ignore[override]
        return self.gate if self.cache_entry is None else vars(self)["root"]

    def __str__(self) -> str:
        return str(GuardManagerWrapper(vars(self)["root"]))


def put_before_guards(make: Callable[[Node, dict[str, Any]], Check | None]) -> None:
    """For the frame that Dynamo is compiling. `make` gets its finished tree and its globals."""
    try:
        output = InstructionTranslator.current_tx().output
    except AttributeError:  # called outside Dynamo
        return

    def create_guard(builder: Any, _: Any) -> None:
        manager, scope = builder.guard_manager, builder.scope["G"]

        def finish() -> None:
            del manager.populate_code_parts_for_debugging
            manager.populate_code_parts_for_debugging()
            if (check := make(manager.root, scope)) is not None:
                manager.gate = _guards.RootGuardManager()
                manager.gate.add_lambda_guard(check, ["the frame's guards"], None)
                manager.__class__ = _Gated

        manager.populate_code_parts_for_debugging = finish  # the last that Dynamo does with it

    if output.package is None and not output.export:  # those store their guards
        output.guards.add(GlobalStateSource().make_guard(create_guard))
