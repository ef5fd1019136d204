"""The floats for which torch would trace a frame again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo.symbolic_convert import TensorifyState
from torch.utils._sympy.symbol import SymT, symbol_is_type

from mylib.compile_backend.torch_private.symbols import shape_environment


@contextlib.contextmanager
def watching_floats(numbers: list[Any]) -> Iterator[Callable[[], list[Any]]]:
    """Lets AOTAutograd ask for a restart over these floats alone. Yields which it asked about.

    It would ask about every float of the frame that the graph at hand does not read.
    """
    names = {str(number.node._expr): number for number in numbers}
    env = shape_environment()
    symbols = env.backed_var_to_val if env else ()
    floats = {str(x) for x in symbols if symbol_is_type(x, SymT.FLOAT)}
    silenced = floats - names.keys() - TensorifyState.force_specializations
    TensorifyState.force_specializations |= silenced
    try:
        yield lambda: [x for name, x in names.items() if TensorifyState.should_specialize(name)]
    finally:
        TensorifyState.force_specializations -= silenced
