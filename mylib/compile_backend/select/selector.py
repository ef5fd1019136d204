"""Choosing a kernel for a legal site, or leaving it to Inductor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from mylib.compile_backend import guards, torch_private
from mylib.compile_backend.match import operands
from mylib.compile_backend.match.sites import Site
from mylib.compile_backend.select import agreement, timing, verdicts
from mylib.registry import gradients
from mylib.registry.errors import BuildError, warn_once
from mylib.registry.kernel import Kernel
from mylib.registry.signature import Arguments, map_tensors, tensors_in
from mylib.registry.steps import primitives


@dataclass(frozen=True)
class Choice:
    kernel: Kernel | None
    reason: str
    inlined: bool = False
    """Whether Inductor gets the reference's steps in place of a direct call."""
    deferred: bool = False
    """Whether the kernel may not support other sizes, so that each call must ask it."""
    remark: str = ""
    """On how the site was confirmed."""
    lost: bool = False
    """Whether every kernel was timed, and was slower."""


class Selector:
    def __init__(self, policy: str, on_failure: Callable[[str, Exception], None]) -> None:
        self._policy = policy
        self._on_failure = on_failure
        self._choices: dict[Any, Choice] = {}

    def __call__(self, site: Site, needs_grad: list[bool] | None = None) -> Choice:
        """With `needs_grad`, for the op and its backward. Equal layers share one choice."""
        with torch_private.fake_mode_of(site.work), torch.no_grad(), guards.no_guards():
            fakes = {name: operands.fake_value(recipe) for name, recipe in site.recipes.items()}
            layouts = repr((map_tensors(_layout, fakes), needs_grad))
            key = site.op, site.direct, layouts, len(site.work)
            if key not in self._choices and needs_grad is None:
                self._choices[key] = self._choose(site, fakes)
            elif key not in self._choices and needs_grad is not None:
                try:
                    self._choices[key] = self._choose_with_backward(site, fakes, needs_grad)
                except Exception as problem:
                    self._on_failure(f"selecting kernels for {site.op.name}", problem)
                    self._choices[key] = Choice(None, _as_reason(problem))
        return self._choices[key]

    def _choose_with_backward(self, site: Site, fakes: Arguments, needs_grad: list[bool]) -> Choice:
        """As direct calls will, this takes the first kernel of each pass that supports the site."""
        if not torch_private.has_hints(tensors_in(fakes)):
            return Choice(None, "a size depends on the data")
        op, device = site.op, tensors_in(fakes)[0].device
        kernels = []
        for member, arguments in gradients.calls(op, fakes, needs_grad):
            reasons = {k: k.why_unsupported(arguments) for k in member.kernels if k.serves(device)}
            kernel = next((k for k, reason in reasons.items() if reason is None), None)
            if kernel is not None:
                kernels.append((kernel, map_tensors(torch_private.at_hint, arguments)))
            elif reasons:
                return Choice(None, "; ".join(filter(None, reasons.values())))
        if not kernels:
            return Choice(None, f"it has no {device.type} kernel")
        for kernel, hinted in kernels if self._policy != "always" else ():
            if reason := kernel.why_unprofitable(hinted):
                return Choice(None, reason)
        for kernel, _ in kernels:
            kernel.prepare()
        used, hinted = [kernel for kernel, _ in kernels], map_tensors(torch_private.at_hint, fakes)
        if self._policy != "auto" or any(kernel.profitable for kernel in used):
            return self._untimed(site, used, hinted, needs_grad)
        first = used[0]
        step = timing.Step(op, first, hinted, needs_grad)
        verdict = verdicts.recall_or_measure(step.key(), step.measure)
        reason = f"with its backward, kernel {first.spec.name} {verdict}"
        return Choice(first if verdict.wins else None, reason)

    def _choose(self, site: Site, fakes: Arguments) -> Choice:
        if site.direct and self._policy != "always" and site.op.is_inlined(fakes):
            return Choice(None, "its steps are inlined, for Inductor to fuse", inlined=True)
        device = tensors_in(fakes)[0].device
        refusals = []
        accepted: list[tuple[float, Choice]] = []
        for kernel in site.op.kernels:
            if kernel.serves(device):
                try:
                    choice, seconds = self._consider(site, kernel, fakes)
                except Exception as problem:
                    self._on_failure(f"selecting a kernel for {site.op.name}", problem)
                    choice, seconds = Choice(None, _as_reason(problem)), None
                if choice.kernel is None:
                    refusals.append(choice)
                elif seconds is None and not accepted:
                    return choice
                elif seconds is not None:
                    accepted.append((seconds, choice))
        if accepted:
            return min(accepted, key=lambda entry: entry[0])[1]
        reason = (
            "; ".join(choice.reason for choice in refusals) or f"it has no {device.type} kernel"
        )
        return Choice(None, reason, lost=all(choice.lost for choice in refusals))

    def _consider(
        self, site: Site, kernel: Kernel, fakes: Arguments
    ) -> tuple[Choice, float | None]:
        """The choice for this kernel alone, and its time if that was measured."""
        if not torch_private.has_hints(tensors_in(fakes)):
            return Choice(None, "a size depends on the data"), None
        with guards.no_guards() as undecided:
            if reason := kernel.why_unsupported(fakes):
                return Choice(None, reason), None
        hinted = map_tensors(torch_private.at_hint, fakes)
        policy = "always" if site.direct else self._policy
        timed = policy == "auto" and (kernel.profitable is None or timing.library_calls(site))
        if policy != "always" and not timed and (reason := kernel.why_unprofitable(hinted)):
            return Choice(None, reason), None
        kernel.prepare()
        seconds = None
        if timed:
            trial = timing.Trial(site, kernel, timing.as_they_arrive(site, hinted))
            verdict = verdicts.recall_or_measure(trial.key(), trial.measure)
            reason, seconds = f"kernel {kernel.spec.name} {verdict}", verdict.kernel_seconds
            choice = Choice(kernel if verdict.wins else None, reason, lost=not verdict.wins)
        else:
            choice = self._untimed(site, [kernel], hinted, None)
        return replace(choice, deferred=bool(undecided)), seconds

    def _untimed(
        self, site: Site, used: list[Kernel], fakes: Arguments, needs_grad: list[bool] | None
    ) -> Choice:
        """Timing holds a kernel against its reference. Without it, a user's is checked here.

        `always` forces a kernel that has no rule yet, so that its author can watch it run.
        """
        kernel = used[0]
        is_forced = self._policy == "always" and not any(k.profitable for k in used)
        is_ours = all(k.is_built_in for k in used) and not primitives.of_users(fakes.values())
        is_trusted = site.direct or is_forced or is_ours
        if is_trusted or agreement.is_correct(site, kernel, fakes, needs_grad):
            return Choice(kernel, f"kernel {kernel.spec.name}")
        reason = f"kernel {kernel.spec.name} gave a wrong result on sample data"
        op = kernel.op.public_name
        warn_once(f"{op}: {reason}, so Inductor runs those sites. `mylib check {op}` says more.")
        return Choice(None, reason)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _as_reason(problem: Exception) -> str:
    if isinstance(problem, BuildError):
        return str(problem)
    return f"{type(problem).__name__}: {problem}".partition("\n")[0]
