"""The ops that are in the dispatcher just now, and who wants to hear of a change."""

from collections.abc import Callable

from mylib.registry.definition.op import Definition

ops: dict[str, Definition] = {}
"""By exact name and in the order of their declaration, with what `saves` and `backward` made."""

_listeners: list[Callable[[], None]] = []


def on_change(listener: Callable[[], None]) -> None:
    _listeners.append(listener)


def changed() -> None:
    for listener in _listeners:
        listener()
