"""A plan in the hands of the C++ runtime."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mylib.runtime import library
from mylib.runtime.plan.instructions import Program


class Plan:
    run: Callable[[Sequence[Any]], tuple[Any, ...] | None]
    """It empties a list of inputs. For a call that needs Python, it does nothing and gives None."""

    def __init__(self, program: Program) -> None:
        """Raises `BuildError`."""
        self.program = program
        self.native = library.module().make_plan(program)
        self.run = functools.partial(library.module().run_plan, self.native)

    def record(
        self, inputs: Sequence[Any]
    ) -> tuple[tuple[Any, ...] | None, Callable[[], bool] | None]:
        """As `run`. It may also give a function that runs again, on the same inputs and outputs.

        That function tells whether it could: no input's memory may have moved. It checks no layout.
        """
        outputs, recording = library.module().record_plan(self.native, inputs)
        if outputs is None or recording is None:
            return outputs, None
        return outputs, functools.partial(library.module().replay_plan, recording)

    def is_stale(self) -> bool:
        """Whether an op has left the dispatcher since. It then runs no more."""
        return bool(library.module().is_stale(self.native))
