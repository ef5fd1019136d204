"""Reasoning about dynamic sizes and floats without guards, each of which could cost a compile.

Like torch_private, this rests on torch's private interfaces.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import sympy
import torch
from torch import fx
from torch._dynamo.symbolic_convert import TensorifyState
from torch.fx.experimental import symbolic_shapes
from torch.utils._sympy.functions import Mod, PythonMod
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.symbol import SymT, symbol_is_type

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


def unify(a: Any, b: Any) -> None:
    """Guards that two dynamic sizes are equal, if they are now."""
    if is_dynamic(a) and is_dynamic(b) and hint(a) is not None and hint(a) == hint(b):
        symbolic_shapes.guard_bool(a == b)


def unify_factors(sizes: Iterable[Any]) -> None:
    """Where `a * b == c * d` is guarded, guards `a == c` and `b == d` if those hold now.

    Flattened logits and labels give such a guard, and a matcher would take them for two sizes.
    `sizes` are those of the inputs, whose order pairs the factors.
    """
    if not (symbols := list(dict.fromkeys(x for size in sizes for x in symbols_in(size)))):
        return
    env = _environment()
    for equation in [x.expr for x in env.guards if isinstance(x.expr, sympy.Eq)] if env else ():
        sides = [sympy.Mul.make_args(env.replace(side)) for side in equation.args]
        if len(sides[0]) == len(sides[1]) > 1 and {*sides[0], *sides[1]} <= set(symbols):
            pairs = list(zip(*(sorted(side, key=symbols.index) for side in sides), strict=True))
            if all(_hints(env)[a] == _hints(env)[b] for a, b in pairs):
                for a, b in pairs:
                    env.evaluate_expr(sympy.Eq(a, b))


def fix(number: Any) -> None:
    """Guards its present value."""
    symbolic_shapes.guard_scalar(number)


@contextlib.contextmanager
def watching_floats(numbers: list[Any]) -> Iterator[Callable[[], list[Any]]]:
    """Lets AOTAutograd ask for a restart over these floats alone. Yields which it asked about.

    It would ask about every float of the frame that the graph at hand does not read.
    """
    names = {str(number.node._expr): number for number in numbers}
    env = _environment()
    floats = {str(x) for x in (_hints(env) if env else ()) if symbol_is_type(x, SymT.FLOAT)}
    silenced = floats - names.keys() - TensorifyState.force_specializations
    TensorifyState.force_specializations |= silenced
    try:
        yield lambda: [x for name, x in names.items() if TensorifyState.should_specialize(name)]
    finally:
        TensorifyState.force_specializations -= silenced


def has_sizes_from_data() -> bool:
    env = _environment()
    unbacked = (x for x in env.var_to_range if x not in _hints(env))
    return any(True for _ in unbacked) or any(env.deferred_runtime_asserts.values())


def were_replaced(symbols: Iterable[sympy.Symbol]) -> bool:
    """Whether a guard has since made one a constant, or an expression of others."""
    return not _environment().replacements.keys().isdisjoint(symbols)


@functools.cache
def numbered(symbol: sympy.Symbol, number: int) -> sympy.Symbol:
    return sympy.Symbol(f"t{number}", **symbol.assumptions0)


def spelled_out(expression: Any, nodes: dict[Any, fx.Node], call: Callable[..., fx.Node]) -> Any:
    """A node for the expression, given those of its symbols. `call(function, *args)` adds one."""

    class Tracer(fx.proxy.TracerBase):
        graph = next(iter(nodes.values())).graph

        def create_node(self, kind: str, target: Any, args: Any, *_: Any, **__: Any) -> fx.Node:
            return call(target, *args)

        def proxy(self, node: fx.Node) -> fx.Proxy:
            return _Number(node, self)

    proxies = {symbol: Tracer().proxy(nodes[symbol]) for symbol in expression.free_symbols}
    return sympy_interp(_InPython, proxies, expression).node


class _InPython(PythonReferenceAnalysis):
    @staticmethod
    def trunc_to_int(x: Any, dtype: Any) -> Any:
        return math.trunc(x)

    @staticmethod
    def int_truediv(a: Any, b: Any) -> Any:
        return a / b


class _Number(fx.Proxy):
    def _rounded(self, function: Callable[..., Any]) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", function, (self,), {})

    __floor__ = functools.partialmethod(_rounded, math.floor)
    __ceil__ = functools.partialmethod(_rounded, math.ceil)
    __trunc__ = functools.partialmethod(_rounded, math.trunc)
    __round__ = functools.partialmethod(_rounded, round)


@dataclass
class Assumptions:
    """All that a compile could take for granted about its symbols, or had guarded."""

    symbols: list[sympy.Symbol]
    facts: list[Any] = field(default_factory=list)

    def extend_to(self, others: list[sympy.Symbol]) -> bool:
        """Guards the same for other symbols, if it holds for them in this call."""
        if others == self.symbols:
            return True
        env, renaming = _environment(), dict(zip(self.symbols, others, strict=True))
        wanted = [x.xreplace(renaming) for x in self.facts]
        holds = all(x.xreplace(_hints(env)) == sympy.true for x in wanted)
        return holds and all(map(env.evaluate_expr, wanted))


@contextlib.contextmanager
def collecting(symbols: list[sympy.Symbol]) -> Iterator[Assumptions]:
    """Around a compile, after which the result is complete."""
    env, assumptions = _environment(), Assumptions(symbols)
    earlier = [env.replace(guard.expr) for guard in env.guards] if symbols else []
    count = len(env.guards)
    yield assumptions
    facts = [*earlier, *(guard.expr for guard in env.guards[count:])]
    for symbol in symbols:
        bounds = env.var_to_range[symbol]
        for relation, bound in ((sympy.Ge, bounds.lower), (sympy.Le, bounds.upper)):
            if isinstance(bound, sympy.Integer | sympy.Float):  # and no infinity
                facts.append(relation(symbol, bound))
    own = (x for x in facts if x.free_symbols and x.free_symbols <= set(symbols))
    assumptions.facts = list(dict.fromkeys(own))


def _environment() -> Any:
    """That of the frame which Dynamo is compiling."""
    context = torch._guards.TracingContext.try_get()
    return context and context.fake_mode and context.fake_mode.shape_env
