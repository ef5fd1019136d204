"""A program under construction, and its source text."""

import copy
import re
from dataclasses import dataclass, field

from tests.random_graphs.situations import FORCED

TEMPLATE = """\
# {title}
import math

import torch
import torch.nn.functional as F

DTYPE = torch.{dtype}
DYNAMIC = {dynamic}
CALLS = {calls}
SITUATION = "{situation}"


{functions}def forward({arguments}):
{forward}


def call(forward, {settings}):
{call}
"""


@dataclass(frozen=True)
class Operand:
    recipe: str
    """An expression, with `{}` for the sizes."""
    shape: tuple[str, ...]
    is_float: bool = True
    is_weight: bool = False
    trains: bool = True
    layout: str = ""
    """Views that the caller takes of it."""
    is_parameter: bool = False
    """Even if it is frozen, or no weight."""


@dataclass(frozen=True)
class Step:
    line: str
    regions: tuple[str, ...] = ()
    """The context managers around it, outermost first."""

    @property
    def results(self):
        match = re.match(r"([\w, ]+) = ", self.line)
        return re.findall(r"\w+", match[1]) if match else []

    def reads(self, name):
        """The spans that use this tensor's values, and not only its shape or dtype."""
        start = self.line.index(" = ") if self.results else 0
        pattern = re.compile(rf"(?<![\w.']){name}\b(?!\.(shape|size|dtype)|=)")
        return [match.span() for match in pattern.finditer(self.line, start)]


@dataclass
class Program:
    title: str
    dtype: str
    training: bool
    dynamism: str
    """One of `building.DYNAMISM`."""
    sizes: dict[str, list[int]]
    """The value in each call."""
    operands: dict[str, Operand]
    numbers: dict[str, list[float]] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    parameters: bool = False
    """Whether the weights that train are `nn.Parameter`s."""
    around: tuple[str, ...] = ()
    """The caller's context managers."""
    late: list[str] = field(default_factory=list)
    """The caller's statements between the forward and the backward pass."""
    functions: dict[str, list[Step]] = field(default_factory=dict)
    """The subgraphs that the steps call, by their headers."""
    situation: str = FORCED
    values: dict = field(default_factory=dict)
    """Each tensor of the first call, by name, as eager last computed it."""
    names_made: int = 0

    def copy(self):
        twin = copy.copy(self)
        vars(twin).update({key: copy.copy(value) for key, value in vars(self).items()})
        return twin

    def new_name(self, stem="t"):
        self.names_made += 1
        return f"{stem}{self.names_made}"

    def birth(self, name):
        """The first position at which a step can read this value."""
        return next((i + 1 for i, step in enumerate(self.steps) if name in step.results), 0)

    def uses(self, name):
        return [(i, span) for i, step in enumerate(self.steps) for span in step.reads(name)]

    def sources(self, name):
        """The operands that this value is computed from."""
        if name in self.operands:
            return {name}
        step = self.steps[self.birth(name) - 1]
        return {x for read in self.values if step.reads(read) for x in self.sources(read)}

    def insert(self, position, *steps):
        """The new steps join the regions that span their place."""
        neighbours = [step.regions for step in self.steps[max(position - 1, 0) : position + 1]]
        regions = min(neighbours, key=len) if position < len(self.steps) else ()
        self.steps[position:position] = [Step(s.line, regions + s.regions) for s in steps]

    def redirect(self, uses, name):
        for index, (start, end) in reversed(uses):
            step = self.steps[index]
            self.steps[index] = Step(step.line[:start] + name + step.line[end:], step.regions)

    def source(self, probe=False):
        """With `probe`, `forward` also leaves its values in the global `VALUES`.

        And the caller hides no write from autograd, which then refuses one to a tensor that eager
        saves. There would be no right gradient.
        """
        arguments = ", ".join([*self.operands, *self.numbers])
        letters = {x for operand in self.operands.values() for x in "".join(operand.shape)}
        settings = {x: sizes for x, sizes in self.sizes.items() if x in letters} | self.numbers
        calls = [{x: values[i] for x, values in settings.items()} for i in range(self._calls())]
        forward = [*self.steps, Step(f"return [{', '.join(self.outputs)}]")]
        late = self.late
        if probe:
            late = [line.replace(".data", ".detach()") for line in late]
            forward.insert(-1, Step("globals().setdefault('VALUES', locals())"))
        call = [
            *(Step(line) for name in self.operands for line in self._making(name)),
            Step(f"outputs = forward({arguments})", self.around),
            *map(Step, late),
            Step(f"return dict({', '.join(f'{x}={x}' for x in self.operands)}), outputs"),
        ]
        return TEMPLATE.format(
            title=self.title,
            dtype=self.dtype,
            dynamic={"static": False, "dynamic": True}.get(self.dynamism),
            calls=calls,
            situation=self.situation,
            functions="".join(f"{x}\n{_block(body)}\n\n\n" for x, body in self.functions.items()),
            arguments=arguments,
            settings=", ".join(settings),
            forward=_block(forward),
            call=_block(call),
        )

    def _calls(self):
        """One more than the graphs that are needed, since Dynamo first takes numbers as fixed."""
        if self.dynamism == "static":
            return 1
        return 3 if self.dynamism == "automatic" or self.numbers else 2

    def _making(self, name):
        operand = self.operands[name]
        value = operand.recipe.format(", ".join(operand.shape)) + operand.layout
        trains = self.training and operand.trains
        if operand.is_parameter or (trains and self.parameters and operand.is_weight):
            yield f"{name} = torch.nn.Parameter({value}, {trains})"
            return
        yield f"{name} = {value}" + ".requires_grad_()" * trains
        changing = [x for x, sizes in self.sizes.items() if len(set(sizes)) > 1]
        axes = [i for i, size in enumerate(operand.shape) if any(x in size for x in changing)]
        if axes and self.dynamism == "marked":
            yield f"torch._dynamo.mark_dynamic({name}, {axes})"


def _block(steps):
    lines, inside = [], ()
    for step in steps:
        for depth, region in enumerate(step.regions, 1):
            if inside[:depth] != step.regions[:depth]:
                lines.append("    " * depth + f"with {region}:")
        inside = step.regions
        lines.append("    " * (len(inside) + 1) + step.line)
    return "\n".join(lines)
