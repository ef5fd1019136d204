"""The ops that are declared in this process."""

from mylib.registry.declare.op import Companion, FusedOp
from mylib.registry.definition import live
from mylib.registry.schema.specs import BUILT_IN
from mylib.registry.text import unknown


def ops() -> list[FusedOp]:
    """In the order of their declaration."""
    return [op for op in map(get, list(live.ops)) if op is not None]


def get(name: str) -> FusedOp | None:
    op = live.ops.get(name)
    return op if isinstance(op, FusedOp) and not isinstance(op, Companion) else None


def find(name: str) -> FusedOp:
    """A bare name means a built-in op."""
    op = get(qualified(name))
    if op is None:
        names = sorted(known.name.removeprefix(f"{BUILT_IN}::") for known in ops())
        is_users = not qualified(name).startswith(f"{BUILT_IN}::")
        advice = " Is the module that declares it imported? For a command, that is --import."
        raise ValueError(unknown("op", name, names) + advice * is_users)
    return op


def qualified(name: str) -> str:
    return name if "::" in name else f"{BUILT_IN}::{name}"


def with_overloads(name: str) -> list[FusedOp]:
    """As `find`, with the overloads of that name."""
    found = [op for op in ops() if qualified(name) in (op.name, op.spec.public_name)]
    return sorted(found, key=lambda op: op.name) or [find(name)]


def full_name(name: str) -> str:
    """What reports call an op. An op's backward may be named too."""
    known = {member.spec.public_name for op in ops() for member in op.family()}
    return qualified(name) if qualified(name) in known else find(name).spec.public_name


def remove(name: str) -> None:
    if op := get(name):
        op.withdraw()
