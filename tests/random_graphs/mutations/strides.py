"""Results that are views with gaps, and readers of strides."""

from tests.random_graphs.mutations.editing import (
    an_axis,
    inner,
    mutation,
    pass_through,
    subscript,
)

AS_IT_LIES = "{0}.as_strided({0}.shape, {0}.stride())"


@mutation(weight=3)
def cropped(program, rng):
    name, axis = an_axis(program, rng, program.outputs)
    axis = rng.choice([axis, program.values[name].ndim - 1])
    crop = "{t} = {x}" + subscript(axis, rng.choice([":-1", ":-2", "1:"]))
    result = rng.choice(["{t}", "{t}", AS_IT_LIES.format("{t}") + " + 1"])
    pass_through(program, rng, name, crop, "{y} = " + result)


@mutation(weight=1)
def reads_strides(program, rng):
    name, axis = an_axis(program, rng, inner(program) + 4 * program.outputs)
    readers = [AS_IT_LIES.format("{x}"), f"{{x}} * ({{x}}.stride({axis}) % 7 + 1)"]
    pass_through(program, rng, name, "{y} = " + rng.choice(readers))
