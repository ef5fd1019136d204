"""Comparing one compiled sample with eager: values and gradients, or the error."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import mylib
from benchmarks.samples.entries import Function, Sample, Tensors
from mylib.compile_backend.recorder import Recorder
from mylib.numerics.gradients import gradients
from mylib.tools.check.oracle import Oracle
from mylib.tools.check.results import Declined

OPTIONS = {"mylib.strict": True, "mylib.select": "always"}
NEIGHBOURS = 31
"""The inputs nearby on which eager's error is measured too, as docs/ops.md states the bound."""


@dataclass(frozen=True)
class Outcome:
    fused: bool
    fault: str | None
    inherited: bool = False
    """No kernel of ours ran, and PyTorch's own backend has a fault of the same kind."""


def judge(sample: Sample, trains: bool, inductor: bool) -> Outcome:
    fused, fault = _compare(
        sample, trains, backend="mylib" if inductor else Recorder(), options=OPTIONS
    )
    if fault is None or fused:
        return Outcome(fused, fault)
    theirs = "inductor" if inductor else "aot_eager_decomp_partition"
    _, their_fault = _compare(sample, trains, backend=theirs)
    return Outcome(fused, fault, fault.split(":")[0] == (their_fault or "").split(":")[0])


def _compare(sample: Sample, trains: bool, **how: Any) -> tuple[bool, str | None]:
    """Whether a kernel of ours ran, and any fault as "kind: details"."""
    torch.compiler.reset()
    learning = [name for name, x in sample.tensors.items() if trains and x.requires_grad]
    tensors = {name: x.detach() for name, x in sample.tensors.items()}
    compiled = torch.compile(sample.function, dynamic=False, **how)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", mylib.FallbackWarning)
        got = _attempt(compiled, learning, tensors)
        with torch.autograd.profiler.profile() as profile:  # only now: compiling makes many events
            _attempt(compiled, learning, tensors)
    fused = any(re.match(r"mylib::\w+__cpp", event.name) for event in profile.function_events)
    for warning in caught:
        if issubclass(warning.category, mylib.FallbackWarning):
            return fused, f"falls back: {warning.message}"
    try:
        oracle = Oracle(partial(_results, sample.function, learning), tensors, NEIGHBOURS)
    except Declined as declined:
        return fused, _unlike_error(got, declined.__cause__)
    return fused, _unlike_values(got, oracle)


def _attempt(function: Function, learning: list[str], tensors: Tensors) -> list[Tensor] | Exception:
    try:
        return _results(function, learning, tensors)
    except Exception as problem:
        return problem


def _results(function: Function, learning: list[str], tensors: Tensors) -> list[Tensor]:
    """The outputs, then the gradients under upstream gradients that are equal in every dtype."""
    leaves = {name: tensors[name].detach().requires_grad_() for name in learning}
    with torch.set_grad_enabled(bool(learning)):
        outputs = function(tensors | leaves)
    if not any(y.requires_grad for y in outputs):
        return outputs
    return [y.detach() for y in (*outputs, *gradients(outputs, [*leaves.values()]))]


def _unlike_error(got: list[Tensor] | Exception, expected: BaseException | None) -> str | None:
    if isinstance(got, type(expected)) and not _is_compilers_crash(got):
        return None
    ours = f"raises {_line(got)}" if isinstance(got, Exception) else "returns: a result"
    return f"{ours}, where eager raises {_line(expected)}"


def _is_compilers_crash(problem: object) -> bool:
    """It is a RuntimeError, as most of eager's are."""
    return isinstance(problem, torch._dynamo.exc.BackendCompilerFailed)


def _unlike_values(got: list[Tensor] | Exception, oracle: Oracle) -> str | None:
    if isinstance(got, Exception):
        return f"raises {_line(got)}"
    if _layouts(got) != _layouts(oracle.eager):
        return f"other shapes or dtypes: {_layouts(got)}, where eager has {_layouts(oracle.eager)}"
    difference = oracle.difference(got)
    return difference and f"inaccurate: {difference.describe(f'result {difference.output}')}"


def _layouts(results: Sequence[Tensor]) -> list[str]:
    return [f"{y.dtype}{list(y.shape)}" for y in results]


def _line(problem: BaseException | None) -> str:
    return f"{type(problem).__name__}: {' '.join(str(problem).split())[:200]}"
