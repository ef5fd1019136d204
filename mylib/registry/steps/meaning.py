"""What an expression computes, in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mylib.registry.steps import primitives
from mylib.registry.steps.expression import OPERANDS, Expression, Step

CASTS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
"""The primitives that round to a type. As the last step, one also sets the result's dtype."""


def result_dtype(expression: Expression, otherwise: torch.dtype) -> torch.dtype:
    return CASTS.get(expression.outputs[0].name, otherwise)


def evaluate(
    expression: Expression, x: Tensor, operands: Sequence[Tensor] = (), **others: Tensor
) -> list[Tensor]:
    """In float32 at least, and in the shape of `x`. `others` are `y` and `g`."""
    given = {"x": x, **others, **dict(zip(OPERANDS, operands, strict=False))}
    for name in sorted(expression.inputs - given.keys() - {"row", "col"}):
        raise ValueError(f"the steps read `{name}`, which the call does not give")
    dtype = torch.promote_types(x.dtype, torch.float32)
    values: dict[Step, Tensor] = {}
    for value in expression.steps:
        if value.args:
            result = primitives.named(value.name).meaning(*map(values.__getitem__, value.args))
        elif value.name == "number":
            result = x.new_full((), value.number, dtype=dtype)
        else:
            result = given[value.name] if value.name in given else _positions(x, value.name)
        values[value] = result.to(dtype)
    return [values[output].expand(x.shape) for output in expression.outputs]


def _positions(x: Tensor, name: str) -> Tensor:
    if name == "col":
        return torch.arange(x.shape[-1], device=x.device)
    return torch.arange(x.shape[-2], device=x.device)[:, None] if x.ndim > 1 else x.new_zeros(())
