"""Inductor's C++ loops, which build for one part of a graph while the next part is compiled."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import LambdaFuture

_unfinished: list[Callable[[], Any]] = []


@contextlib.contextmanager
def building_in_background() -> Iterator[None]:
    """Inductor would wait at the end of each part. Needs Dynamo's lock, and a graph on the CPU."""
    wait, thread = AsyncCompile.wait, threading.current_thread()

    def postpone(self: AsyncCompile, scope: dict[str, Any]) -> None:
        if threading.current_thread() is thread:
            for name, future in list(scope.items()):
                if isinstance(future, LambdaFuture):
                    scope[name] = _stand_in(scope, name, future)
        wait(self, scope)

    AsyncCompile.wait = postpone  # type: ignore[method-assign]
    try:
        yield
        finish_building()
    finally:
        AsyncCompile.wait = wait  # type: ignore[method-assign]
        _unfinished.clear()


def finish_building() -> None:
    while _unfinished:
        _unfinished.pop()()


def _stand_in(scope: dict[str, Any], name: str, future: LambdaFuture) -> Callable[..., Any]:
    """It can be called, since Inductor keeps the module even if the compile is interrupted."""

    @functools.cache
    def built() -> Any:
        scope[name] = future.result()
        return scope[name]

    _unfinished.append(built)
    return lambda *args: built()(*args)
