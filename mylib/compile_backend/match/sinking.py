"""Inductor turns `relu(cat(xs))` into a `cat` of `relu`s, before any pass of ours sees the graph.

It does so for some ways of writing that only, so a pattern is needed in both forms.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from mylib.compile_backend import torch_private
from mylib.compile_backend.match.patterns import Pattern
from mylib.registry.schema.signature import Arguments

aten = torch.ops.aten

_MOVED = (aten.relu.default, aten.tanh.default)


def may_sink(pattern: Pattern) -> bool:
    return "cat" in pattern.ops and not pattern.ops.isdisjoint(("relu", "tanh"))


def sunk(spelling: Callable[[Arguments], Any]) -> Callable[[Arguments], Any]:
    def rewritten(arguments: Arguments) -> Any:
        # For a `cat` or a view of one: how to make it of `step(x)` for each member `x`.
        again: dict[torch.Tensor, Callable[[Any], Any]] = {}

        def call(op: Any, args: Any, kwargs: Any) -> Any:
            if op in _MOVED and args[0] in again:
                return again[args[0]](op)
            result = op(*args, **kwargs)
            if op is aten.cat.default:
                again[result] = lambda step: op(list(map(step, args[0])), *args[1:], **kwargs)
            elif op is aten.view.default and args[0] in again:
                again[result] = lambda step: op(again[args[0]](step), args[1])
            return result

        with torch_private.observing_ops(call):
            return spelling(arguments)

    return rewritten
