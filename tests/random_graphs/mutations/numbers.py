"""Numbers that change from call to call."""

import re

from tests.random_graphs.mutations.editing import (
    an_axis,
    floats,
    mutation,
    pass_through,
    pick,
)


@mutation(weight=10, needs="changes")
def float_argument(program, rng):
    """A constant, such as eps or a scale, becomes an argument that changes from call to call."""
    form = re.compile(r"(?<![\w.])(\d+\.\d+|\de-\d)")
    index, match = pick(
        rng, ((i, m) for i, step in enumerate(program.steps) for m in form.finditer(step.line))
    )
    name = program.new_name("number")
    program.numbers[name] = [float(match[0]) * factor for factor in (1, 0.75, 0.5)]
    program.redirect([(index, match.span())], name)


@mutation(weight=8, needs="changes")
def temperature(program, rng):
    name = program.new_name("temperature")
    program.numbers[name] = rng.sample([1.0, 0.5, 0.7, 1.3], 3)
    pass_through(
        program, rng, pick(rng, floats(program)), f"{{y}} = {{x}} {rng.choice('*/')} {name}"
    )


@mutation(weight=8, needs="changes")
def size_as_number(program, rng):
    other, axis = an_axis(program, rng, program.operands)
    scaled = rng.choice(["/ {}", "/ math.sqrt({})", "* {} ** -0.5"]).format(
        f"{other}.shape[{axis}]"
    )
    pass_through(program, rng, pick(rng, floats(program)), "{y} = {x} " + scaled)
