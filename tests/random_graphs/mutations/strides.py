"""Results that are views with gaps, and readers of strides."""

from tests.random_graphs.mutations.editing import (
    an_axis,
    inner,
    mutation,
    pass_through,
    subscript,
)


@mutation(weight=3)
def cropped(program, rng):
    name, axis = an_axis(program, rng, program.outputs)
    axis = rng.choice([axis, program.values[name].ndim - 1])
    pass_through(
        program, rng, name, "{y} = {x}" + subscript(axis, rng.choice([":-1", ":-2", "1:"]))
    )


@mutation(weight=2)
def reads_strides(program, rng):
    name, axis = an_axis(program, rng, inner(program) + 4 * program.outputs)
    readers = ["{x}.as_strided({x}.shape, {x}.stride())", f"{{x}} * ({{x}}.stride({axis}) % 7 + 1)"]
    pass_through(program, rng, name, "{y} = " + rng.choice(readers))
