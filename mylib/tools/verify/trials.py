"""Runs of the model in which only the first few sites get their kernels."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import fx

from mylib.compile_backend.compilation import Compilation
from mylib.compile_backend.entry import Backend
from mylib.compile_backend.match.sites import Site
from mylib.compile_backend.options import split
from mylib.compile_backend.report.decisions import Stage, source_line
from mylib.compile_backend.torch_private import (
    eager_backward,
    inductor_settings,
    lower_with_inductor,
    module_path,
    uncached,
)
from mylib.registry.op import FusedOp
from mylib.tools import torch_private
from mylib.tools.check.results import summary
from mylib.tools.verify.call import Call, Wrap
from mylib.tools.verify.judge import Judge
from mylib.tools.verify.modes import References, eagerly

_NOT_THE_USERS = (Path(torch.__file__).parent, Path(__file__).parents[2])


@dataclass(frozen=True)
class Use:
    """A site that got its kernel."""

    op: FusedOp
    file: str
    line: int
    stage: str
    module: str = ""


@dataclass
class Trial:
    limit: int | None = None
    """How many sites may have their kernels. Those are the same as in a run with no limit."""
    uses: list[Use] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    raised: bool = False
    graphs: int = 0

    def admits(self, use: Use) -> bool:
        if len(self.uses) == self.limit:
            return False
        self.uses.append(use)
        return True


class _Limited(Backend):
    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self._trial = trial

    def compile(
        self,
        compilation: Compilation,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        config: dict[str, Any],
        lower: Callable[..., Any] = lower_with_inductor,
    ) -> Callable[..., Any]:
        compilation.veto = self._veto
        self._trial.graphs += 1
        # The backward pass is compiled here too: later it might be on a thread with the caches on.
        with uncached(), eager_backward():
            config = config | {"fx_graph_cache": False, "fx_graph_remote_cache": False}
            return super().compile(compilation, module, example_inputs, config, lower)

    def _veto(self, site: Site, stage: Stage) -> bool:
        first = min(site.work)
        use = Use(site.op, *source_line(first), stage, module_path(first))
        return not self._trial.admits(use)


class Trials:
    def __init__(self, call: Call, judge: Judge) -> None:
        self._call, self._judge = call, judge
        self.compiles = 0

    def compiled(self, options: dict[str, Any], limit: int | None = None) -> Trial:
        trial = Trial(limit)
        return self._judged(trial, self._compiling(_Limited(trial), options))

    def plain_inductor(self, options: dict[str, Any]) -> Trial:
        ours, theirs = split(options)
        config = inductor_settings(ours.mode, theirs).config
        with uncached(), eager_backward():
            return self._judged(Trial(), self._compiling("inductor", config))

    def uncompiled(self, limit: int | None = None) -> Trial:
        """Here the sites are the model's direct calls of ops."""
        trial = Trial(limit)
        mode = References(lambda op: trial.admits(Use(op, *_callers_line(), "eager")))
        return self._judged(trial, lambda model: eagerly(model, mode))

    def _compiling(self, backend: Any, options: dict[str, Any]) -> Wrap:
        if self._call.generators.were_used:  # Inductor's own random numbers are not eager's
            options = options | {"fallback_random": True}
        self.compiles += 1

        @contextlib.contextmanager
        def wrap(model: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
            with torch_private.compiled_aside(model, backend, options) as compiled:
                yield compiled

        return wrap

    def _judged(self, trial: Trial, wrap: Wrap) -> Trial:
        try:
            results = self._call.run(self._call.memory, wrap)
        except Exception as problem:
            trial.differences, trial.raised = [f"it raises {summary(problem)}"], True
        else:
            trial.differences = list(self._judge.objections(results))
        return trial


def _callers_line() -> tuple[str, int]:
    for frame in inspect.stack(0):
        if not any(map(Path(frame.filename).is_relative_to, _NOT_THE_USERS)):
            return frame.filename, frame.lineno
    return "unknown", 0
