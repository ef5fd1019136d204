"""Pieces of `supports` and `profitable`. A `why_` function returns a reason or None."""

from typing import Any

import torch
from torch import Tensor

from mylib.registry.definition.kernel import Rule

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def why_not_like(
    name: str, tensor: Tensor | None, shape: tuple[int, ...], *dtypes: torch.dtype
) -> str | None:
    if tensor is None:
        return None
    if tensor.dtype not in dtypes:
        return f"`{name}` is {tensor.dtype}, not {dtypes[0]}"
    if tensor.ndim != len(shape) or tensor.shape != shape:
        return f"`{name}` has the shape {list(tensor.shape)}, not {list(shape)}"
    return None


def why_no_features(x: Tensor) -> str | None:
    return "the input has no features" if x.ndim == 0 or x.shape[-1] == 0 else None


def broadcasts_to(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return len(tensor.shape) <= len(shape) and all(
        size == 1 or size == full for size, full in sizes
    )


def both(first: Rule, second: Rule) -> Rule:
    def rule(*arguments: Any) -> Any:
        answer = first(*arguments)
        return second(*arguments) if answer is True else answer

    return rule


def of_inputs(rule: Rule) -> Rule:
    """A backward's rule that is `rule` on the op's inputs."""

    def of_backward(grads: Any, inputs: Any, *_: Any) -> Any:
        return rule(*inputs)

    return of_backward


def left_to_inductor(*arguments: object) -> str:
    """Whole models are no faster with the norms or gating as calls."""
    return "Inductor runs this at memory speed, and can fuse it with its neighbours"
