"""A symbolic size as FX nodes that compute it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from torch import fx
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis


def size_node(expression: Any, nodes: dict[Any, fx.Node], call: Callable[..., fx.Node]) -> Any:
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
