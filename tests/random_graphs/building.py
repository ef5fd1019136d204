"""From a seed to a program's source."""

import ast
import itertools
import random
import re
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from tests.random_graphs import expressions, ties
from tests.random_graphs.control_flow import control_flow
from tests.random_graphs.mutations import MUTATIONS
from tests.random_graphs.mutations.editing import NO_GRAD, Unfit
from tests.random_graphs.oracle import Refused, eager_results, load
from tests.random_graphs.program import Program, Step
from tests.random_graphs.situations import FORCED, FORCED_WITH_CODE, MISHAPS, SHARES
from tests.random_graphs.spellings import CHOICES, OPS, SIZES, UNIT_SIZES

# Training doubles the time to compile, and changing sizes treble it.
TRAINING = 0.4
DYNAMISM = {"static": 92, "dynamic": 3, "automatic": 2, "marked": 3}
# A second attempt goes wrong most easily in a subgraph.
CONTROL_FLOW, CONTROL_FLOW_WITH_A_MISHAP = 0.05, 0.7
STRIDES_IN_CODE = 0.4
TRIES = 12


def source_of(seed):
    rng = random.Random(seed)
    op, situation = _an_op(rng), _a_situation(rng)
    [dynamism] = rng.choices(list(DYNAMISM), DYNAMISM.values())
    program = plain(rng, op, rng.choice(OPS[op].spellings), rng.random() < TRAINING, dynamism)
    program.title, program.situation = f"Seed {seed}: {op}", situation
    able = {"": True, "training": program.training, "changes": dynamism != "static"}
    mutations = [mutation for mutation in MUTATIONS if able[mutation.needs]]
    # Few kinds in one program, since each may keep the op from matching at all.
    kinds = rng.choice([1, 2, 2, 3])
    for _ in range(TRIES):
        [mutation] = rng.choices(mutations, [mutation.weight for mutation in mutations])
        before = program
        for _ in range(rng.randint(1, mutation.most)):
            program = mutated(program, mutation.edit, rng)
        if program is not before:
            program.title += f", {mutation.edit.__name__}"
            if not (kinds := kinds - 1):
                break
    if rng.random() < (CONTROL_FLOW_WITH_A_MISHAP if situation in MISHAPS else CONTROL_FLOW):
        program = mutated(program, control_flow, rng)
        program.title += ", control_flow" * bool(program.functions)
    # Node by node, an inner value has its strides anyway. In generated code it may not.
    if situation == FORCED and "as_strided" in program.source() and rng.random() < STRIDES_IN_CODE:
        program.situation = FORCED_WITH_CODE
    return program.source()


def seeds_of(op, situation):
    """The seeds whose programs spell this op, in this situation."""
    for seed in itertools.count():
        rng = random.Random(seed)
        if (_an_op(rng), _a_situation(rng)) == (op, situation):
            yield seed


def _an_op(rng):
    return rng.choices(list(OPS), [op.weight for op in OPS.values()])[0]


def _a_situation(rng):
    return rng.choices(list(SHARES), SHARES.values())[0]


def mutated(program, edit, rng):
    """The program itself, if eager takes none of a few draws."""
    for _ in range(4):
        candidate = program.copy()
        try:
            edit(candidate, rng)
            return probed(candidate)
        except (Unfit, Refused):
            continue
    return program


def plain(rng, op, spelling, training=False, dynamism="static"):
    """One spelling with no mutation, and a step for each of its inner values."""
    for word, choices in CHOICES.items():
        spelling = spelling.replace(word, rng.choice(choices))
    spelling = ties.filled(expressions.filled(spelling, rng), rng)
    statements = ast.parse(spelling).body
    names = [node for node in ast.walk(ast.Module(statements, [])) if isinstance(node, ast.Name)]
    made = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    taken = {name.id for name in names} - made
    for _ in range(TRIES):
        program = Program(
            title=op,
            dtype=rng.choice(["float32", "float32", "float32", "bfloat16"]),
            training=training,
            dynamism=dynamism,
            sizes=_sizes(rng, dynamism),
            operands={name: x for name, x in OPS[op].operands.items() if name in taken},
            parameters=rng.random() < 0.3,
            around=() if training else rng.choice([(), (NO_GRAD,), ("torch.inference_mode()",)]),
        )
        try:
            _take_apart(program, spelling)
            return probed(program)
        except Refused:  # as is the mean loss of no tokens
            continue
    raise AssertionError(f"eager refuses the spelling {spelling}")


class CheckedSdpa(TorchFunctionMode):
    """Refuses the calls of eager's SDPA that may end the process.

    With no key heads it divides by zero, and with more values than keys it reads past the keys.
    """

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.scaled_dot_product_attention:
            keys, values = args[1].shape, args[2].shape
            if 0 in keys[:-2] or keys[-2] != values[-2]:
                raise Refused
        return function(*args, **kwargs or {})


def probed(program):
    script = load(program.source(probe=True))
    with CheckedSdpa():
        results = eager_results(script)
    if program.training and not any(name.startswith("gradient") for name in results[0]):
        raise Refused
    program.values = {name: x for name, x in script["VALUES"].items() if torch.is_tensor(x)}
    return program


def _sizes(rng, dynamism):
    if dynamism == "static":
        return {letter: [size] for letter, size in rng.choice(SIZES[:2] * 2 + UNIT_SIZES).items()}
    changing, calls = rng.choice(["TS", "TS", "TS", "BTS", "TSDN"]), rng.sample(SIZES, 3)
    return {x: [(call if x in changing else calls[0])[x] for call in calls] for x in calls[0]}


def _take_apart(program, spelling):
    """Gives each tensor within the spelling a name. Running it tells which parts are tensors."""
    script = load(replace(program, dynamism="static").source())
    inputs, _ = script["call"](lambda *_: [], **script["CALLS"][0])
    scope = script | inputs

    def emit(line):
        program.steps.append(Step(line))
        exec(line, scope)

    class Namer(ast.NodeTransformer):
        def visit(self, node):
            node = self.generic_visit(node)
            if isinstance(node, ast.Call | ast.BinOp | ast.UnaryOp | ast.Subscript | ast.Attribute):
                text = ast.unparse(node)
                if torch.is_tensor(value := eval(text, scope)):
                    name = program.new_name()
                    program.steps.append(Step(f"{name} = {text}"))
                    scope[name] = value
                    return ast.Name(name)
            return node

    *assignments, result = ast.parse(spelling).body
    for statement in assignments:
        Namer().generic_visit(statement.value)
        emit(ast.unparse(statement))
    program.outputs = re.findall(r"\w+", ast.unparse(Namer().visit(result)))
