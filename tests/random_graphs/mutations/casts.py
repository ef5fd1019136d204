"""Casts that lose information."""

import re

from tests.random_graphs.mutations.editing import (
    favouring_products,
    floats,
    mutation,
    pass_through,
    pick,
)


@mutation(weight=7)
def round_trip(program, rng):
    types = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]
    # After one truncation, results can be whole numbers, where a second turns on the last bit.
    if not any(re.search(r"torch\.int\d", step.line) for step in program.steps):
        types.append(rng.choice(["int8", "int32"]))
    name = pick(rng, (x for x in favouring_products(program) if x in floats(program)))
    narrow = f"{{t}} = {{x}}.to(torch.{rng.choice(types)})"
    pass_through(program, rng, name, narrow, "{y} = {t}.to({x}.dtype)")
