"""Expressions as text, in a small part of Python's syntax: `h = x + a0; h * sigmoid(1.702 * h)`.

The text is only ever parsed. What reaches a compiler comes from the table of primitives.
"""

from __future__ import annotations

import ast
import collections
import functools
import math
import re
from typing import Any

import torch

from mylib.registry.steps import primitives
from mylib.registry.steps.expression import INPUTS, MOST_STEPS, Expression, Step, number, step

MOST_CHARACTERS = 2048

# No quote, backslash or line break: Inductor's C++ wrapper pastes a string between quotes.
_FOREIGN = re.compile(r"[^A-Za-z0-9_ .,;=+\-*/()<>!&|~]")
_OPERATORS: dict[Any, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.BitAnd: "logical_and",
    ast.BitOr: "logical_or",
    ast.USub: "neg",
    ast.Invert: "logical_not",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
}
_SYMBOLS = {name: operator for operator, name in _OPERATORS.items()}


def is_number(value: float) -> bool:
    """Whether steps can hold it."""
    return math.isinf(value) or abs(value) <= torch.finfo(torch.float32).max


@functools.lru_cache(maxsize=1024)
def parse(text: str, inputs: tuple[str, ...] = INPUTS) -> Expression:
    """Raises `ValueError`."""
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"steps have at most {MOST_CHARACTERS} characters, not {len(text)}")
    try:
        return _Reader(inputs).read(text)
    except (RecursionError, MemoryError):  # the second is how Python's parser reports depth
        raise ValueError("the steps are nested too deeply") from None
    except (SyntaxError, ValueError, OverflowError) as problem:
        cause = problem.msg if isinstance(problem, SyntaxError) else problem
        raise ValueError(f"cannot read the steps {text[:200]!r}: {cause}") from None


primitives.on_change(parse.cache_clear)


class _Reader:
    def __init__(self, inputs: tuple[str, ...]) -> None:
        self._names = {name: step(name) for name in inputs} | {"inf": number(math.inf)}

    def read(self, text: str) -> Expression:
        if foreign := _FOREIGN.search(text):
            raise ValueError(f"{foreign[0]!r} has no meaning")
        *assignments, last = ast.parse(text.strip()).body or [ast.Pass()]
        for statement in assignments:
            match statement:
                case ast.Assign([ast.Name(name)], value):
                    self._names[name] = self._value(value)
                case _:
                    raise ValueError("each part but the last must be `name = value`")
        if not isinstance(last, ast.Expr):
            raise ValueError("they must end in a value")
        results = last.value.elts if isinstance(last.value, ast.Tuple) else []
        expression = Expression(*map(self._value, results or [last.value]))
        if (count := len(expression.calls)) > MOST_STEPS:
            raise ValueError(f"there are {count} steps, and at most {MOST_STEPS} are allowed")
        return expression

    def _value(self, node: ast.expr) -> Step:
        match node:
            case ast.Constant(int() | float() as value):
                if not is_number(value):
                    raise ValueError(f"{value:g} is too large for float32")
                return number(value)
            case ast.Name(name):
                if name not in self._names:
                    raise ValueError(f"`{name}` is neither an input nor assigned")
                return self._names[name]
            case ast.UnaryOp(ast.USub(), operand):
                inner = self._value(operand)
                return number(-inner.number) if inner.name == "number" else step("neg", inner)
            case ast.UnaryOp(symbol, operand) if type(symbol) in _OPERATORS:
                return self._call(_OPERATORS[type(symbol)], [operand])
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if (
                type(sign) in _OPERATORS
            ):
                return self._call(_OPERATORS[type(sign)], [left, right])
            case ast.Call(ast.Name(name), args, []):
                return self._call(name, args)
        raise ValueError(f"`{ast.unparse(node)[:60]}` is not a step")

    def _call(self, name: str, args: list[ast.expr]) -> Step:
        primitive = primitives.get(name)
        if primitive is None:
            raise ValueError(f"`{name}` is not a declared primitive")
        if len(args) != primitive.arity:
            raise ValueError(f"`{name}` takes {primitive.arity} argument(s), not {len(args)}")
        return step(name, *map(self._value, args))


def spell(expression: Expression) -> str:
    """The text that `parse` reads as `expression`."""
    uses = collections.Counter(arg for value in expression.steps for arg in value.args)
    uses.update(expression.outputs)
    trees: dict[Step, ast.expr] = {}
    parts: list[str] = []
    for value in expression.steps:
        trees[value] = _tree(value, [trees[arg] for arg in value.args])
        if value.args and uses[value] > 1:
            name = f"t{len(parts)}"
            parts.append(f"{name} = {ast.unparse(trees[value])}")
            trees[value] = ast.Name(name)
    return "; ".join([*parts, ", ".join(ast.unparse(trees[y]) for y in expression.outputs)])


def _tree(value: Step, args: list[ast.expr]) -> ast.expr:
    if not args:
        return ast.Name(repr(value.number) if value.name == "number" else value.name)
    symbol = _SYMBOLS[value.name]() if value.name in _SYMBOLS else None
    if isinstance(symbol, ast.unaryop):
        return ast.UnaryOp(symbol, args[0])
    if isinstance(symbol, ast.operator):
        return ast.BinOp(args[0], symbol, args[1])
    if isinstance(symbol, ast.cmpop):
        return ast.Compare(args[0], [symbol], args[1:])
    return ast.Call(ast.Name(value.name), args, [])
