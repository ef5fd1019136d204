"""What an expression computes, in plain PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mylib.registry.steps import primitives
from mylib.registry.steps.derivatives import differentiated
from mylib.registry.steps.expression import OPERANDS, Expression
from mylib.registry.torch_private import constant_under_dynamo

CASTS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
"""The primitives that round to a type. As the last step, one also sets the result's dtype."""


def result_dtype(expression: Expression, otherwise: torch.dtype) -> torch.dtype:
    return CASTS.get(expression.outputs[0].name, otherwise)


def evaluate(
    steps: str, x: Tensor, operands: Sequence[Tensor] = (), by: Sequence[str] = (), **others: Tensor
) -> list[Tensor]:
    """The results, and then the gradients of the inputs in `by`. `others` are `y` and `g`.

    They are in float32 at least, and in the shape of `x`.
    """
    given = {"x": x, **others, **dict(zip(OPERANDS, operands, strict=False))}
    dtype = torch.promote_types(x.dtype, torch.float32)
    lines, outputs = _listing(steps, tuple(by))
    values: list[Tensor] = []
    for name, args, number in lines:
        if args:
            result = primitives.named(name).meaning(*[values[arg] for arg in args])
        elif name == "number":
            result = x.new_full((), number, dtype=dtype)
        elif name in ("row", "col"):
            result = _positions(x, name)
        elif name in given:
            result = given[name]
        else:
            raise ValueError(f"the steps read `{name}`, which the call does not give")
        values.append(result.to(dtype))
    return [values[output].expand(x.shape) for output in outputs]


@constant_under_dynamo
def _listing(steps: str, by: tuple[str, ...]) -> Any:
    """As plain tuples, since Dynamo can trace a reference but not the parser."""
    expression = differentiated(steps, by)
    place = {value: index for index, value in enumerate(expression.steps)}.__getitem__
    lines = tuple((s.name, tuple(map(place, s.args)), s.number) for s in expression.steps)
    return lines, tuple(map(place, expression.outputs))


def _positions(x: Tensor, name: str) -> Tensor:
    if name == "col":
        return torch.arange(x.shape[-1], device=x.device)
    return torch.arange(x.shape[-2], device=x.device)[:, None] if x.ndim > 1 else x.new_zeros(())
