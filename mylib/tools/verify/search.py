"""From a run that differs to the sites at fault.

Declining a site lets other ops take its nodes, and changes the graphs of later stages. So a search
keeps the first n choices and declines all that follow: the sites before the cut stay the same.
"""

from __future__ import annotations

import functools
import linecache
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mylib.registry.declare import catalog
from mylib.tools.verify.results import Fault, Verification
from mylib.tools.verify.trials import Trial, Trials, Use

_DISABLE = "mylib.disable"
_MOST_FAULTS = 8


def blame(trials: Trials, options: dict[str, Any], failed: Trial, result: Verification) -> None:
    """Adds each fault to `result`, until the model agrees with eager or no site is to blame."""
    bare = trials.compiled(options, 0) if failed.uses else failed
    if bare.differences:
        _blame_without_sites(trials, options, result)
        return
    disabled = list(options.get(_DISABLE, ()))
    while failed.differences and failed.uses and len(result.faults) < _MOST_FAULTS:
        first = _first_to_fail(functools.partial(trials.compiled, options), failed)
        use = first.uses[-1]
        entry = f"{_name(use)}@{Path(use.file).name}:{use.line}"
        if entry in disabled:  # a direct call whose reference cannot be inlined keeps its kernel
            return
        disabled.append(entry)
        result.faults.append(_fault(first, failed, entry))
        options = options | {_DISABLE: list(disabled)}
        failed = trials.compiled(options)
    if not failed.differences:
        result.remedy = {_DISABLE: disabled}
    elif len(result.faults) < _MOST_FAULTS:
        _blame_without_sites(trials, options, result)


def _blame_without_sites(trials: Trials, options: dict[str, Any], result: Verification) -> None:
    eager = trials.uncompiled()
    if eager.differences and eager.uses:
        result.faults.append(_fault(_first_to_fail(trials.uncompiled, eager), eager, None))
    else:
        result.inductor_differs = bool(trials.plain_inductor(options).differences)


def _first_to_fail(run: Callable[[int], Trial], failed: Trial) -> Trial:
    """A trial that fails, and that would pass without its last site."""
    good, bad = 0, len(failed.uses)
    while bad - good > 1:
        middle = (good + bad) // 2
        trial = run(middle)
        if trial.differences and trial.uses:
            bad, failed = middle, trial
        else:
            good = middle
    return failed


def _name(use: Use) -> str:
    """The declared op, of which this may be the backward."""
    op = next(op for op in catalog.ops() if use.op in op.family())
    return op.name.removeprefix(f"{catalog.BUILT_IN}::")


def _fault(first: Trial, whole: Trial, entry: str | None) -> Fault:
    def place(use: Use) -> tuple[Any, ...]:
        return use.op, use.file, use.line, use.stage

    use = first.uses[-1]
    return Fault(
        op=use.op.spec.public_name,
        file=use.file,
        line=use.line,
        source=linecache.getline(use.file, use.line).strip(),
        module=use.module,
        stage=use.stage,
        site=list(map(place, first.uses)).count(place(use)),
        sites=list(map(place, whole.uses)).count(place(use)),
        difference=first.differences[0],
        disable=entry,
    )
