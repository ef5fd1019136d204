"""For the ops that take an activation by name. Each is one primitive."""

from collections.abc import Iterator
from typing import Literal, TypeAlias, get_args

from torch import Tensor

from mylib.registry.definition.matcher import Term
from mylib.registry.steps import primitives
from mylib.registry.steps.meaning import evaluate

Gating: TypeAlias = Literal["relu", "silu", "gelu", "gelu_tanh"]
Activation: TypeAlias = Literal["none", Gating]

_NAMES = get_args(Gating)


def activate(x: Tensor, activation: str) -> Tensor:
    if activation == "none":
        return x
    if activation not in _NAMES:
        raise ValueError(f"`activation` must be none, {', '.join(_NAMES)}, not {activation!r}")
    return primitives.named(activation).meaning(x)


def activated(activation: str, value: str) -> str:
    """As the text of steps."""
    return value if activation == "none" else f"{activation}({value})"


def gate_gradients(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> list[Tensor]:
    """Of both factors of `activate(gate) * up`, at the shape of `grad`."""
    x = gate.to(grad.dtype).expand(grad.shape)
    return evaluate(f"{activation}(x) * y", x, by=("x", "y"), y=up, g=grad)[1:]


def activations_of(term: Term) -> Iterator[tuple[str, Term]]:
    """Each activation that the graph applies to `term`, with its result."""
    for primitive in map(primitives.named, _NAMES):
        for function in (primitive.meaning, *primitive.spellings):
            if result := term.then(function):
                yield primitive.name, result
