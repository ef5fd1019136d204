"""Finding products with steps. Each walk gives every cut, and the backend picks."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from mylib.kernels.kit import steps as kit
from mylib.kernels.matmul import formats
from mylib.kernels.matmul.formats import Layer
from mylib.registry.definition.matcher import Cut, Found, Guess, Term, holds

_LONGEST_QUANTISER = 16  # terms between an input and its product


def linear(anchor: Term) -> Iterator[Found | str]:
    yield from formats.objections_at(anchor)
    for layer in formats.layers_at(anchor):
        yield from () if layer.format.startswith("int8") else _single(layer)
        if layer.format != "float" and layer.out is anchor and anchor.op == "matmul":
            # Where the format's site is declined, Inductor decodes the weight.
            yield from _single(Layer(anchor, anchor.args[0], "float", [anchor.args[1].mT]))


def int8_linear(anchor: Term) -> Iterator[Found]:
    for layer in formats.layers_at(anchor):
        yield from _single(layer) if layer.format.startswith("int8") else ()


def gated_linear(anchor: Term) -> Iterator[Found]:
    for gate in formats.layers_at(anchor):
        if up := _next_of_same_shape(gate, anchor):
            weights = {"gate_weight": gate.parts, "up_weight": up.parts}
            yield from (_found(gate, cut, **weights) for cut in _steps_after(gate, up))
        yield from _packed(gate) if formats.named(gate.format).is_by_row else ()


def qkv_linear(anchor: Term) -> Iterator[Found]:
    for first in formats.layers_at(anchor):
        siblings = list(itertools.islice(_siblings(first, _matmuls_on_input(first)), 4))
        if len(siblings) != 3 or first != siblings[0]:
            continue
        # With one key head, a later cut has an axis for it that the queries' lack.
        longest = [{cut.out.shape[:-1]: cut for cut in _by_column(x)} for x in siblings]
        shared = [rows for rows in longest[0] if all(rows in own for own in longest)]
        if not shared:
            continue
        cuts = [own[shared[-1]] for own in longest]
        arguments: dict[str, Any] = {"x": _input(first, cuts[0]), "format": first.format}
        for name, sibling, cut in zip("qkv", siblings, cuts, strict=True):
            arguments[f"{name}_weight"] = sibling.parts
            arguments |= {f"{name}_steps": cut.steps, f"{name}_operands": cut.operands}
        yield _kind(first)(*(cut.out for cut in cuts), **arguments)


def _single(layer: Layer) -> Iterator[Found]:
    is_direct = layer.out.op == "mylib::linear"  # which is a site already
    cuts = [cut for cut in _steps_after(layer) if not is_direct or cut.steps != "x"]
    return (_found(layer, cut, weight=layer.parts) for cut in cuts)


def _packed(layer: Layer) -> Iterator[Found]:
    """One weight holds the gate's rows and the others, and the result is cut in halves."""
    features = layer.out.shape[-1]
    for before in _by_column(layer):
        pieces = [user for user in before.out.users if _is_half(user, features)]
        halves = {piece.attrs["start"]: piece for piece in pieces}
        half = features // 2
        if halves.keys() != {0, half} or before.out.dtype != layer.out.dtype:
            continue
        x, y = (_columns(before, start, half) for start in (0, half))
        gate, up = ([part.narrow(0, start, half) for part in layer.parts] for start in (0, half))
        for after in _cuts(halves[0], halves[half]):
            if cut := kit.chained(after, x=x, y=y):
                yield _found(layer, cut, gate_weight=gate, up_weight=up)


def _is_half(term: Term, features: Any) -> bool:
    if term.op != "slice" or not isinstance(features, int):
        return False
    along_features = term.attrs["dim"] == len(term.shape) - 1 and term.attrs["step"] == 1
    return along_features and 2 * term.shape[-1] == features


def _columns(cut: Cut, start: int, count: int) -> Cut:
    operands = [x if math.prod(x.shape) == 1 else x.narrow(-1, start, count) for x in cut.operands]
    return cut._replace(operands=operands)


def _steps_after(*layers: Layer) -> list[Cut]:
    """They begin with any bias that a library's call has added."""
    cuts = _cuts(*(layer.out for layer in layers))
    named = zip("xy", layers, strict=False)
    biases = {name: Cut(x.out, "x + a0", [x.bias]) for name, x in named if x.bias is not None}
    return [*filter(None, (kit.chained(cut, **biases) for cut in cuts))] if biases else cuts


def _cuts(*anchors: Term) -> list[Cut]:
    """None ends by widening its result: what reads that next can widen it, from fewer bytes."""
    return [
        cut
        for cut in anchors[0].cuts(*anchors[1:])
        if cut.out.op != "cast" or not holds(cut.out.dtype, cut.out.args[0].dtype)
    ]


def _by_column(layer: Layer) -> list[Cut]:
    """The cuts that treat all rows alike, as scales and biases do."""
    return [
        cut
        for cut in _steps_after(layer)
        if all(set(x.shape[:-1]) <= {1} for x in cut.operands) and not kit.has_positions(cut.steps)
    ]


def _found(layer: Layer, cut: Cut, **weights: Any) -> Found:
    given = {"steps": cut.steps, "operands": cut.operands, "format": layer.format}
    return _kind(layer)(cut.out, x=_input(layer, cut), **given, **weights)


def _kind(layer: Layer) -> type[Found]:
    return Guess if formats.named(layer.format).is_guessed else Found


def _input(layer: Layer, cut: Cut) -> Term:
    return layer.x.reshape(cut.out.shape[:-1] + layer.x.shape[-1:])


def _next_of_same_shape(layer: Layer, anchor: Term) -> Layer | None:
    later = itertools.dropwhile(lambda other: other is not anchor, _matmuls_on_input(layer))
    as_wide = (y for y in later if y is not anchor and y.shape[-1:] == anchor.shape[-1:])
    return next((y for y in _siblings(layer, as_wide) if y.out.shape == layer.out.shape), None)


def _siblings(layer: Layer, anchors: Iterable[Term]) -> Iterator[Layer]:
    """Those with its input, format and rows. Lazily, since hundreds may share one input."""
    alike = layer.x, layer.format, layer.out.shape[:-1]
    for other in itertools.chain.from_iterable(map(formats.layers_at, anchors)):
        if (other.x, other.format, other.out.shape[:-1]) == alike:
            yield other


def _matmuls_on_input(layer: Layer) -> Iterator[Term]:
    """Nearest first. Where the format quantises its input, they lie behind the quantiser."""
    anchors, level, seen = formats.anchors(), [layer.x], {layer.x}
    for _ in range(_LONGEST_QUANTISER if "/" in layer.format else 1):
        users, level = [y for x in level for y in x.users], []
        for user in users:
            if user not in seen:
                seen.add(user)
                if user.op in anchors:
                    yield user
                else:
                    level.append(user)
