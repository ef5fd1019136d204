"""`mylib.verify`: a compiled model against eager, on the user's own inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from mylib.compile_backend.options import validated
from mylib.compile_backend.report.decisions import JOINT
from mylib.tools.models.calls import positional
from mylib.tools.verify.call import GRADIENT, MUTATED, OUTPUT, Call
from mylib.tools.verify.judge import Judge
from mylib.tools.verify.results import Verification
from mylib.tools.verify.search import blame
from mylib.tools.verify.trials import Trials


def verify(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Verification:
    """Compares `torch.compile(model, backend="mylib", options=options)` with eager on this call.

    It covers outputs, mutated tensors and, where they are needed, gradients. On a difference it
    names the sites at fault. The model and its inputs are left as they were.
    """
    call = Call(model, positional(model, args), kwargs or {})
    options = validated(call.options if options is None else options)
    judge = Judge(call)
    trials = Trials(call, judge)
    trial = trials.compiled(options)
    outputs, mutated, gradients = (
        sum(name.startswith(kind) for name in judge.names) for kind in (OUTPUT, MUTATED, GRADIENT)
    )
    # A site of the joint graph comes again in the forward graph.
    later = (use for use in trial.uses if use.stage != JOINT)
    result = Verification(
        outputs=outputs + judge.plain_outputs(),
        mutated=mutated,
        gradients=gradients,
        counts=Counter(use.op.spec.public_name for use in later),
        differences=trial.differences,
        notes=judge.notes,
    )
    if trial.differences:
        blame(trials, options, trial, result)
        result.compiles = trials.compiles
    elif not trial.graphs:
        result.notes.append("Dynamo compiled no graph, so all of the model ran in eager mode.")
    if result.inductor_differs and call.generators.were_used and not trial.raised:
        result.notes.append(
            "The model draws random numbers, and Inductor may draw them in another order. "
            "Call `model.eval()`, or set dropout to 0, and verify again."
        )
    return result
