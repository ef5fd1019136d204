"""Choosing a kernel for a legal site, or leaving it to Inductor."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from mylib.compile_backend import guards, torch_private
from mylib.compile_backend.match import operands
from mylib.compile_backend.match.sites import Site
from mylib.compile_backend.select import agreement, builds, load, timing, verdicts
from mylib.compile_backend.select.sizing import Sizing
from mylib.registry import gradients
from mylib.registry.errors import BuildError, warn_once
from mylib.registry.kernel import IF_TIMED_FASTER, Kernel
from mylib.registry.signature import Arguments, map_tensors, tensors_in

_LIKELY_SIZE = 512
_MOST_GROWTH = 32 << 20  # in bytes. A batch of 512 images is unlikely, and slow to time
_BUSY = "the machine was too busy to time it"
_TOO_LARGE = "it is too large to time"
_NO_EVIDENCE = "it has no rule, and was not timed"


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
        self._needs_evidence = select == "auto"
        self._policy = policy
        self._on_failure = on_failure
        self._choices: dict[Any, Choice] = {}
        self._is_busy = is_busy
        self.was_disturbed = False
        """Whether it turned out to be so midway."""

    def foresee(self, sites: Iterable[Site]) -> None:
        """Builds what these sites will need, side by side."""
        needed: list[Kernel] = []
        for site in sites:
            with (
                contextlib.suppress(Exception),  # choosing will meet it again, and report it
                torch_private.fake_mode_of(site.work),
                torch.no_grad(),
                guards.no_guards(),
            ):
                fakes = {name: operands.fake_value(x) for name, x in site.recipes.items()}
                needed += [k for k in site.op.kernels if self._will_run(site, k, fakes)]
        builds.together(needed)

    def _will_run(self, site: Site, kernel: Kernel, fakes: Arguments) -> bool:
        if not kernel.serves(tensors_in(fakes)[0].device) or kernel.why_unsupported(fakes):
            return False
        if self._policy == "always" or site.direct:
            return self._policy == "always" or not site.op.is_inlined(fakes)
        return self._times(site, kernel, fakes) or not _why_unprofitable(kernel, fakes)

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
                kernels.append((kernel, arguments))
            elif reasons:
                return Choice(None, "; ".join(filter(None, reasons.values())))
        if not kernels:
            return Choice(None, f"it has no {device.type} kernel")
        must_win = False
        for kernel, arguments in kernels if self._policy != "always" else ():
            reason = _why_unprofitable(kernel, arguments)
            if reason == IF_TIMED_FASTER and self._policy == "auto":
                must_win = True
            elif reason:
                return Choice(None, reason)
        builds.together(kernel for kernel, _ in kernels)
        for kernel, _ in kernels:
            kernel.prepare()
        used, hinted = [kernel for kernel, _ in kernels], map_tensors(torch_private.at_hint, fakes)
        if self._policy != "auto" or (any(kernel.profitable for kernel in used) and not must_win):
            return self._untimed(site, used, hinted, needs_grad)
        first = used[0]
        reference = agreement.steps(op, needs_grad)[1]
        try:
            timed = self._timed(
                first,
                fakes,
                lambda at: agreement.affordable(op, first, fakes, at, reference),
                lambda at: timing.Step(op, first, map_tensors(at, fakes), needs_grad),
            )
        except torch.OutOfMemoryError:  # so the model may well need the memory that the op saves
            return self._untimed(site, used, hinted, needs_grad)
        if isinstance(timed, str) and must_win:
            return _with_note(Choice(None, IF_TIMED_FASTER), timed)
        if isinstance(timed, str):
            return _with_note(self._untimed(site, used, hinted, needs_grad), timed)
        return Choice(timed[0].kernel, f"with its backward, {timed[0].reason}")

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
        timed: tuple[Choice, float] | str = ""
        if not site.direct and self._times(site, kernel, fakes):
            kernel.prepare()
            timed = self._timed(
                kernel,
                fakes,
                functools.partial(timing.Trial.affordable, site, kernel, fakes),
                functools.partial(timing.Trial.of, site, kernel, fakes),
            )
        if not isinstance(timed, str):
            return replace(timed[0], deferred=bool(undecided)), timed[1]
        is_forced = site.direct or self._policy == "always"
        if not is_forced and (reason := _why_unprofitable(kernel, fakes)):
            choice = Choice(None, reason)
        else:
            kernel.prepare()
            choice = self._untimed(site, [kernel], hinted, None)
        return replace(_with_note(choice, timed), deferred=bool(undecided)), None

    def _times(self, site: Site, kernel: Kernel, fakes: Arguments) -> bool:
        if self._policy != "auto" or not kernel.is_timed:
            return False
        has_baseline = kernel.profitable is None or bool(timing.library_calls(site))
        return has_baseline or _why_unprofitable(kernel, fakes) == IF_TIMED_FASTER

    def _timed(
        self,
        kernel: Kernel,
        fakes: Arguments,
        affordable: Callable[[Sizing], Sizing | None],
        trial_at: Callable[[Sizing], timing.Trial | timing.Step],
    ) -> tuple[Choice, float] | str:
        """With the time at the first call's sizes, or else why it was not timed.

        A gain at larger sizes may outweigh a loss.
        """
        if (sized := affordable(torch_private.at_hint)) is None:
            return _TOO_LARGE
        if (first := self._verdict(trial_at(sized))) is None:
            return _BUSY
        wins, reason = first.wins, f"kernel {kernel.spec.name} {first}"
        if sized is not torch_private.at_hint:
            reason += " at smaller sizes"
        for larger in _sizes_to_time(kernel, fakes) if first.correct and not wins else ():
            if affordable(larger) is not larger:
                continue
            if (later := self._verdict(trial_at(larger))) is None:
                return _BUSY
            if later.wins and later.gain + first.gain > 0:
                wins, reason = True, f"{reason}; at a larger size it {later}"
                break
        return Choice(kernel if wins else None, reason, lost=not wins), first.kernel_seconds

    def _verdict(self, trial: timing.Trial | timing.Step) -> verdicts.Verdict | None:
        if self._is_busy or self.was_disturbed:
            return verdicts.recall(trial.key())

        def measure() -> verdicts.Verdict:
            torch_private.finish_building()  # the compiler would disturb the timing
            return trial.measure()

        try:
            return verdicts.recall_or_measure(trial.key(), measure)
        except load.Disturbed:
            self.was_disturbed = True
            return None

    def _untimed(
        self, site: Site, used: list[Kernel], fakes: Arguments, needs_grad: list[bool] | None
    ) -> Choice:
        """Timing holds a kernel against its reference. Without it, that is done here.

        `always` forces a kernel that has no rule yet, so that its author can watch it run.
        """
        kernel = used[0]
        has_rule = any(k.profitable or not k.is_timed for k in used)
        if self._needs_evidence and not has_rule and not site.direct:
            return Choice(None, _NO_EVIDENCE)
        is_draft = self._policy == "always" and not any(k.profitable or k.is_built_in for k in used)
        if site.direct or is_draft or agreement.is_correct(site.op, kernel, fakes, needs_grad):
            return Choice(kernel, f"kernel {kernel.spec.name}")
        reason = f"kernel {kernel.spec.name} gave a wrong result on sample data"
        op = kernel.op.public_name
        warn_once(f"{op}: {reason}, so Inductor runs those sites. `mylib check {op}` says more.")
        return Choice(None, reason)


def _why_unprofitable(kernel: Kernel, fakes: Arguments) -> str | None:
    """A dynamic graph may come to larger sizes, where the gain outweighs a small call's loss."""
    reason = kernel.why_unprofitable(map_tensors(torch_private.at_hint, fakes))
    for larger in torch_private.at_larger_sizes(tensors_in(fakes), _LIKELY_SIZE) if reason else ():
        if not kernel.why_unprofitable(map_tensors(larger, fakes)):
            return None
    return reason


def _sizes_to_time(kernel: Kernel, fakes: Arguments) -> Iterator[Sizing]:
    tensors = tensors_in(fakes)
    for larger in torch_private.at_larger_sizes(tensors, _LIKELY_SIZE):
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
