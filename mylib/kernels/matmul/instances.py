"""A bias, a named activation and a residual as steps. linear.cpp has the same for C++."""

from typing import TypeVar

from mylib.kernels.kit.activations import activated

Operand = TypeVar("Operand")


def plus(value: str, addend: Operand | None, operands: list[Operand]) -> str:
    """The steps that add `addend`, if there is one. It joins the operands."""
    if addend is None:
        return value
    operands.append(addend)
    return f"{value} + a{len(operands) - 1}"


def steps_of(
    bias: Operand | None, activation: str = "none", residual: Operand | None = None
) -> tuple[str, list[Operand]]:
    operands: list[Operand] = []
    return plus(activated(activation, plus("x", bias, operands)), residual, operands), operands
