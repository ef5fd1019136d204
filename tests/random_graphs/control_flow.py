"""Moving some of a program's steps into a subgraph. No mutation can follow that."""

import re

from tests.random_graphs.mutations.editing import Unfit, floats, pick
from tests.random_graphs.mutations.writes import BUMP
from tests.random_graphs.program import Operand, Step


def control_flow(program, rng):
    count = len(program.steps)
    # The first steps alone leave the op outside, where it is timed and built.
    start = rng.choice([0, 0, rng.randrange(count)])
    end = rng.choice([start, start, count, rng.randint(start, count)])
    inside, after = program.steps[start:end], program.steps[end:]
    if any(step.regions for step in inside) or _mentioned(program.numbers, inside):
        raise Unfit
    known = [x for x in program.values if program.birth(x) <= start]
    needed = {*_mentioned(program.values, after), *program.outputs}
    results = [x for step in inside for x in step.results if x in needed]
    if not results or rng.random() < 0.5:
        name = pick(rng, (x for x in floats(program) if x in known and x in needed))
        copy = program.new_name()
        write = rng.choice([BUMP, BUMP, BUMP, "{}.add_(1)"]).format(copy)
        inside += [Step(f"{copy} = {name}.clone()"), Step(write), Step(f"{copy} = {copy} * {name}")]
        renamed = {name: copy}
    else:
        renamed = {}
    # A subgraph may return no alias of its inputs.
    returned = [f"{x}.clone()" for x in results] + list(renamed.values())
    arguments = ", ".join(_mentioned(known, inside))
    body = [*inside, Step(f"return {', '.join(returned)},")]
    targets = [*results, *renamed]
    if rng.random() < 0.6:
        program.functions[f"def branch({arguments}):"] = body
        twice = f"return tuple(y * 2 for y in branch({arguments}))"
        program.functions[f"def other({arguments}):"] = [Step(twice)]
        program.operands["flag"] = Operand("torch.rand({}) < 0.7", ("1",), False, trains=False)
        calls = [f"{', '.join(targets)}, = torch.cond(flag, branch, other, ({arguments},))"]
    else:
        program.functions[f"@torch.compiler.nested_compile_region\ndef region({arguments}):"] = body
        calls = [  # Dynamo inlines a region that is called once
            f"again = region({arguments})",
            f"{', '.join(targets)}, = region({arguments})",
            f"{targets[-1]} = {targets[-1]}.maximum(again[-1])",
        ]
    program.steps[start:end] = []
    program.insert(start, *map(Step, calls))


def _mentioned(names, steps):
    return [x for x in names if any(re.search(rf"(?<![\w.]){x}\b", step.line) for step in steps)]
