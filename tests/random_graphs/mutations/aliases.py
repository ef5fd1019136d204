"""Values that share storage or content, and may differ in gradient."""

import re
from dataclasses import replace

from tests.random_graphs.mutations.editing import (
    NO_GRAD,
    Unfit,
    filled,
    floats,
    mutation,
    pass_through,
    pick,
    resized,
    subscript,
)
from tests.random_graphs.program import Step

# Values that a normal form could take for `x`, though they differ in gradient or in content.
DISGUISES = [
    ["{y} = {x}"],
    ["{y} = {x}.detach()"],
    ["{y} = {x}.detach()"],
    ["{y} = {x}.data"],
    ["{y} = {x}.clone()"],
    ["{y} = {x}.detach().clone()"],
    ["{y} = {x}.clone()", "{y}.mul_(0.5)"],
    ["{y} = {x}.clone()", "{y}.add_(0.5)"],
    ["{y} = {x}.clone()", "{y}[..., 0] = 0.5"],
    ["{y} = {x}.clone()", Step("{y}.mul_(0.5)", (NO_GRAD,))],
    [Step("{y} = {x}.view_as({x})", (NO_GRAD,))],
    [Step("{y} = {x}.clone()", (NO_GRAD,))],
    [Step("{t} = {x}.double()", (NO_GRAD,)), "{y} = {t}.to({x}.dtype)"],
]


def stored(rng, operand):
    """The operand as it could be stored, and the view that gives it its shape again."""
    shape, rank = list(operand.shape), len(operand.shape)
    axis = rng.randrange(rank)
    views = [
        (operand, ""),
        (replace(operand, shape=("1", *shape)), rng.choice([".flatten(0, 1)", ".squeeze(0)"])),
        (resized(operand, axis, f"{shape[axis]}+1"), subscript(axis, "1:")),
    ]
    if rank > 1:
        axis = rng.randrange(rank - 1)
        shape[axis : axis + 2] = shape[axis + 1], shape[axis]
        views += 3 * [(replace(operand, shape=tuple(shape)), f".transpose({axis}, {axis + 1})")]
    return rng.choice(views)


def make_alike(program, first, second):
    """Gives two operands one shape, by equating their sizes throughout the program."""
    for own, other in zip(*(program.operands[x].shape for x in (first, second)), strict=True):
        if own != other:
            if not (own in program.sizes and other in program.sizes):
                raise Unfit
            for name, operand in program.operands.items():
                shape = tuple(size.replace(other, own) for size in operand.shape)
                program.operands[name] = replace(operand, shape=shape)


@mutation(weight=6)
def twins(program, rng):
    """One tensor behind two operands or two uses, through equal views, one of them disguised."""
    plain = {x: op for x, op in program.operands.items() if op.is_float and not op.layout}
    first, second = pick(
        rng,
        (
            (a, b)
            for a in plain
            for b in plain
            if len(plain[a].shape) == len(plain[b].shape) and len(program.uses(b)) > (a == b)
        ),
    )
    make_alike(program, first, second)
    program.operands[first], view = stored(rng, program.operands[first])
    disguised, one, other = (program.new_name() for _ in range(3))
    uses = program.uses(second)
    program.redirect([rng.choice(uses)] if first == second else uses, other)
    for name, new_name in ((first, one), (second, other)):
        for index, step in enumerate(program.steps):
            program.steps[index] = replace(step, line=re.sub(rf"\b{name}\b", new_name, step.line))
    if first != second:
        del program.operands[second]
    disguise = filled(rng.choice(DISGUISES), x=first, y=disguised, t=program.new_name())
    views = [Step(f"{one} = {first}{view}"), Step(f"{other} = {disguised}{view}")]
    program.insert(0, *disguise, *rng.sample(views, 2))


@mutation(weight=2, most=2)
def disguise(program, rng):
    pass_through(program, rng, pick(rng, floats(program)), *rng.choice(DISGUISES))


@mutation(weight=1, most=3)
def computed(program, rng):
    """An operand is no longer an input, so that autograd lets it be written."""
    name = pick(rng, (x for x in floats(program) if x in program.operands))
    pass_through(program, rng, name, rng.choice(["{y} = {x}.sin()", "{y} = {x} + 0.25"]))
