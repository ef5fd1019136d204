"""An expression's gradients, as a further expression."""

from collections.abc import Sequence

from mylib.registry.steps import primitives
from mylib.registry.steps.expression import Expression, Step, number, step
from mylib.registry.steps.primitives import ARGUMENTS
from mylib.registry.steps.syntax import parse


def differentiated(steps: str, by: Sequence[str]) -> Expression:
    """The steps, with the gradients of any inputs in `by`. Raises `ValueError`."""
    expression = parse(steps)
    if by and len(expression.outputs) != 1:
        raise ValueError("only steps with one result have gradients")
    return with_gradients(expression, by) if by else expression


def with_gradients(expression: Expression, by: Sequence[str]) -> Expression:
    """Its value, and then the gradient of each input in `by`, where the value's is `g`.

    Raises `ValueError` if a primitive on the way has no gradient.
    """
    wanted = set(map(step, by))
    for value in expression.calls:
        if not wanted.isdisjoint(value.args):
            wanted.add(value)
    (output,) = expression.outputs
    found = {output: step("g")}
    for value in reversed(expression.calls):
        if value in wanted and value in found:
            for index, arg in enumerate(value.args):
                if arg in wanted and (share := _share(value, index, found[value])):
                    found[arg] = step("add", found[arg], share) if arg in found else share
    return Expression(output, *(found.get(step(name), number(0)) for name in by))


def _share(value: Step, index: int, gradient: Step) -> Step | None:
    """None where no gradient flows, as through a comparison."""
    formulas = primitives.named(value.name).gradients
    if formulas is None:
        raise ValueError(f"the primitive `{value.name}` has no gradient")
    names = dict(zip(ARGUMENTS, value.args, strict=False)) | {"out": value, "g": gradient}
    (share,) = parse(formulas[index], tuple(names)).given(names).outputs
    return None if share is number(0) else share
