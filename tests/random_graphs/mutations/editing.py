"""What a mutation is, and the ways to find a place in a program and to edit it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from tests.random_graphs.program import Step

NO_GRAD = "torch.no_grad()"
AUTOCAST = "torch.autocast('cpu', torch.bfloat16)"


class Unfit(Exception):
    """The program has no place for this mutation."""


@dataclass(frozen=True)
class Mutation:
    edit: Callable
    weight: float
    most: int
    """How many places it may land on in one program. One compile then tries them all."""
    needs: str


def mutation(weight, most=1, needs=""):
    """`needs` is "training" or "changes" where the mutation means nothing without."""
    return lambda edit: Mutation(edit, weight, most, needs)


def pick(rng, options):
    if not (options := list(options)):
        raise Unfit
    return rng.choice(options)


def floats(program):
    return [name for name, value in program.values.items() if value.is_floating_point()]


def inner(program):
    return [name for name in program.values if name not in program.operands]


def an_axis(program, rng, names):
    name = pick(rng, (x for x in names if program.values[x].ndim))
    return name, rng.randrange(program.values[name].ndim)


def favouring_products(program):
    """Every value, and many times over the inner ones beside a product, where matchers walk."""
    products = [step for step in program.steps if re.search(r"@|linear|mm\(|einsum", step.line)]
    beside = [
        name
        for name in inner(program)
        if name not in program.outputs and any(name in x.results or x.reads(name) for x in products)
    ]
    return [*program.values, *8 * beside]


def pass_through(program, rng, name, *steps):
    """One use of a value, or every use, reads the result of the steps instead.

    In a step, `{x}` is the value, `{y}` the result, and `{t}` a further name.
    """
    names = {"x": name, "t": program.new_name(), "y": program.new_name()}
    uses = program.uses(name)
    if name in program.outputs:
        program.outputs[program.outputs.index(name)] = names["y"]
    elif rng.random() < 0.4 or not uses:
        uses = [pick(rng, uses)]
    program.redirect(uses, names["y"])
    position = uses[0][0] if uses else len(program.steps)
    program.insert(position, *filled(steps, **names))


def filled(steps, **names):
    steps = (Step(step) if isinstance(step, str) else step for step in steps)
    return [Step(step.line.format(**names), step.regions) for step in steps]


def subscript(axis, text):
    return "[" + ":, " * axis + text + "]"


def resized(operand, axis, size):
    return replace(operand, shape=(*operand.shape[:axis], size, *operand.shape[axis + 1 :]))
