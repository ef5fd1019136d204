"""What an op's schema and tags say about a node."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx


def qualified_name(target: Any) -> str | None:
    return target._schema.name if isinstance(target, torch._ops.OpOverload) else None


def named_arguments(node: fx.Node) -> dict[str, Any] | None:
    """An op's arguments by the schema's names, defaults included."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return None
    return arguments_by_name(node.target, node.args, node.kwargs)


def arguments_by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        formal.name: args[index]
        if index < len(args)
        else kwargs.get(formal.name, formal.default_value)
        for index, formal in enumerate(op._schema.arguments)
    }


def integer_parameters(op: Any) -> list[str]:
    """Those that take sizes, places or axes, alone or in a list."""
    formals = op._schema.arguments
    return [x.name for x in formals if re.search(r"\b(int|SymInt)\b", str(x.real_type))]


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
