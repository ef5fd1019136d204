"""`mylib.bench`: eager, Inductor and mylib side by side."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from mylib.compile_backend import backend, torch_private
from mylib.compile_backend.options import split
from mylib.tools.bench.race import race
from mylib.tools.bench.results import Benchmark


def bench(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    seconds: float = 10.0,
) -> Benchmark:
    """Times `model(*args, **kwargs)` without gradients, for about `seconds` after compiling.

    `options` are those of `torch.compile`. Inductor gets the ones that are not ours.
    """
    ours, theirs = split(options)
    config = torch_private.inductor_settings(ours.mode, theirs).config
    given = (args,) if isinstance(args, torch.Tensor) else args
    models = {
        "eager": model,
        "inductor": torch.compile(model, options=config, dynamic=False),
        "mylib": torch.compile(model, backend=backend, options=dict(options or {}), dynamic=False),
    }
    calls = {name: functools.partial(f, *given, **(kwargs or {})) for name, f in models.items()}
    name = getattr(model, "__name__", type(model).__name__)
    with torch.no_grad():
        return race(name, calls, seconds)
