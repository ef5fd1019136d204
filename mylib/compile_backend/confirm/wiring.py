"""Holding an op's gradients against the nodes of autograd's own backward pass.

The graph does not say which operand a gradient belongs to. So each is compared with those of the
op's reference, and is replaced only by what equals it.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from mylib.compile_backend.confirm.samples import Conversion, least_size, relative_error
from mylib.compile_backend.confirm.subgraph import Scene, Subgraph
from mylib.compile_backend.joint.backward import Routing, Wiring
from mylib.numerics.gradients import upstream_like

_MOST_TERMS = 4  # as for one tensor that is the query, the key and the value


class Inconclusive(Exception):
    """On these samples a gradient is nowhere finite, or equals those of several operands."""


def find_wiring(
    subgraph: Subgraph,
    scene: Scene,
    values: dict[fx.Node, Any],
    convert: Conversion,
    tolerance: float,
) -> Wiring | None:
    """None if autograd gives a gradient that the op does not."""
    backward = subgraph.backward
    assert backward is not None
    subgraph.run_nodes(scene, values)
    operands = subgraph.operands(scene, values)
    trained = {
        place: operands[place].detach().requires_grad_()
        for place, node in enumerate(subgraph.site.reads())
        if backward.may_get_gradient(node)
    }
    with torch.enable_grad():
        outputs = subgraph.run_op(scene, values, [trained.get(*x) for x in enumerate(operands)])
    fakes = (terms[0].meta["val"] for terms in backward.incoming)
    incoming = upstream_like([torch.empty(scene.shape(x), dtype=convert(x.dtype)) for x in fakes])
    for routing in backward.routings():
        expected = subgraph.run_backward(scene, values, incoming, routing)
        found = _gradients(outputs, trained, incoming, routing)
        least = least_size([*expected, *(y.detach() for y in outputs)])
        options = [_equal_sums(found, x, least, tolerance) for x in expected]
        if all(options):
            if not all(x.isfinite().any() for x in expected if x.numel()):
                raise Inconclusive
            return Wiring(routing, tuple(_the_only(each, found) for each in options))
    return None


def _gradients(
    outputs: list[Tensor], trained: dict[int, Tensor], incoming: list[Tensor], routing: Routing
) -> dict[int, Tensor]:
    pairs = zip(outputs, routing.outputs, strict=True)
    given = {y: incoming[index] for y, index in pairs if index is not None}
    if not trained or not all(y.requires_grad for y in given):
        return {}
    upstream = [x.reshape(y.shape).to(y.dtype) for y, x in given.items()]
    found = torch.autograd.grad(
        list(given), list(trained.values()), upstream, retain_graph=True, allow_unused=True
    )
    return {place: x for place, x in zip(trained, found, strict=True) if x is not None}


def _equal_sums(
    found: dict[int, Tensor], expected: Tensor, least: float, tolerance: float
) -> list[tuple[int, ...]]:
    """A view that the site makes of an operand may leave its gradient in another shape."""

    def is_equal(places: tuple[int, ...]) -> bool:
        first, *others = (found[place].reshape(expected.shape) for place in places)
        return relative_error(sum(others, first), expected, least) <= tolerance

    fitting = [place for place, x in found.items() if x.numel() == expected.numel()]
    sums = (itertools.combinations(fitting, count + 1) for count in range(_MOST_TERMS))
    equal = list(filter(is_equal, itertools.chain(*sums)))
    return [each for each in equal if all(found[x].shape == expected.shape for x in each)] or equal


def _the_only(options: Sequence[tuple[int, ...]], found: dict[int, Tensor]) -> tuple[int, ...]:
    """Both operands of an addition get the very same gradient, so either serves."""
    tensors = {
        tuple(sorted((found[x].data_ptr(), found[x].stride()) for x in places))
        for places in options
    }
    if len(tensors) > 1:
        raise Inconclusive
    return options[0]
