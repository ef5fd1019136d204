"""Running a frame's plan again without Dynamo, for a caller that knows what has run in between."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from mylib.runtime.plan.native import Plan


class PlanCall(NamedTuple):
    plan: Plan | None
    inputs: Sequence[Any]
    outputs: Sequence[Any]


@dataclass
class Trace:
    """What a compiled function did in one call."""

    calls: list[PlanCall] = field(default_factory=list)
    """Of plans for whole graphs."""
    snapshots: list[Callable[[], bool]] = field(default_factory=list)
    """For each frame that passed by its snapshot: whether that still holds."""


current: ContextVar[Trace | None] = ContextVar("trace", default=None)


@contextlib.contextmanager
def tracing() -> Iterator[Trace]:
    token = current.set(trace := Trace())
    try:
        yield trace
    finally:
        current.reset(token)


class Observed(NamedTuple):
    trace: Trace
    given: Mapping[str, Tensor]
    """The tensors that are new in each call."""
    result: Tensor


class Replay:
    """It checks the modules' snapshot, and none of Dynamo's other guards.

    Its first call records the plan's kernels, and later ones only run those.
    """

    def __init__(
        self,
        plan: Plan,
        inputs: Sequence[Any],
        names: dict[int, str],
        given: Mapping[str, Tensor],
        holds: Callable[[], bool],
    ) -> None:
        self.given = {name: tensor.clone() for name, tensor in given.items()}
        """The caller writes to these before each call."""
        self._inputs = tuple(
            self.given[names[i]] if i in names else x for i, x in enumerate(inputs)
        )
        self._plan, self._holds = plan, holds
        self._result: Tensor | None = None
        self._repeat: Callable[[], bool] | None = None

    def __call__(self) -> Tensor | None:
        """The next call may overwrite the result. None means that nothing has run."""
        if not self._holds():
            return None
        if self._repeat is not None:
            return self._result if self._repeat() else None
        if self._result is None:
            outputs, self._repeat = self._plan.record(self._inputs)
        else:
            outputs = self._plan.run(self._inputs)
        self._result = None if outputs is None else outputs[0]
        return self._result


def replay_of(earlier: Observed, later: Observed) -> Replay | None:
    """If two calls in a row were one plan on the same objects, but for the given tensors.

    The frame then counts nothing in Python, and can have stored no tensor but its result.
    """
    if not _is_one_plan(earlier) or not _is_one_plan(later):
        return None
    [before], [after], [holds] = earlier.trace.calls, later.trace.calls, later.trace.snapshots
    if after.plan is None or after.plan is not before.plan or earlier.trace.snapshots != [holds]:
        return None
    names = {}
    by_id = {id(tensor): name for name, tensor in later.given.items()}
    for position, (old, new) in enumerate(zip(before.inputs, after.inputs, strict=True)):
        if (name := by_id.get(id(new))) is not None and old is earlier.given[name]:
            names[position] = name
        elif old is not new and not (type(old) is type(new) is int and old == new):
            return None
    return Replay(after.plan, after.inputs, names, later.given, holds)


def _is_one_plan(observed: Observed) -> bool:
    calls, snapshots = observed.trace.calls, observed.trace.snapshots
    if len(calls) != 1 or len(snapshots) != 1:
        return False
    return len(calls[0].outputs) == 1 and calls[0].outputs[0] is observed.result
