"""Reasoning about dynamic sizes and floats with few guards, since each could cost a compile.

Like torch_private, this rests on torch's private interfaces.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import sympy
import torch
from torch import fx
from torch.utils._sympy.functions import Mod, PythonMod

from mylib.compile_backend.torch_private import expression, hint, mode_of
from mylib.registry.torch_private import is_known as is_known

Question: TypeAlias = tuple[Any, Any]
"""An expression, and the shape environment of its symbols."""


def is_dynamic(value: Any) -> bool:
    return isinstance(expression(value), sympy.Basic)


def symbols_in(value: Any) -> dict[sympy.Symbol, Any]:
    """The symbols on which a number rests, with their present values."""
    if not is_dynamic(value):
        return {}
    hints = _hints(value.node.shape_env)
    return {s: hints[s] for s in value.node.expr.free_symbols if s in hints}


def value_at(value: Any, symbols: Mapping[sympy.Symbol, Any]) -> Any:
    """With other values for some symbols."""
    if not symbols or not is_dynamic(value):
        return hint(value)
    kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)]
    return kind(value.node.expr.xreplace({**symbols_in(value), **symbols}))


def _hints(env: Any) -> dict[sympy.Symbol, Any]:
    return env.backed_var_to_val


@contextlib.contextmanager
def no_guards() -> Iterator[list[Question]]:
    """Under a fake mode, questions about sizes get the present answer and add no guard.

    Yields a list that receives each question to which another call may give another answer.
    """
    undecided: list[Question] = []
    mode: Any = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    if (env := mode and mode.shape_env) is None:
        yield undecided
        return
    answer, is_nested = env.evaluate_expr, "evaluate_expr" in vars(env)

    def evaluate(question: Any, *args: Any, **kwargs: Any) -> Any:
        if question.free_symbols and env._maybe_evaluate_static(question) is None:
            undecided.append((question, env))
        return answer(question, *args, **kwargs)

    env.evaluate_expr = evaluate
    try:
        with env.suppress_guards():
            yield undecided
    finally:
        del env.evaluate_expr
        if is_nested:
            env.evaluate_expr = answer


def may_flip(asked: Question) -> bool:
    """Whether other sizes give another answer, as far as those near its constants tell.

    ATen asks whether an axis is empty or a unit only to choose a layout.
    """
    question, env = asked
    values = _hints(env)
    is_equation = isinstance(question, sympy.Eq | sympy.Ne)
    if is_equation and question.rhs in (0, 1) and not question.has(Mod, PythonMod):
        return False
    near = {abs(int(c)) + step for c in question.atoms(sympy.Integer) for step in (-1, 0, 1)}
    answer = question.xreplace(values)
    if answer.free_symbols:
        return True
    others = (
        {**values, symbol: sympy.Integer(size)}
        for symbol in question.free_symbols
        for size in {*near, values[symbol] + 1, 1001 * values[symbol]}
        if size > 3
    )
    return any(
        question.xreplace(at) != answer and _passes_guards(at, question, env) for at in others
    )


def _passes_guards(values: Mapping[sympy.Symbol, Any], question: Any, env: Any) -> bool:
    """Only those on one symbol count: with several, the others could change too."""
    alone = (guard.expr for guard in env.guards if len(guard.expr.free_symbols) == 1)
    own = (expr for expr in alone if expr.free_symbols <= question.free_symbols)
    return all(expr.xreplace(values) != sympy.false for expr in own)


def guard_equal(pairs: Iterable[tuple[Any, Any]], nodes: Iterable[fx.Node]) -> bool:
    """Whether two spellings of one size, like `n // 2` and `(n + 1) // 2`, are equal.

    That may take a guard on a remainder, but never one that fixes a size.
    """
    sizes = []
    for pair in pairs:
        left, right = (side if isinstance(side, tuple) else (side,) for side in pair)
        if len(left) != len(right):
            return False
        sizes += [(a, b) for a, b in zip(left, right, strict=True) if a != b]
    if not all(isinstance(x, sympy.Expr) for pair in sizes for x in pair):
        return False
    if not sizes:
        return True
    env = mode_of(nodes).shape_env
    equal = [sympy.Eq(a, b) for a, b in sizes]
    # Sizes that are equal here and at a far-off multiple differ by a remainder at most.
    values = _hints(env), {symbol: 1001 * value for symbol, value in _hints(env).items()}
    if not all(e.xreplace(at) == sympy.true for e in equal for at in values):
        return False
    if any(a.free_symbols != b.free_symbols for a, b in sizes):
        return all(env._maybe_evaluate_static(e) == sympy.true for e in equal)
    return all(map(env.evaluate_expr, equal))
