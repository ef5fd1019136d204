"""The program's inputs and outputs."""

from dataclasses import replace

from tests.random_graphs.mutations.editing import inner, mutation, pick, subscript


@mutation(weight=2, most=3, needs="training")
def frozen(program, rng):
    """Or trainable, if it is a table or a scale, which start frozen."""
    name = pick(rng, (x for x, operand in program.operands.items() if operand.is_float))
    program.operands[name] = replace(
        program.operands[name], trains=not program.operands[name].trains
    )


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
