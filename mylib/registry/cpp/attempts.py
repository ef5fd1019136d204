"""Remembering that a build failed, so that each call does not start the compiler again."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

from mylib.registry.errors import BuildError, CompilerKilled

Result = TypeVar("Result")

# A compiler that lacks memory is killed every time, and must not hold up every call.
_IMMEDIATE_RETRIES = 5
_PAUSE_SECONDS = 300


class Attempts:
    def __init__(self) -> None:
        self._failure: BuildError | None = None
        self._retry_at = 0.0
        self._kills = 0

    def run(self, build: Callable[[], Result]) -> Result:
        """A compile error is final. A signal says nothing about the source, so it is not."""
        if self._failure is not None and time.monotonic() < self._retry_at:
            raise self._failure
        try:
            return build()
        except CompilerKilled as problem:
            self._kills += 1
            if self._kills > _IMMEDIATE_RETRIES:
                self._failure, self._retry_at = problem, time.monotonic() + _PAUSE_SECONDS
            raise
        except BuildError as problem:
            self._failure, self._retry_at = problem, math.inf
            raise
