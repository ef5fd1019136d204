"""What a compile took for granted about its size symbols, so that its code can serve others."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic

from mylib.compile_backend.torch_private.symbols import shape_environment


@dataclass
class Assumptions:
    """All that a compile could take for granted about its symbols, or had guarded."""

    symbols: list[sympy.Symbol]
    facts: list[Any] = field(default_factory=list)

    def extend_to(self, others: list[sympy.Symbol]) -> bool:
        """Guards the same for other symbols, if it holds for them in this call."""
        if others == self.symbols:
            return True
        env, renaming = shape_environment(), dict(zip(self.symbols, others, strict=True))
        wanted = [x.xreplace(renaming) for x in self.facts]
        holds = all(x.xreplace(env.backed_var_to_val) == sympy.true for x in wanted)
        return holds and all(map(env.evaluate_expr, wanted))


@contextlib.contextmanager
def collecting_assumptions(symbols: list[sympy.Symbol]) -> Iterator[Assumptions]:
    """Around a compile, after which the result is complete."""
    env, assumptions = shape_environment(), Assumptions(symbols)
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


class OwnSize:
    """A size that no input of the frame has, so that Dynamo can keep no guard on it."""

    def __init__(self, name: str, usual: int, least: int) -> None:
        env, source = shape_environment(), ConstantSource(f"mylib_{name}")
        self._symbol = env.create_symbol(usual, source, DimDynamic.DYNAMIC)
        self._range = env.var_to_range[self._symbol]
        assert self._range.lower == least
        self.value = env.create_symintnode(self._symbol, hint=usual, source=source)

    def drop_guards(self) -> bool:
        """True if a compile has assumed anything about it."""
        env = shape_environment()
        others = [guard for guard in env.guards if self._symbol not in guard.expr.free_symbols]
        is_narrowed = env.var_to_range[self._symbol] != self._range or were_replaced([self._symbol])
        was_guarded, env.guards = len(others) < len(env.guards), others
        return was_guarded or is_narrowed


def has_sizes_from_data() -> bool:
    env = shape_environment()
    unbacked = (x for x in env.var_to_range if x not in env.backed_var_to_val)
    return any(True for _ in unbacked) or any(env.deferred_runtime_asserts.values())


def were_replaced(symbols: Iterable[sympy.Symbol]) -> bool:
    """Whether a guard has since made one a constant, or an expression of others."""
    return not shape_environment().replacements.keys().isdisjoint(symbols)
