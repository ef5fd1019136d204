"""Choosing a kernel for a legal site, or leaving it to Inductor."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from mylib.compile_backend import guards, torch_private
from mylib.compile_backend.joint.backward import Wiring
from mylib.compile_backend.match import operands
from mylib.compile_backend.match.sites import Site
from mylib.compile_backend.select import agreement, builds, load, timing, verdicts
from mylib.compile_backend.select.policy import LIKELY_SIZE, Pass, Policy
from mylib.compile_backend.select.sizing import Sizing
from mylib.registry.definition.advice import Measure, Skip, Take
from mylib.registry.definition.kernel import Kernel
from mylib.registry.dispatch import gradients
from mylib.registry.errors import BuildError, warn_once
from mylib.registry.schema.signature import Arguments, map_tensors, tensors_in
from mylib.runtime import library

_MOST_GROWTH = 32 << 20  # in bytes. A batch of 512 images is unlikely, and slow to time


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
    wiring: Wiring | None = None
    """For a site that was confirmed with its backward pass."""
    lost: bool = False
    """Whether every kernel was timed, and was slower."""
    seconds: float | None = None
    """That the kernel took, if it was timed."""


class _NotTimed(Exception):
    """Says why."""


class Selector:
    def __init__(
        self,
        select: str,
        policy: str,
        on_failure: Callable[[str, Exception], None],
        is_busy: bool = False,
    ) -> None:
        """`select` is the option, and `policy` what it comes to in this process.

        On a machine that `is_busy`, a site that has no verdict follows its rule.
        """
        self._policy = Policy(policy, needs_evidence=select == "auto")
        self._on_failure = on_failure
        self._choices: dict[Any, Choice] = {}
        self._is_busy = is_busy
        self.was_disturbed = False
        """Whether it turned out to be so midway."""

    def foresee(self, sites: Iterable[Site]) -> None:
        """Builds what these sites will need, side by side."""
        needed: list[Kernel] = []
        for site in sites:
            # Choosing will meet any error again, and report it.
            with contextlib.suppress(Exception), _fakes_of(site) as fakes:
                needed += [k for k in _kernels(site, fakes) if self._will_run(site, k, fakes)]
        builds.together(needed)

    def _will_run(self, site: Site, kernel: Kernel, fakes: Arguments) -> bool:
        if kernel.why_unsupported(fakes) or self._is_inlined(site, fakes):
            return False
        return not isinstance(self._policy.advice(site, [Pass(kernel, fakes)], False), Skip)

    def _is_inlined(self, site: Site, fakes: Arguments) -> bool:
        return site.direct and self._policy.name != "always" and site.op.is_inlined(fakes)

    def __call__(self, site: Site, needs_grad: list[bool] | None = None) -> Choice:
        """With `needs_grad`, for the op and its backward. Equal layers share one choice."""
        with _fakes_of(site) as fakes:
            layouts = repr((map_tensors(_layout, fakes), needs_grad))
            key = site.op, site.direct, layouts, len(site.work)
            if key not in self._choices:
                self._choices[key] = self._choose(site, fakes, needs_grad)
        return self._choices[key]

    def _choose(self, site: Site, fakes: Arguments, needs_grad: list[bool] | None) -> Choice:
        if self._is_inlined(site, fakes):
            return Choice(None, "its steps are inlined, for Inductor to fuse", inlined=True)
        if not torch_private.has_hints(tensors_in(fakes)):
            return Choice(None, "a size depends on the data")
        if needs_grad is not None:
            return self._guarded(site, self._choose_with_backward, fakes, needs_grad)
        refusals: list[Choice] = []
        winners: list[Choice] = []
        for kernel in _kernels(site, fakes):
            choice = self._guarded(site, self._consider, kernel, fakes)
            if choice.kernel is None:
                refusals.append(choice)
            elif choice.seconds is not None:
                winners.append(choice)
            elif not winners:
                return choice
        if winners:
            return min(winners, key=lambda choice: choice.seconds or 0.0)
        reason = "; ".join(choice.reason for choice in refusals) or _no_kernel(fakes)
        return Choice(None, reason, lost=all(choice.lost for choice in refusals))

    def _guarded(self, site: Site, choose: Callable[..., Choice], *args: Any) -> Choice:
        try:
            return choose(site, *args)
        except Exception as problem:
            self._on_failure(f"selecting a kernel for {site.op.name}", problem)
            return Choice(None, _as_reason(problem))

    def _consider(self, site: Site, kernel: Kernel, fakes: Arguments) -> Choice:
        with guards.no_guards() as undecided:
            if reason := kernel.why_unsupported(fakes):
                return Choice(None, reason)
        choice = self._decide(site, [Pass(kernel, fakes)], fakes, None)
        return replace(choice, deferred=bool(undecided))

    def _choose_with_backward(self, site: Site, fakes: Arguments, needs_grad: list[bool]) -> Choice:
        """As direct calls will, this takes the first kernel of each pass that supports the site."""
        device, passes = tensors_in(fakes)[0].device, []
        for member, arguments in gradients.calls(site.op, fakes, needs_grad):
            reasons = {k: k.why_unsupported(arguments) for k in member.kernels if k.serves(device)}
            if kernel := next((k for k, reason in reasons.items() if reason is None), None):
                passes.append(Pass(kernel, arguments))
            elif reasons:
                return Choice(None, "; ".join(filter(None, reasons.values())))
        if not passes:
            return Choice(None, _no_kernel(fakes))
        return self._decide(site, passes, fakes, needs_grad)

    def _decide(
        self, site: Site, passes: list[Pass], fakes: Arguments, needs_grad: list[bool] | None
    ) -> Choice:
        advice = self._policy.advice(site, passes, trains=needs_grad is not None)
        if isinstance(advice, Skip):
            return Choice(None, advice.reason)
        kernels, note = [each.kernel for each in passes], ""
        if needs_grad is not None:  # no site of this stage was foreseen
            builds.together(kernels)
        for kernel in kernels:
            kernel.prepare()
        if isinstance(advice, Measure):
            try:
                return self._timed(site, kernels[0], fakes, needs_grad)
            except _NotTimed as obstacle:
                advice, note = advice.otherwise, str(obstacle)
            except torch.OutOfMemoryError:
                if needs_grad is None:
                    raise
                # The model may well need the memory that the op saves.
                advice = Take() if any(k.profitable for k in kernels) else advice.otherwise
        if isinstance(advice, Skip):
            return _with_note(Choice(None, advice.reason), note)
        return _with_note(self._untimed(site, kernels, fakes, needs_grad), note)

    def _timed(
        self, site: Site, kernel: Kernel, fakes: Arguments, needs_grad: list[bool] | None
    ) -> Choice:
        """At the first call's sizes. A gain at larger sizes may outweigh a loss there."""
        wanted = timing.trial(site, kernel, fakes, needs_grad, torch_private.at_hint)
        if (trial := wanted.shortened().affordable()) is None:
            raise _NotTimed("it is too large to time")
        first = self._verdict(trial)
        wins, reason = first.wins, f"kernel {kernel.spec.name} {first.beside(trial.baseline)}"
        if trial is not wanted:
            reason += " at smaller sizes"
        for sized in _sizes_to_time(kernel, fakes) if first.correct and not wins else ():
            larger = timing.trial(site, kernel, fakes, needs_grad, sized)
            if larger.affordable() is larger:
                later = self._verdict(larger)
                if wins := later.wins and later.gain + first.gain > 0:
                    reason += f"; at a larger size it {later.beside(larger.baseline)}"
                    break
        if needs_grad is not None:
            reason = f"with its backward, {reason}"
        return Choice(kernel if wins else None, reason, lost=not wins, seconds=first.kernel_seconds)

    def _verdict(self, trial: timing.Trial) -> verdicts.Verdict:
        def measure() -> verdicts.Verdict:
            if self._is_busy or self.was_disturbed:
                raise load.Disturbed
            torch_private.finish_building()  # the compiler would disturb the timing
            library.finish_building()
            return trial.measure()

        try:
            return verdicts.recall_or_measure(trial.key(), measure)
        except load.Disturbed:
            self.was_disturbed = not self._is_busy
            raise _NotTimed("the machine was too busy to time it") from None

    def _untimed(
        self, site: Site, used: list[Kernel], fakes: Arguments, needs_grad: list[bool] | None
    ) -> Choice:
        """Timing holds a kernel against its reference. Without it, that is done here.

        `always` forces a kernel that has no rule yet, so that its author can watch it run.
        """
        kernel, hinted = used[0], map_tensors(torch_private.at_hint, fakes)
        is_known = any(k.profitable or k.is_built_in for k in used)
        is_draft = self._policy.name == "always" and not is_known
        if site.direct or is_draft or agreement.is_correct(site.op, kernel, hinted, needs_grad):
            return Choice(kernel, f"kernel {kernel.spec.name}")
        reason = f"kernel {kernel.spec.name} gave a wrong result on sample data"
        op = kernel.op.public_name
        warn_once(f"{op}: {reason}, so Inductor runs those sites. `mylib check {op}` says more.")
        return Choice(None, reason)


@contextlib.contextmanager
def _fakes_of(site: Site) -> Iterator[Arguments]:
    with torch_private.fake_mode_of(site.work), torch.no_grad(), guards.no_guards():
        yield {name: operands.fake_value(recipe) for name, recipe in site.recipes.items()}


def _kernels(site: Site, fakes: Arguments) -> list[Kernel]:
    return [kernel for kernel in site.op.kernels if kernel.serves(tensors_in(fakes)[0].device)]


def _no_kernel(fakes: Arguments) -> str:
    return f"it has no {tensors_in(fakes)[0].device.type} kernel"


def _sizes_to_time(kernel: Kernel, fakes: Arguments) -> Iterator[Sizing]:
    tensors = tensors_in(fakes)
    for larger in torch_private.at_larger_sizes(tensors, LIKELY_SIZE):
        growth = sum(larger(x).nbytes - torch_private.at_hint(x).nbytes for x in tensors)
        if growth <= _MOST_GROWTH and not kernel.why_unsupported(map_tensors(larger, fakes)):
            yield larger


def _with_note(choice: Choice, note: str) -> Choice:
    return replace(choice, reason=f"{choice.reason}; {note}") if note else choice


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _as_reason(problem: Exception) -> str:
    if isinstance(problem, BuildError):
        return str(problem)
    return f"{type(problem).__name__}: {problem}".partition("\n")[0]
