"""Runs of the model in which only the first few sites get their kernels."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import fx

from mylib.compile_backend.compilation import Compilation
from mylib.compile_backend.entry import Backend
from mylib.compile_backend.match.sites import Site
from mylib.compile_backend.options import split
from mylib.compile_backend.report.decisions import Place, Stage, place_of
from mylib.compile_backend.torch_private import (
    eager_backward,
    inductor_settings,
    lower_with_inductor,
    uncached,
)
from mylib.registry.declare.op import FusedOp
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
    compiles_in_order = True

    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self._trial = trial
        self._asked: defaultdict[Compilation, list[Use]] = defaultdict(list)
        self._admitted: Counter[Compilation] = Counter()

    def compile(
        self,
        compilation: Compilation,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        config: dict[str, Any],
        lower: Callable[..., Any] = lower_with_inductor,
    ) -> Callable[..., Any]:
        compilation.veto = functools.partial(self._veto, compilation)
        self._trial.graphs += 1
        # The backward pass is compiled here too: later it might be on a thread with the caches on.
        with uncached(), eager_backward():
            config = config | {"fx_graph_cache": False, "fx_graph_remote_cache": False}
            return super().compile(compilation, module, example_inputs, config, lower)

    def reuse(self, compilation: Compilation, places: dict[Place, Place]) -> bool:
        """Only if the limit would give the same sites their kernels."""
        trial, asked = self._trial, self._asked[compilation]
        room = len(asked) if trial.limit is None else trial.limit - len(trial.uses)
        if min(room, len(asked)) != self._admitted[compilation]:
            return False
        for use in asked:
            place = Place(use.file, use.line, use.module)
            trial.admits(replace(use, module=places.get(place, place).module))
        return True

    def _veto(self, compilation: Compilation, site: Site, stage: Stage) -> bool:
        file, line, module = place_of(min(site.work))
        use = Use(site.op, file, line, stage, module)
        self._asked[compilation].append(use)
        if is_admitted := self._trial.admits(use):
            self._admitted[compilation] += 1
        return not is_admitted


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
