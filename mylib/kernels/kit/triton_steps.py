"""Steps as Triton functions, written from a parsed expression and the table of primitives."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import math
import struct
from typing import Any

import torch
import triton
import triton.language as tl

from mylib.kernels.kit import triton_math
from mylib.registry.fingerprint import digest
from mylib.registry.steps import primitives
from mylib.registry.steps.derivatives import differentiated
from mylib.registry.steps.expression import OPERANDS, Expression, Step, number, step
from mylib.registry.steps.primitives import ARGUMENTS
from mylib.registry.steps.syntax import parse

_SCOPE = {"tl": tl} | {name: getattr(triton_math, name) for name in triton_math.FOR_PRIMITIVES}
"""What a primitive's expression may name, beside its arguments."""

_PARAMETERS = "x, operands, row=None, col=None, y=None, g=None"
_INPUTS = {name: f"operands[{index}]" for index, name in enumerate(OPERANDS)}
# The arguments get one shape first: the interpreter cannot broadcast a scalar's comparison.
_BROADCASTS = [f"{pair} = tl.broadcast({pair})" for pair in ("a, b", "b, c", "a, b")]
_TINY = torch.finfo(torch.float32).tiny


@functools.lru_cache(maxsize=1024)
def steps_function(steps: str, by: tuple[str, ...] = ()) -> Any:
    """A `triton.jit` function `(x, operands, row=None, col=None, y=None, g=None)`.

    It gives a tuple of float32 tiles in the shape of `x`: the results, or with `by` the one result
    and the gradients of those inputs, where its own is `g`. `operands` is a tuple.
    """
    return _function(_body(steps, by), rough=False)


@functools.lru_cache(maxsize=1024)
def before_softmax(steps: str, dtype: torch.dtype, by: tuple[str, ...] = ()) -> Any:
    """As `steps_function`, where only absolute errors count: half types get a rough `tanh`."""
    return _function(_body(steps, by), rough=dtype != torch.float32)


@functools.lru_cache(maxsize=1024)
def why_not(steps: str) -> str | None:
    """What can be told without compiling."""
    for name in (call.name for call in parse(steps).calls):
        primitive = primitives.named(name)
        try:
            tree = ast.parse(primitive.triton.strip(), mode="eval")
        except SyntaxError:
            return f"the primitive `{name}` has no Triton expression"
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        for unknown in sorted(names - {*_SCOPE, *ARGUMENTS[: primitive.arity], "float"}):
            return f"the Triton of the primitive `{name}` names `{unknown}`, which is unknown"
    return None


primitives.on_change(steps_function.cache_clear)
primitives.on_change(before_softmax.cache_clear)
primitives.on_change(why_not.cache_clear)


def _body(steps: str, by: tuple[str, ...]) -> str:
    return "\n    ".join(_lines(_with_reciprocals(differentiated(steps, by))))


def _with_reciprocals(expression: Expression) -> Expression:
    """A division takes ten instructions. By a power of two, a product gives the same bits."""
    new: dict[Step, Step] = {}
    for old in expression.steps:
        name, args = old.name, [new[arg] for arg in old.args]
        divisor = abs(args[1].number) if name == "div" else 0
        if _TINY <= divisor <= 1 / _TINY and math.frexp(divisor)[0] == 0.5:
            name, args[1] = "mul", number(1 / args[1].number)
        new[old] = step(name, *args) if args else old
    return Expression(*map(new.__getitem__, expression.outputs))


def _lines(expression: Expression) -> list[str]:
    names = {value: f"v{index}" for index, value in enumerate(expression.steps)}
    lines = []
    for value, name in names.items():
        lines += [f"{own} = {names[arg]}" for own, arg in zip(ARGUMENTS, value.args, strict=False)]
        lines += _BROADCASTS[: max(2 * len(value.args) - 3, 0)]
        lines.append(f"{name} = tl.cast(({_code(value)}), tl.float32)")
    results = "".join(f"tl.broadcast({names[y]}, x)[0], " for y in expression.outputs)
    return [*lines, f"return ({results})"]


def _code(value: Step) -> str:
    if value.args:
        return primitives.named(value.name).triton.strip()
    if value.name != "number":
        return _INPUTS.get(value.name, value.name)
    # By its bits: a literal would lose the sign of zero, and a tiny one would be a float64.
    (bits,) = struct.unpack("i", struct.pack("f", value.number))
    return f"tl.full((), {bits}, tl.int32).to(tl.float32, bitcast=True)"


@functools.lru_cache(maxsize=1024)
def _function(body: str, rough: bool) -> Any:
    """Triton's caches know a function in a tuple by its name alone, so that covers all its code."""
    name = f"steps_{digest(body, rough, inspect.getsource(triton_math))}"
    source, file = f"def {name}({_PARAMETERS}):\n    {body}\n", f"<{name}>"
    linecache.cache[file] = len(source), None, source.splitlines(True), file  # Triton reads it
    scope = _SCOPE | {"__name__": __name__} | ({"tanh": triton_math.rough_tanh} if rough else {})
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])
