"""Reading an op's ints and lists of ints off the graph, where its reference only hands them on.

A stride or a number of groups cannot be solved for: the example's value may not fit the site's
operands at all. Equal numbers of an example are told apart by which of them move with a parameter.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

from mylib.compile_backend.match.sketches import Sketch
from mylib.compile_backend.match.unify import Alignment, Fact
from mylib.registry.lists import gathered, parameter_of, spread
from mylib.registry.schema.signature import Arguments

Moved: TypeAlias = dict[str, list[Fact] | None]
"""For each int entry, the facts that a nudge breaks. None if the example allows no nudge."""

_MOST_STARTS = 16
_AXES = ("dim", "dims")


def starts(sketch: Sketch, moved: Moved, loose: Alignment) -> Iterator[tuple[Arguments, set[str]]]:
    """Entries from which to solve, and which of those were read. The example's own come last."""
    facts = [fact for fact in loose.facts if fact.name != "shape"]
    example = gathered(sketch.arguments)
    options = {}
    for name in dict.fromkeys(map(parameter_of, moved)):
        keys = [key for key in moved if parameter_of(key) == name]
        if found := _candidates(sketch, name, keys, facts, moved):
            options[name] = found
    for values in itertools.islice(itertools.product(*options.values()), _MOST_STARTS):
        if values:
            read = dict(zip(options, values, strict=True))
            yield spread(example | read, numbers=True), set(spread(read, numbers=True))
    yield sketch.arguments, set()


def _candidates(
    sketch: Sketch, name: str, keys: list[str], facts: list[Fact], moved: Moved
) -> list[Any]:
    own = [sketch.arguments[key] for key in keys]
    members = [_readings(key, value, facts, moved) for key, value in zip(keys, own, strict=True)]
    if keys == [name]:
        return list(dict.fromkeys(members[0]))
    # A list that is handed on whole may have another length in the graph.
    whole = [
        fact.actual
        for fact in facts
        if len(_members(fact.expected)) == len(keys)
        and all(map(_stands_for, own, _members(fact.expected), itertools.repeat(fact)))
        and all(_may_follow(key, fact, index, moved) for index, key in enumerate(keys))
        and isinstance(fact.actual, tuple)
        and all(type(x) is int for x in fact.actual)
    ]
    fixed = next(p.length for p in sketch.op.spec.parameters if p.name == name)
    whole = [values for values in whole if fixed in (None, len(values))]
    apart = itertools.product(*map(dict.fromkeys, members))
    return list(dict.fromkeys(whole or itertools.islice(apart, _MOST_STARTS)))


def _readings(key: str, own: int, facts: list[Fact], moved: Moved) -> list[int]:
    return [
        actual
        for fact in facts
        for index, (expected, actual) in enumerate(_pairs(fact))
        if type(actual) is int
        and _stands_for(own, expected, fact)
        and _may_follow(key, fact, index, moved)
    ]


def _stands_for(own: int, expected: Any, fact: Fact) -> bool:
    """The normal form counts axes from the front, and sorts them."""
    return type(expected) is int and (expected == own or fact.name in _AXES)


def _may_follow(key: str, fact: Fact, index: int, moved: Moved) -> bool:
    """Where a nudge says nothing, any place will do that moves with no other parameter."""
    if moved[key] is not None:
        return _moves(fact, index, moved[key])
    others = (x for other, x in moved.items() if parameter_of(other) != parameter_of(key))
    return not any(_moves(fact, index, changes) for changes in others)


def _moves(fact: Fact, index: int, changes: list[Fact] | None) -> bool:
    return any(
        (change.pattern, change.name) == (fact.pattern, fact.name)
        and (fact.name in _AXES or any(a != b for a, b in _pairs(change)[index : index + 1]))
        for change in changes or ()
    )


def _pairs(fact: Fact) -> list[tuple[Any, Any]]:
    return list(zip(_members(fact.expected), _members(fact.actual), strict=False))


def _members(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
