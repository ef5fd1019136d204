"""The program's inputs and outputs."""

from dataclasses import replace

from tests.random_graphs.mutations.editing import Unfit, inner, mutation, pick, subscript


@mutation(weight=2, most=3, needs="training")
def frozen(program, rng):
    """Or trainable, if it is a table or a scale, which start frozen."""
    name = pick(rng, (x for x, operand in program.operands.items() if operand.is_float))
    program.operands[name] = replace(
        program.operands[name], trains=not program.operands[name].trains
    )


@mutation(weight=40)  # few programs have a quantiser
def infinity(program, rng):
    if not any(".amin(" in step.line for step in program.steps):
        raise Unfit
    name = pick(rng, (x for x in program.operands if x == "x"))
    operand = program.operands[name]
    value = rng.choice(["math.inf", "-math.inf", "math.nan"])
    recipe = f"{operand.recipe}.put(torch.tensor(3), torch.tensor({value}).to(DTYPE))"
    program.operands[name] = replace(operand, recipe=recipe)


@mutation(weight=2)
def also_returned(program, rng):
    name = pick(rng, (x for x in inner(program) if x not in program.outputs))
    program.outputs.append(name)


@mutation(weight=2, most=3)
def layout(program, rng):
    name = pick(rng, (x for x, operand in program.operands.items() if not operand.layout))
    operand = program.operands[name]
    shape, axis = operand.shape, rng.randrange(len(operand.shape))
    if rng.random() < 0.3:
        view = subscript(axis, ":1") + f".expand({', '.join(shape)})"
    else:
        view = rng.choice(
            [
                f".transpose({axis}, -1).contiguous().transpose({axis}, -1)",
                f".repeat_interleave(2, {axis})" + subscript(axis, "1::2"),
            ]
        )
    program.operands[name] = replace(operand, layout=view)
