"""Further readings of hand-written attention, which take in the steps before and after it."""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from mylib.registry.definition.matcher import Term, holds

Reading: TypeAlias = dict[str, Any]


def as_sdpa(reading: Reading) -> Reading | None:
    """For a softmax that gives zeros where all scores are -inf, as SDPA has without a kernel."""
    if reading["fill"] != -math.inf:
        return None
    reading, bias = reading | {"fill": None}, reading.get("bias")
    if bias and bias.op == "cast" and holds(bias.dtype, bias.args[0].dtype):
        bias = bias.args[0]
    if bias and bias.op == "where" and bias.args[1:] == (0, -math.inf) and "keep" not in reading:
        keep = bias.args[0]
        is_causal = keep.equals(_causal, reading["query"], reading["key"])
        return reading | {"bias": None} | ({"causal": True} if is_causal else {"keep": keep})
    return reading


def _causal(query: Tensor, key: Tensor) -> Tensor:
    return query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()


def unscaled(reading: Reading) -> list[Reading]:
    """With and without the numbers that multiply the query and the key."""
    readings = [reading]
    for name in ("query", "key"):
        if found := _before_scale(reading[name]):
            term, factor = found
            readings += [r | {name: term, "scale": r["scale"] * factor} for r in readings]
    return readings


def _before_scale(term: Term) -> tuple[Term, float] | None:
    if term.op == "permute" and (found := _before_scale(term.args[0])):
        return found[0].permute(term.attrs["dims"]), found[1]
    is_scaled = term.op == "mul" and not isinstance(term.args[1], Term)
    return (term.args[0], term.args[1]) if is_scaled else None


def unwidened(out: Term, reading: Reading) -> Iterator[tuple[Term, Reading]]:
    """As it is, and from half precision if all three operands and the result have that."""
    yield out, reading
    narrow = {name: _before_cast(reading[name]) for name in ("query", "key", "value")}
    for user in out.users:
        fit = all(term is not None and term.dtype == user.dtype for term in narrow.values())
        if user.op == "cast" and holds(out.dtype, user.dtype) and fit:
            yield user, reading | narrow


def casts_of(
    term: Term, earlier: tuple[torch.dtype, ...] = ()
) -> Iterator[tuple[Term, tuple[torch.dtype, ...]]]:
    """Itself too. Each comes with the dtypes that it has passed through."""
    yield term, (*earlier, term.dtype)
    for user in term.users:
        if user.op == "cast":
            yield from casts_of(user, (*earlier, term.dtype))


def _before_cast(term: Term) -> Term | None:
    if term.op == "cast":
        return term.args[0]
    if term.op not in ("permute", "reshape", "expand") or not (inner := _before_cast(term.args[0])):
        return None
    if term.op == "permute":
        return inner.permute(term.attrs["dims"])
    return inner.reshape(term.shape) if term.op == "reshape" else inner.expand(term.shape)
