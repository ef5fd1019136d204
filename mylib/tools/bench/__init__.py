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
    given = (args,) if isinstance(args, torch.Tensor) else args
    name = getattr(model, "__name__", type(model).__name__)
    return compare(name, model, model, given, kwargs or {}, dict(options or {}), seconds)


def compare(
    name: str,
    baseline: Callable[..., Any],
    contender: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: dict[str, Any],
    seconds: float,
) -> Benchmark:
    """`baseline` in eager mode and under Inductor, and `contender` under mylib."""
    ours, theirs = split(options)
    config = torch_private.inductor_settings(ours.mode, theirs).config
    models = {
        "eager": baseline,
        "inductor": torch.compile(baseline, options=config, dynamic=False),
        "mylib": torch.compile(contender, backend=backend, options=options, dynamic=False),
    }
    calls = {who: functools.partial(f, *args, **kwargs) for who, f in models.items()}
    with torch.no_grad():
        return race(name, calls, seconds)
