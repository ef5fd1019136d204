"""In-place writes: before, within and after the op."""

import re
from dataclasses import replace

from tests.random_graphs.mutations.editing import (
    NO_GRAD,
    Unfit,
    floats,
    mutation,
    pass_through,
    pick,
)
from tests.random_graphs.program import Step

BUMP = "torch.ops.random_graphs.bump({})"
LARGE = 600_000  # elements. The backend treats a parameter of over 1 MB as a weight


def a_write(rng, name, value):
    target = rng.choice([name] * 4 + [f"{name}.detach()", f"{name}.view(-1)", f"{name}[..., 1:]"])
    if value.is_floating_point():
        edits = ["{}.mul_(0.5)", "{}.add_(0.5)", "{0}.copy_({0}.flip(-1))", "{}[..., 0] = 0.5"]
        edits.append(BUMP)
    else:
        edits = ["{0}.copy_({0}.roll(1, -1))", "{0}.copy_({0}.flip(0))", "{}[..., 0] = 1"]
    return rng.choice(edits).format(target)


def write_at(program, rng, name, position):
    regions = (NO_GRAD,) if rng.random() < 0.2 else ()
    if name in program.operands and not regions:
        program.operands[name] = replace(program.operands[name], trains=False)
    program.insert(position, Step(a_write(rng, name, program.values[name]), regions))


@mutation(weight=3, most=2)
def write(program, rng):
    """Before the op, midway or after it."""
    name = pick(rng, program.values)
    write_at(program, rng, name, rng.randint(program.birth(name), len(program.steps)))


@mutation(weight=4, most=3)
def write_afterwards(program, rng):
    name = pick(rng, [*program.operands, *program.outputs])
    write_at(program, rng, name, len(program.steps))


@mutation(weight=4, most=3, needs="training")
def caller_writes(program, rng):
    """Between the forward and the backward pass."""
    name = target = pick(rng, [*program.operands, *program.outputs])
    if name in program.operands:
        program.operands[name] = replace(program.operands[name], trains=False)
    else:
        target = f"outputs[{program.outputs.index(name)}]"
    program.late.append(a_write(rng, target, program.values[name]))


@mutation(weight=5, needs="training")
def parameter_written(program, rng):
    """Between the passes, as by an optimizer. It may be one row of a large table."""
    if program.dynamism == "marked":  # a parameter's sizes are fixed
        raise Unfit
    name = pick(rng, (x for x in floats(program) if x in program.operands))
    operand = program.operands[name] = replace(program.operands[name], is_parameter=True)
    if rng.random() < 0.6 and not operand.layout:
        rows = LARGE // max(program.values[name].numel(), 1) + 1
        program.operands[name] = replace(operand, shape=(str(rows), *operand.shape))
        row = program.new_name()
        for index, step in enumerate(program.steps):
            program.steps[index] = replace(step, line=re.sub(rf"\b{name}\b", row, step.line))
        program.insert(0, Step(f"{row} = {name}[1]"))
    write = rng.choice(["mul_(0.5)", "clamp_(-0.1, 0.1)"])
    program.late.append(f"{name}.{rng.choice(['data', 'detach()'])}.{write}")


@mutation(weight=2)
def custom_op(program, rng):
    """A user's op writes to a copy, of which the backend sees only a functional stand-in."""
    pass_through(program, rng, pick(rng, floats(program)), "{y} = {x}.clone()", BUMP.format("{y}"))


IN_PLACE = {
    r"= ([a-z]\w*) \+ (.+)": r"= \1.add_(\2)",
    r"= ([a-z]\w*) - (.+)": r"= \1.sub_(\2)",
    r"= ([a-z]\w*) \* (.+)": r"= \1.mul_(\2)",
    r"= ([a-z]\w*) / (.+)": r"= \1.div_(\2)",
    r"= -(\w+)$": r"= \1.neg_()",
    r"\.(relu|clamp|sigmoid|tanh|sqrt|rsqrt|erf|pow|square|masked_fill|cumsum)\(": r".\1_(",
    r"F\.silu\((\w+)\)": r"F.silu(\1, inplace=True)",
}


@mutation(weight=2, most=3)
def in_place(program, rng):
    lines = [step.line for step in program.steps]
    index, form = pick(
        rng, ((i, form) for i, x in enumerate(lines) for form in IN_PLACE if re.search(form, x))
    )
    line = re.sub(form, IN_PLACE[form], lines[index])
    program.steps[index] = replace(program.steps[index], line=line)
