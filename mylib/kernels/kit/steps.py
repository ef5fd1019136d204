"""For ops that take steps: pieces of references, rules and matchers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mylib.kernels.kit.formulas import like, wide
from mylib.kernels.kit.rules import FLOATS, broadcasts_to
from mylib.registry.definition.matcher import Cut
from mylib.registry.errors import BuildError, CompilerKilled, warn_once
from mylib.registry.steps import native
from mylib.registry.steps.derivatives import differentiated
from mylib.registry.steps.expression import LONGEST_AXIS, MOST_STEPS, OPERANDS, step
from mylib.registry.steps.meaning import CASTS, evaluate, result_dtype
from mylib.registry.steps.syntax import MOST_CHARACTERS, parse, spell
from mylib.registry.torch_private import constant_under_dynamo

SOFT_CAP = "a0 * tanh(x / a0)"


def apply(steps: str, x: Tensor, operands: Sequence[Tensor] = (), **others: Tensor) -> Tensor:
    """What the steps give for `x`, in plain PyTorch."""
    return value(steps, x, operands, **others).to(dtype_of(steps, x.dtype)).contiguous()


def value(steps: str, x: Tensor, operands: Sequence[Tensor] = (), **others: Tensor) -> Tensor:
    """As `apply`, but as a tile holds it: in float32 at least."""
    results = evaluate(steps, x, operands, (), **others)
    if len(results) != 1:
        raise ValueError(f"the steps must have one result, not {len(results)}")
    return results[0]


def gradients(
    steps: str, x: Tensor, operands: Sequence[Tensor], upstream: Tensor, learned: bool = False
) -> tuple[Tensor, list[Tensor | None]]:
    """Of `x`, and for each operand: its own if operands are `learned` and it holds floats."""
    by = _differentiable(operands, learned)
    found = dict(zip(by, evaluate(steps, x, operands, by, g=upstream)[1:], strict=True))
    named = zip(OPERANDS, operands, strict=False)
    return found["x"], [like(found[name], a) if name in found else None for name, a in named]


def why_no_gradients(steps: str, operands: Sequence[Tensor], learned: bool) -> str | None:
    try:
        differentiated(steps, _differentiable(operands, learned))
    except ValueError as problem:
        return str(problem)
    return None


def _differentiable(operands: Sequence[Tensor], learned: bool) -> list[str]:
    named = zip(OPERANDS, operands, strict=False)
    return ["x", *(name for name, a in named if learned and a.is_floating_point())]


def soft_cap(cap: float | None, beside: Tensor) -> tuple[str, list[Tensor]]:
    """The steps and operands for a parameter `softcap`, which may change from call to call."""
    if cap is None:
        return "x", []
    return SOFT_CAP, [wide(beside.new_ones(())) * cap]


@constant_under_dynamo
def dtype_of(steps: str, otherwise: torch.dtype) -> torch.dtype:
    return result_dtype(parse(steps), otherwise)


def rounds(steps: str) -> bool:
    return any(call.name in CASTS and call.name != "float32" for call in parse(steps).calls)


def has_positions(steps: str) -> bool:
    return not parse(steps).inputs.isdisjoint(("row", "col"))


@constant_under_dynamo
def has_second(steps: str) -> bool:
    return "y" in parse(steps).inputs


def why_unfit(
    steps: str, shape: tuple[Any, ...], operands: Sequence[Tensor], values: str = "x"
) -> str | None:
    """For a tile that holds `values`, of this shape. Malformed steps raise."""
    expression = parse(steps)
    if len(expression.outputs) != 1 or len(operands) > len(OPERANDS):
        return "the steps have several results, or too many operands"
    for name in sorted(expression.inputs - {*values, "row", "col", *OPERANDS[: len(operands)]}):
        return f"the steps read `{name}`, which the call does not give"
    for operand in operands:
        if operand.dtype not in (*FLOATS, torch.bool):
            return f"an operand is {operand.dtype}"
        if not broadcasts_to(operand, shape):
            return "an operand does not broadcast to the result"
    return None


def why_too_long(steps: str, shape: tuple[Any, ...]) -> str | None:
    if has_positions(steps) and any(size > LONGEST_AXIS for size in shape[-2:]):
        return f"positions count to {LONGEST_AXIS} at most"
    return None


def why_not_built(steps: str) -> str | None:
    """A user's primitive may not compile, which a C++ kernel would find out too late."""
    try:
        for call in parse(steps).calls:
            native.address(call.name)
    except CompilerKilled:  # a reason would be remembered
        raise
    except BuildError as problem:
        warn_once(str(problem))
        return str(problem)
    return None


def chained(after: Cut, **before: Cut) -> Cut | None:
    """`after`, where each named input first takes its own steps, unless that is too long."""
    operands, inputs = list(after.operands), {}
    for name, cut in before.items():
        later = map(step, OPERANDS[len(operands) :])
        renamed = {"x": step(name), **dict(zip(OPERANDS, later, strict=False))}
        (inputs[name],) = parse(cut.steps).given(renamed).outputs
        operands += cut.operands
    expression = parse(after.steps).given(inputs)
    text = spell(expression)
    sizes = len(operands), len(expression.calls), len(text)
    fits = all(map(int.__le__, sizes, (len(OPERANDS), MOST_STEPS, MOST_CHARACTERS)))
    return Cut(after.out, text, operands) if fits else None
