"""What Dynamo's cache asks in place of a frame's guards."""

from __future__ import annotations

import functools
import logging
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

from mylib.registry.errors import BuildError
from mylib.runtime import library, replay
from mylib.runtime.guards import torch_private
from mylib.runtime.guards.coverage import Coverage
from mylib.runtime.guards.torch_private import Node

FEWEST_NODES = 100  # under that, a call of Python costs more than the shortcut saves
_FIRST_WAIT = 3  # in calls
_WORTHWHILE = 100  # calls, after which a shortcut has paid for being made

_logger = logging.getLogger("mylib")


def install() -> None:
    """For the frame that Dynamo is compiling."""
    torch_private.put_before_guards(_check)


def _check(root: Node, frame_globals: dict[str, Any]) -> torch_private.Check | None:
    nodes = (inner for module in _modules(root) for inner in _within(module))
    if not any(count >= FEWEST_NODES for count, _ in enumerate(nodes)):
        return None
    try:
        call_guard = library.module().call_guard
    except BuildError:  # the plan warns of it
        return None
    return functools.partial(call_guard, threading.main_thread().ident, Gate(root, frame_globals))


def _modules(node: Node) -> Iterator[Node]:
    """The outermost ones."""
    for edge in torch_private.edges(node):
        kind = torch_private.type_of(edge.node)
        is_module = isinstance(kind, type) and issubclass(kind, nn.Module)
        yield from [edge.node] if is_module else _modules(edge.node)


def _within(node: Node) -> Iterator[Node]:
    yield node
    for edge in torch_private.edges(node):
        yield from _within(edge.node)


class Shortcut:
    """A snapshot of the frame's modules, and the guards that it does not cover."""

    def __init__(self, root: Node, scope: dict[str, Any]) -> None:
        sources = [
            (x, compile(torch_private.source_of(x), "<guard>", "eval")) for x in _modules(root)
        ]
        found = [(node, source, _evaluated(source, scope)) for node, source in sources]
        found = [each for each in found if isinstance(each[2], nn.Module)]
        coverage = Coverage(root, [(node, module) for node, _, module in found])
        self._modules = [(source, weakref.ref(module)) for _, source, module in found]
        self._kept = coverage.kept
        alive = [*(module for _, _, module in found), *coverage.kept]
        snapshot = library.module().take_snapshot(list(coverage.watched.values()), alive)
        self._holds = functools.partial(library.module().holds, snapshot)
        self.rest = torch_private.without(root, coverage.covered)
        self.thread_state = torch_private.thread_state()

    def has_modules_of(self, scope: dict[str, Any]) -> bool:
        return all(_evaluated(source, scope) is module() for source, module in self._modules)

    def holds(self) -> bool:
        modules = [module() for _, module in self._modules]
        return all(module is not None for module in modules) and self._holds()


def _evaluated(source: Any, scope: dict[str, Any]) -> Any:
    try:
        return eval(source, scope)
    except Exception:  # the guards will fail too, or the source is not plain Python
        return False


class Gate:
    """It passes only where Dynamo's guards would. Dynamo calls it from one thread at a time."""

    def __init__(self, root: Node, frame_globals: dict[str, Any]) -> None:
        self._root, self._globals = root, frame_globals
        self._shortcut: Shortcut | None = None
        self._thread_state: Any = None
        """In which the whole tree last ran."""
        self._wait = self._waiting = _FIRST_WAIT
        self.hits = 0
        """Of the present shortcut."""

    def __call__(self, frame_locals: dict[str, Any]) -> bool:
        shortcut, state = self._shortcut, torch_private.thread_state()
        scope = {"L": frame_locals, "G": self._globals}
        if (
            shortcut is not None
            and state == shortcut.thread_state == self._thread_state
            and shortcut.rest.check(frame_locals)
            and shortcut.has_modules_of(scope)
            and shortcut.holds()
        ):
            self.hits += 1
            if (trace := replay.current.get()) is not None:
                trace.snapshots.append(shortcut.holds)
            return True
        self._thread_state = state
        if not self._root.check(frame_locals):
            return False
        if shortcut is None or state != shortcut.thread_state or not shortcut.holds():
            self._renew(scope)
        return True

    def _renew(self, scope: dict[str, Any]) -> None:
        """A model that changes all the time waits ever longer for its next shortcut."""
        if self.hits >= _WORTHWHILE:
            self._wait = self._waiting = _FIRST_WAIT
        self._shortcut, self.hits = None, 0
        self._waiting -= 1
        if self._waiting > 0:
            return
        self._wait = self._waiting = 8 * self._wait
        try:
            shortcut = Shortcut(self._root, scope)
        except Exception as problem:  # to Dynamo, an error would be a failed guard
            _logger.info("Dynamo checks all its guards in each call (%r).", problem)
            return
        # Another thread may have changed the model since the guards ran.
        if self._root.check(scope["L"]) and shortcut.holds():
            self._shortcut = shortcut
