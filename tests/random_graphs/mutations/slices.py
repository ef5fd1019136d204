"""Slices with steps, with bounds beyond the tensor, and of nothing."""

import re
from dataclasses import replace

from tests.random_graphs.mutations.editing import (
    Unfit,
    an_axis,
    favouring_products,
    inner,
    mutation,
    pass_through,
    pick,
    subscript,
)


@mutation(weight=4, most=4)
def padded(program, rng):
    """Pads a value and cuts a piece of the old size, which need not be the old value."""
    name, axis = an_axis(program, rng, [*program.operands] * 3 + inner(program))
    size = f"{{x}}.shape[{axis}]"
    pad, cut = rng.choice(
        [
            *3 * [(f"0, {size}", "::2")],
            (f"0, {size}", "1::2"),
            ("0, 3", f":{size}"),
            ("0, 2", "2:"),
            ("2, 0", ":-2"),
            ("1, 1", f"-{size}:"),
        ]
    )
    pad = "0, 0, " * (program.values[name].ndim - 1 - axis) + pad
    steps = f"{{t}} = F.pad({{x}}, ({pad}))", "{y} = {t}" + subscript(axis, cut)
    pass_through(program, rng, name, *steps)


@mutation(weight=3, most=2)
def cut(program, rng):
    """Lengthens the operands behind a value, and cuts the value back to its size."""
    name, axis = an_axis(program, rng, favouring_products(program))
    size = program.values[name].shape[axis]
    letter = pick(rng, (x for x, sizes in program.sizes.items() if sizes[0] == size))
    early = f"-{{x}}.shape[{axis}] - {rng.randint(1, 3)}"
    longer, piece = rng.choice(
        [
            *2 * [("{}+2", f"{early}:-2")],
            ("{}+2", "2:99"),
            ("{}+2", "1:-1"),
            ("2*{}", "::2"),
            ("2*{}", f"{early}::2"),
        ]
    )
    sources = [x for x in sorted(program.sources(name)) if letter in program.operands[x].shape]
    if not sources or any(program.operands[x].layout for x in sources):
        raise Unfit
    for source in sources:
        operand = program.operands[source]
        shape = tuple(longer.format(x) if x == letter else x for x in operand.shape)
        program.operands[source] = replace(operand, shape=shape)
    pass_through(program, rng, name, "{y} = {x}" + subscript(axis, piece))


@mutation(weight=12, most=3)  # few programs have a place for it
def out_of_range(program, rng):
    """A slice's open end becomes a bound beyond the tensor, which Python clamps."""
    form = re.compile(r"(\w+)\[((?::, )*)(?::(-?\d+)|(\d+):)\]")
    index, match = pick(
        rng, ((i, m) for i, step in enumerate(program.steps) if (m := form.search(step.line)))
    )
    name, before, end, start = match.groups()
    beyond = f"{name}.shape[{before.count(':')}] + {rng.randint(1, 3)}"
    piece = f"-({beyond}):{end}" if end else f"{start}:{beyond}"
    step = program.steps[index]
    program.steps[index] = replace(step, line=form.sub(f"{name}[{before}{piece}]", step.line))


@mutation(weight=1, most=2)
def whole_or_empty(program, rng):
    name, axis = an_axis(program, rng, program.values)
    whole = "{x}" + subscript(axis, rng.choice(["-99:", ":99", "-99:99", "0:"]))
    empty = "{x}" + subscript(axis, rng.choice([":0", "99:", "2:1", ":-99"]))
    joined = f"torch.cat([{empty}, {whole}], {axis})"
    pass_through(program, rng, name, "{y} = " + rng.choice([whole, joined, joined, empty]))
