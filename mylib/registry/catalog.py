"""The ops that are declared in this process."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mylib.registry.op import FusedOp

BUILT_IN = "mylib"

_ops: dict[str, FusedOp] = {}
_listeners: list[Callable[[], None]] = []


def ops() -> list[FusedOp]:
    """In the order of their declaration."""
    return list(_ops.values())


def get(name: str) -> FusedOp | None:
    return _ops.get(name)


def find(name: str) -> FusedOp:
    """A bare name means a built-in op."""
    op = get(qualified(name))
    if op is None:
        names = sorted(known.removeprefix(f"{BUILT_IN}::") for known in _ops)
        raise ValueError(unknown("op", name, names))
    return op


def qualified(name: str) -> str:
    return name if "::" in name else f"{BUILT_IN}::{name}"


def with_overloads(name: str) -> list[FusedOp]:
    """As `find`, with the overloads of that name."""
    found = [op for op in ops() if qualified(name) in (op.name, op.spec.public_name)]
    return sorted(found, key=lambda op: op.name) or [find(name)]


def member(name: str) -> FusedOp:
    """An op, or one that its `saves` or `backward` made, by its exact name."""
    members = (member for op in _ops.values() for member in op.family())
    return get(name) or next((op for op in members if op.name == name), None) or find(name)


def full_name(name: str) -> str:
    """What reports call an op. An op's backward may be named too."""
    known = {member.spec.public_name for op in ops() for member in op.family()}
    return qualified(name) if qualified(name) in known else find(name).spec.public_name


def unknown(what: str, name: str, valid: Iterable[str]) -> str:
    """The message for a name that does not exist."""
    valid = list(valid)
    nearest = difflib.get_close_matches(name, valid, n=1, cutoff=0)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"Unknown {what} {name!r}.{hint} Valid names: {', '.join(valid)}."


def add(op: FusedOp) -> None:
    _ops[op.name] = op
    changed()


def remove(name: str) -> None:
    if op := _ops.pop(name, None):
        changed()
        for member in op.family():
            member.registration.withdraw()


def on_change(listener: Callable[[], None]) -> None:
    _listeners.append(listener)


def changed() -> None:
    for listener in _listeners:
        listener()
