"""The values on which a site is confirmed, and how results on them are compared."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.confirm.subgraph import Scene, Subgraph
from mylib.compile_backend.form.normalize import short_name
from mylib.numerics.measures import difference, is_inexact, norm
from mylib.numerics.samples import Sampler
from mylib.registry.definition import library_calls
from mylib.registry.schema.signature import tensors_in

Conversion: TypeAlias = Callable[[torch.dtype], torch.dtype]
"""From a dtype in the graph to the one in which it is run."""


@dataclass(frozen=True)
class Distribution:
    spread: Callable[[Tensor], Tensor]
    tolerance: float
    """Of a result's norm. Constants need only agree as float32 tells them apart."""
    masks: bool | None = None
    """The value that fills each mask, or None for random ones."""


NORMAL = Distribution(lambda noise: noise, 1e-5)
SMALL = Distribution(lambda noise: noise.abs() / 64, 1e-5)  # an epsilon shows, and a root exists
LARGE = Distribution(lambda noise: noise * 16, 1e-3)  # a clamp or a cap shows
WHOLE = Distribution(lambda noise: (noise * 8).round(), 1e-3)  # values tie


class Samples:
    """One draw for each of a site's leaves."""

    def __init__(self, subgraph: Subgraph, scene: Scene) -> None:
        self.subgraph, self.scene = subgraph, scene
        self._sampler = Sampler()
        shapes = {leaf: scene.shape(leaf.meta["val"]) for leaf in subgraph.leaves}
        # Any integer may be an index, so they stay below the length of any axis worth indexing.
        lengths = [size for shape in shapes.values() for size in shape[-1:] if size > 1]
        lengths += [max(scene.shape(table)[0], 1) for table in subgraph.tables()]
        self._integers = torch.tensor([*range(min([*lengths, 8])), *subgraph.compared_integers()])
        self._noise = {leaf: self._drawn(leaf, shape) for leaf, shape in shapes.items()}

    def take_bytes_from_op(self) -> None:
        """Where bytes hold floats, random ones give only NaN, and then any two sides agree."""
        subgraph, op = self.subgraph, self.subgraph.site.op
        if op.sample_function and any(x.dtype == torch.uint8 for x in self._noise.values()):
            values = self.values(NORMAL, lambda dtype: dtype) | {
                leaf: x for leaf, x in self._noise.items() if x.dtype == torch.uint8
            }
            subgraph.run_nodes(self.scene, values)  # an operand may be a view that they make
            drawn = subgraph.arguments(self.scene, subgraph.operands(self.scene, values))
            for was, now in zip(*map(tensors_in, (drawn, op.with_own_samples(drawn))), strict=True):
                if now is not was and was.dtype == torch.uint8:
                    was.copy_(now)

    def _drawn(self, leaf: fx.Node, shape: tuple[int, ...]) -> Tensor:
        value, sampler = leaf.meta["val"], self._sampler
        if (known := self.subgraph.known(leaf)) is not None:
            return torch.tensor(self.scene.number(known), dtype=value.dtype)
        if value.dtype == torch.bool:
            return sampler.mask(shape)
        if value.dtype in (torch.int8, torch.uint8) or library_calls.tile_axes(value):
            return sampler.codes(shape, value.dtype)
        if is_inexact(value):
            return sampler.normal(shape, torch.complex64 if value.is_complex() else torch.float32)
        return self._integers[sampler.below(shape, len(self._integers))]

    def values(self, distribution: Distribution, convert: Conversion) -> dict[fx.Node, Any]:
        values = {}
        for leaf, sample in self._noise.items():
            is_drawn = self.subgraph.known(leaf) is None
            if is_drawn and sample.is_floating_point():
                sample = distribution.spread(sample)
            elif is_drawn and sample.dtype == torch.bool and distribution.masks is not None:
                sample = torch.full_like(sample, distribution.masks)
            values[leaf] = sample.to(convert(leaf.meta["val"].dtype), copy=True)
        return values


def converting(convert: Conversion) -> Any:
    """A context in which each op that asks for a dtype gets `convert` of it.

    `NoNarrowing` does that for a user's Python. This acts on ATen's ops, so also within a backward.
    """

    def converted(value: Any) -> Any:
        return convert(value) if isinstance(value, torch.dtype) else value

    def call(op: Any, args: Any, kwargs: Any) -> Any:
        name = short_name(torch_private.qualified_name(op) or "")
        if name == "view":  # which reinterprets bits
            return op(*args, **kwargs)
        if not library_calls.named(name).takes_float64:
            args = [converted(x) for x in args]
            result = op(*map(_narrowed, args), **kwargs)
            return result.double() if any(x is not _narrowed(x) for x in args) else result
        return op(*map(converted, args), **{key: converted(x) for key, x in kwargs.items()})

    return torch_private.observing_ops(call)


def _narrowed(value: Any) -> Any:
    if value is torch.float64:
        return torch.float32
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.float64 else value


def least_size(results: list[Tensor]) -> float:
    """A result that cancels to zero is judged at the size of the others."""
    return 1e-6 * (1 + max(map(norm, results)))


def relative_error(ours: Tensor, theirs: Tensor, least: float) -> float:
    """Where both are finite."""
    return norm(difference(ours, theirs)) / (norm(theirs) + least)
