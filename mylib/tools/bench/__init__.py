"""`mylib.bench`: eager, Inductor and mylib side by side."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from mylib.compile_backend import backend, torch_private
from mylib.compile_backend.options import split
from mylib.tools.bench.race import race
from mylib.tools.bench.results import Benchmark
from mylib.tools.models import calls


def bench(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    seconds: float = 10.0,
    train: bool = False,
) -> Benchmark:
    """Times `model(*args, **kwargs)` for about `seconds` after compiling.

    It runs without gradients, or with `train` with a backward pass. `options` are those of
    `torch.compile`. Inductor gets the ones that are not ours.
    """
    args = calls.positional(model, args)
    with calls.uncompiled(model, options) as (plain, options):
        name = getattr(plain, "__name__", type(plain).__name__)
        return compare(name, plain, plain, args, kwargs or {}, options, seconds, train)


def compare(
    name: str,
    baseline: Callable[..., Any],
    contender: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: dict[str, Any],
    seconds: float,
    train: bool = False,
) -> Benchmark:
    """`baseline` in eager mode and under Inductor, and `contender` under mylib."""
    ours, theirs = split(options)
    config = torch_private.inductor_settings(ours.mode, theirs).config
    models = {
        "eager": baseline,
        "inductor": torch.compile(baseline, options=config, dynamic=False),
        "mylib": torch.compile(contender, backend=backend, options=options, dynamic=False),
    }
    leaves = calls.trainable(baseline, args, kwargs) if train else None
    steps = {who: calls.as_call(model, args, kwargs, leaves) for who, model in models.items()}
    # A gradient that should be zero, as of the keys' bias, is all noise.
    return race(name, steps, seconds, least_scale=0.01 * train)
