"""A function that runs as a plan where it can, and else in Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mylib.runtime.plan.native import Plan


class Planned:
    """It takes its inputs as one list, as Inductor's wrapper does."""

    _boxed_call = True

    def __init__(self, python: Callable[[Any], Any], make: Callable[[], Plan | None]) -> None:
        """`make` is called when the plan is first needed, since by then all loops are built."""
        self._python, self._make = python, make
        self._plan: Plan | None = None
        self._is_made = False

    def __call__(self, inputs: Sequence[Any]) -> Any:
        plan = self._plan
        outputs = None if plan is None else plan.run(inputs)
        if outputs is None and (newer := self.plan()) is not None and newer is not plan:
            outputs = newer.run(inputs)
        return self._python(inputs) if outputs is None else outputs

    def plan(self) -> Plan | None:
        if not self._is_made or (self._plan is not None and self._plan.is_stale()):
            self._plan, self._is_made = self._make(), True
        return self._plan
