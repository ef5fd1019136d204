"""The table of what a step may be."""

from __future__ import annotations

import contextlib
import keyword
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from mylib.registry.errors import DeclarationError
from mylib.registry.fingerprint import fingerprint

ARGUMENTS = ("a", "b", "c")
RESERVED = re.compile(r"[abcgxy]|row|col|out|inf|number|[at][0-9]+")
COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
CHEAP = COMPARISONS | {
    *("add", "sub", "mul", "neg", "abs", "relu", "maximum", "minimum"),
    *("where", "logical_and", "logical_or", "logical_not", "float32", "bfloat16", "float16"),
}
"""Those that take about as long as reading their result from memory would."""
EXACT = CHEAP | {"div", "reciprocal", "rsqrt", "uniform"}
"""Those that give eager's bits in float32. Its `sqrt` is MKL's, which may be one ulp off."""


@dataclass(frozen=True, eq=False)
class Primitive:
    """An elementwise function of the floats `a`, `b` and `c`. A truth value is 0 or 1."""

    name: str
    meaning: Callable[..., Tensor]
    """In plain PyTorch."""
    cpp: str
    """An expression of `Vec`s, which may use <mylib/math.h>."""
    triton: str
    """An expression of float32 tiles, which may use `tl` and `mylib.kit.triton`'s functions."""
    gradients: Sequence[str] | None = None
    """For each argument, as steps, from the result `out` and its gradient `g`."""
    arity: int = 1
    terms: Sequence[str] = ()
    """The terms that are this function. With none, one of one argument is found by its meaning."""
    spellings: Sequence[Callable[[Tensor], Tensor]] = ()
    """Further ways to write the meaning."""


_table: dict[str, Primitive] = {}
_companions: dict[Primitive, tuple[Primitive, ...]] = {}
_final: set[str] = set()
_listeners: list[Callable[[], None]] = []


def declare(*primitives: Primitive, final: bool = False) -> None:
    """Those that are declared together share a build. One that is not `final` can be replaced."""
    for primitive in primitives:
        _check(primitive)
    _final.update(primitive.name for primitive in primitives if final)
    for primitive in primitives:
        _table[primitive.name], _companions[primitive] = primitive, primitives
    _changed()


@contextlib.contextmanager
def undone_on_error() -> Iterator[None]:
    before = dict(_table)
    try:
        yield
    except Exception:
        _table.clear()
        _table.update(before)
        _changed()
        raise


def remove(name: str) -> None:
    del _table[name]
    _changed()


def get(name: str) -> Primitive | None:
    return _table.get(name)


def named(name: str) -> Primitive:
    return _table[name]


def table() -> list[Primitive]:
    return list(_table.values())


def declared_with(primitive: Primitive) -> tuple[Primitive, ...]:
    return _companions[primitive]


def on_change(listener: Callable[[], None]) -> None:
    """For whatever remembers something about an expression."""
    _listeners.append(listener)


def of_users(arguments: Iterable[object] | None = None) -> list[Primitive]:
    """All that are not built in, or those that the strings among a call's arguments name."""
    own = [primitive for primitive in table() if primitive.name not in _final]
    if arguments is None:
        return own
    words = {word for x in arguments if isinstance(x, str) for word in re.findall(r"\w+", x)}
    return [primitive for primitive in own if primitive.name in words]


def digest(primitives: Iterable[Primitive]) -> str:
    return fingerprint(*(value for primitive in primitives for value in vars(primitive).values()))


def _changed() -> None:
    for listener in _listeners:
        listener()


def _check(primitive: Primitive) -> None:
    name = primitive.name
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or keyword.iskeyword(name):
        raise DeclarationError(f"{name!r} is not a name of small letters, digits and underscores.")
    if RESERVED.fullmatch(name):
        raise DeclarationError(f"In steps, `{name}` names a value. Choose another name.")
    if name in _final:
        raise DeclarationError(f"The primitive `{name}` is built in. Choose another name.")
    if primitive.arity not in range(1, len(ARGUMENTS) + 1):
        raise DeclarationError(f"{name}: a primitive takes one, two or three arguments.")
    gradients = primitive.gradients
    if gradients is not None and (isinstance(gradients, str) or len(gradients) != primitive.arity):
        raise DeclarationError(f"{name}: `gradients` must list one formula for each argument.")
