"""`mylib.explain`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from mylib.compile_backend import torch_private
from mylib.compile_backend.options import split
from mylib.compile_backend.recorder import Recorder
from mylib.compile_backend.report import Report


def explain(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Report:
    """Says what `torch.compile(model, backend="mylib", options=options)` does with this call.

    The model runs once. Where gradients are needed, the report covers the backward graphs too.
    """
    split(options)  # a bad option should not reach the user wrapped in Dynamo's error
    recorder = Recorder()
    compiled = torch.compile(model, backend=recorder, options=dict(options or {}), dynamic=False)
    try:
        with torch_private.unlimited_recompiles():
            compiled(*((args,) if isinstance(args, torch.Tensor) else args), **(kwargs or {}))
    finally:
        recorder.forget()
    return recorder.report()
