"""What `torch.compile(backend="mylib")` finds: our backend, with plain Inductor behind it.

mylib rests on private interfaces of torch. If a new release moves one, programs must still run.
"""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch


class GuardedBackend:
    __name__ = "mylib"

    def __init__(self) -> None:
        self._ours: Any = None
        self._import_problem: Exception | None = None
        self._warned: set[str] = set()
        try:
            self._ours = importlib.import_module("mylib.compile_backend").backend
        except Exception as problem:
            self._import_problem = problem

    def __call__(
        self,
        module: torch.fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        options = options or {}
        try:
            if self._import_problem is not None:
                raise self._import_problem
            return self._ours(module, example_inputs, mode=mode, options=options)
        except Exception as problem:
            if options.get("mylib.strict") or _must_pass(problem):
                raise
            cause = f"{type(problem).__name__}: {str(problem).strip().partition(chr(10))[0]}"
        theirs = {key: value for key, value in options.items() if not key.startswith("mylib.")}
        inductor = torch._TorchCompileInductorWrapper(
            mode or options.get("mylib.mode"), theirs, None
        )
        compiled = inductor(module, example_inputs)
        self._warn(cause)  # only now: if Inductor fails too, the fault is not ours
        return compiled

    def reset(self) -> None:
        if self._ours is not None:
            self._ours.reset()

    def _warn(self, cause: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            category = getattr(sys.modules.get("mylib.registry.errors"), "FallbackWarning", None)
            warnings.warn(
                f"mylib failed with torch {torch.__version__}, so plain Inductor compiles the "
                f"model ({cause}). The option mylib.strict shows the traceback.",
                category or UserWarning,
                stacklevel=2,
            )


def _must_pass(problem: Exception) -> bool:
    """A bad option, a warning that the user made an error, or a signal to Dynamo."""
    names = {kind.__name__ for kind in type(problem).__mro__}
    return not names.isdisjoint({"OptionError", "Warning", "RestartAnalysis", "SkipFrame"})


backend = GuardedBackend()
