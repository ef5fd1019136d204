"""Timing a graph again after a busy machine prevented that.

The graph is cached all the same, so a restart under load compiles nothing. Its cache key holds the
number of the attempt, which only a compile on a quiet machine raises.
"""

import itertools
from typing import NamedTuple

from mylib.compile_backend.select import load, verdicts


class Attempt(NamedTuple):
    number: int
    is_busy: bool
    """Whether this attempt was postponed before, and the machine is still busy."""


FIRST = Attempt(0, False)


def attempt(graph: str) -> Attempt:
    """For the graph with this digest."""
    last = next(n for n in itertools.count() if not verdicts.is_noted(f"{graph}-{n + 1}-begun"))
    if not verdicts.is_noted(f"{graph}-{last}-postponed"):
        return Attempt(last, False)
    if load.stays_quiet() and verdicts.note(f"{graph}-{last + 1}-begun"):
        return Attempt(last + 1, False)
    return Attempt(last, True)


def postpone(graph: str, attempt: Attempt) -> None:
    verdicts.note(f"{graph}-{attempt.number}-postponed")
