"""Deriving inputs that hide whole rows, and inputs with NaN where it is hidden.

A kernel that skips what a mask hides is right on finite values, but `NaN * 0` is NaN.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from mylib.numerics.gradients import gradients
from mylib.registry.declare.op import FusedOp
from mylib.registry.lists import gathered, spread
from mylib.registry.schema.signature import Arguments, as_tuple, invoke
from mylib.tools.check import layouts
from mylib.tools.check.inputs import Case


def derived(op: FusedOp, example: Case) -> Iterator[Case]:
    other_masks = [
        replace(example, change="mask", label=label, values=values, original=example)
        for label, values in _other_masks(spread(example.values))
    ]
    yield from other_masks
    for case in (example, *other_masks):
        entries = spread(case.values)
        for name, hidden in _without_effect(op, entries):
            planted = entries | {name: entries[name].masked_fill(hidden, math.nan)}
            label = f"{case.label}, with nan in the masked part of `{name}`"
            yield Case(op.spec, "not finite", label, gathered(planted), original=example)


def _other_masks(entries: Arguments) -> Iterator[tuple[str, Arguments]]:
    """Either value of a mask may be the one that hides."""
    for name, mask in entries.items():
        for value in _mask_values(mask):
            one_row = layouts.contiguous(mask)
            one_row[(0,) * max(mask.ndim - 1, 1)] = value
            whole = torch.full_like(mask, value)
            yield f"with a row of `{name}` {value}", gathered(entries | {name: one_row})
            yield f"with all of `{name}` {value}", gathered(entries | {name: whole})


def _mask_values(x: object) -> tuple[float, ...]:
    """The two values of a mask of booleans, a mask of factors or an additive mask."""
    if not isinstance(x, Tensor) or x.ndim == 0 or x.numel() == 0 or x.is_complex():
        return ()
    if x.dtype == torch.bool:
        return False, True
    found = set(x.double().unique().tolist())
    return next((pair for pair in ((0, 1), (0, -math.inf)) if found <= set(pair)), ())


def _without_effect(op: FusedOp, entries: Arguments) -> Iterator[tuple[str, Tensor]]:
    """The elements whose gradient is zero. That finds lengths and ignored labels too."""
    leaves = {
        name: x.detach().requires_grad_()
        for name, x in entries.items()
        if isinstance(x, Tensor) and x.is_floating_point() and x.element_size() > 1
    }
    try:
        with torch.enable_grad():
            outputs = as_tuple(invoke(op.reference, op.spec, gathered(entries | leaves)))
            found = gradients(outputs, [*leaves.values()])
    except Exception:  # the reference has no gradients, so any element may be hidden
        found = tuple(map(torch.zeros_like, leaves.values()))
    for name, gradient in zip(leaves, found, strict=True):
        if (gradient == 0).any():
            yield name, gradient == 0
