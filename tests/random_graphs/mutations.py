"""Edits that can land on any operand or inner value of any spelling.

Each changes the program that it is given, and may leave one that eager refuses: the builder then
draws again. So a mutation need not know which writes autograd allows or which shapes agree.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from tests.random_graphs.program import Step

NO_GRAD = "torch.no_grad()"
AUTOCAST = "torch.autocast('cpu', torch.bfloat16)"


class Unfit(Exception):
    """The program has no place for this mutation."""


@dataclass(frozen=True)
class Mutation:
    edit: Callable
    weight: float
    most: int
    """How many places it may land on in one program. One compile then tries them all."""
    needs: str


MUTATIONS = []


def mutation(weight, most=1, needs=""):
    """`needs` is "training" or "changes" where the mutation means nothing without."""
    return lambda edit: MUTATIONS.append(Mutation(edit, weight, most, needs))


def pick(rng, options):
    if not (options := list(options)):
        raise Unfit
    return rng.choice(options)


def floats(program):
    return [name for name, value in program.values.items() if value.is_floating_point()]


def inner(program):
    return [name for name in program.values if name not in program.operands]


def favouring_products(program):
    """Every value, and many times over the inner ones beside a product, where matchers walk."""
    products = [step for step in program.steps if re.search(r"@|linear|mm\(|einsum", step.line)]
    beside = [
        name
        for name in inner(program)
        if name not in program.outputs and any(name in x.results or x.reads(name) for x in products)
    ]
    return [*program.values, *8 * beside]


def pass_through(program, rng, name, *steps):
    """One use of a value, or every use, reads the result of the steps instead.

    In a step, `{x}` is the value, `{y}` the result, and `{t}` a further name.
    """
    names = {"x": name, "t": program.new_name(), "y": program.new_name()}
    uses = program.uses(name)
    if name in program.outputs:
        program.outputs[program.outputs.index(name)] = names["y"]
    elif rng.random() < 0.4 or not uses:
        uses = [pick(rng, uses)]
    program.redirect(uses, names["y"])
    position = uses[0][0] if uses else len(program.steps)
    program.insert(position, *filled(steps, **names))


def filled(steps, **names):
    steps = (Step(step) if isinstance(step, str) else step for step in steps)
    return [Step(step.line.format(**names), step.regions) for step in steps]


def subscript(axis, text):
    return "[" + ":, " * axis + text + "]"


def resized(operand, axis, size):
    return replace(operand, shape=(*operand.shape[:axis], size, *operand.shape[axis + 1 :]))


# Aliases

# Values that a normal form could take for `x`, though they differ in gradient or in content.
DISGUISES = [
    ["{y} = {x}"],
    ["{y} = {x}.detach()"],
    ["{y} = {x}.detach()"],
    ["{y} = {x}.data"],
    ["{y} = {x}.clone()"],
    ["{y} = {x}.detach().clone()"],
    ["{y} = {x}.clone()", "{y}.mul_(0.5)"],
    ["{y} = {x}.clone()", "{y}.add_(0.5)"],
    ["{y} = {x}.clone()", "{y}[..., 0] = 0.5"],
    ["{y} = {x}.clone()", Step("{y}.mul_(0.5)", (NO_GRAD,))],
    [Step("{y} = {x}.view_as({x})", (NO_GRAD,))],
    [Step("{y} = {x}.clone()", (NO_GRAD,))],
    [Step("{t} = {x}.double()", (NO_GRAD,)), "{y} = {t}.to({x}.dtype)"],
]


def stored(rng, operand):
    """The operand as it could be stored, and the view that gives it its shape again."""
    shape, rank = list(operand.shape), len(operand.shape)
    axis = rng.randrange(rank)
    views = [
        (operand, ""),
        (replace(operand, shape=("1", *shape)), rng.choice([".flatten(0, 1)", ".squeeze(0)"])),
        (resized(operand, axis, f"{shape[axis]}+1"), subscript(axis, "1:")),
    ]
    if rank > 1:
        axis = rng.randrange(rank - 1)
        shape[axis : axis + 2] = shape[axis + 1], shape[axis]
        views += 3 * [(replace(operand, shape=tuple(shape)), f".transpose({axis}, {axis + 1})")]
    return rng.choice(views)


def make_alike(program, first, second):
    """Gives two operands one shape, by equating their sizes throughout the program."""
    for own, other in zip(*(program.operands[x].shape for x in (first, second)), strict=True):
        if own != other:
            if not (own in program.sizes and other in program.sizes):
                raise Unfit
            for name, operand in program.operands.items():
                shape = tuple(size.replace(other, own) for size in operand.shape)
                program.operands[name] = replace(operand, shape=shape)


@mutation(weight=6)
def twins(program, rng):
    """One tensor behind two operands or two uses, through equal views, one of them disguised."""
    plain = {x: op for x, op in program.operands.items() if op.is_float and not op.layout}
    first, second = pick(
        rng,
        (
            (a, b)
            for a in plain
            for b in plain
            if len(plain[a].shape) == len(plain[b].shape) and len(program.uses(b)) > (a == b)
        ),
    )
    make_alike(program, first, second)
    program.operands[first], view = stored(rng, program.operands[first])
    disguised, one, other = (program.new_name() for _ in range(3))
    uses = program.uses(second)
    program.redirect([rng.choice(uses)] if first == second else uses, other)
    for name, new_name in ((first, one), (second, other)):
        for index, step in enumerate(program.steps):
            program.steps[index] = replace(step, line=re.sub(rf"\b{name}\b", new_name, step.line))
    if first != second:
        del program.operands[second]
    disguise = filled(rng.choice(DISGUISES), x=first, y=disguised, t=program.new_name())
    views = [Step(f"{one} = {first}{view}"), Step(f"{other} = {disguised}{view}")]
    program.insert(0, *disguise, *rng.sample(views, 2))


@mutation(weight=2, most=2)
def disguise(program, rng):
    pass_through(program, rng, pick(rng, floats(program)), *rng.choice(DISGUISES))


@mutation(weight=1, most=3)
def computed(program, rng):
    """An operand is no longer an input, so that autograd lets it be written."""
    name = pick(rng, (x for x in floats(program) if x in program.operands))
    pass_through(program, rng, name, rng.choice(["{y} = {x}.sin()", "{y} = {x} + 0.25"]))


# Writes


def a_write(rng, name, value):
    target = rng.choice([name] * 4 + [f"{name}.detach()", f"{name}.view(-1)", f"{name}[..., 1:]"])
    if value.is_floating_point():
        edits = ["{}.mul_(0.5)", "{}.add_(0.5)", "{0}.copy_({0}.flip(-1))", "{}[..., 0] = 0.5"]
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


# Casts


@mutation(weight=7)
def round_trip(program, rng):
    types = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]
    # After one truncation, results can be whole numbers, where a second turns on the last bit.
    if not any(re.search(r"torch\.int\d", step.line) for step in program.steps):
        types.append(rng.choice(["int8", "int32"]))
    name = pick(rng, (x for x in favouring_products(program) if x in floats(program)))
    narrow = f"{{t}} = {{x}}.to(torch.{rng.choice(types)})"
    pass_through(program, rng, name, narrow, "{y} = {t}.to({x}.dtype)")


# Slices


def an_axis(program, rng, names):
    name = pick(rng, (x for x in names if program.values[x].ndim))
    return name, rng.randrange(program.values[name].ndim)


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


# Modes


def enclose(program, rng, region):
    start = rng.choice([0, rng.randrange(len(program.steps))])
    end = rng.choice([start + 1, len(program.steps), rng.randint(start + 1, len(program.steps))])
    for index, step in enumerate(program.steps[start:end], start):
        program.steps[index] = replace(step, regions=(*step.regions, region))


@mutation(weight=2, most=2, needs="training")
def grad_mode(program, rng):
    is_off = any(NO_GRAD in step.regions for step in program.steps)
    enclose(program, rng, "torch.enable_grad()" if is_off else NO_GRAD)


@mutation(weight=2, most=2)
def autocast(program, rng):
    if AUTOCAST in program.source():
        enclose(program, rng, "torch.autocast('cpu', enabled=False)")
    elif rng.random() < 0.3:
        program.around += (AUTOCAST,)
    else:
        enclose(program, rng, AUTOCAST)


# Inputs and outputs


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


# Numbers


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
