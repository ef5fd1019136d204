"""Real arguments for a site that has only fake ones, so that it can be timed and compared."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mylib.numerics.samples import Sampler
from mylib.registry.declare import catalog
from mylib.registry.declare.op import FusedOp
from mylib.registry.schema.signature import Arguments, map_tensors, tensors_in

MOST_COPIES = 256
_DRAWN = 65537  # drawing is slow, so a prime number of values repeats


@dataclass(frozen=True)
class Cycling:
    """A call whose cold arguments are another copy each time."""

    function: Callable[..., Any]
    sources: list[Iterator[Any]]
    kwargs: dict[str, Any]

    def args(self) -> list[Any]:
        return [next(source) for source in self.sources]

    def __call__(self) -> Any:
        return self.function(*map(next, self.sources), **self.kwargs)


class Pool:
    """Real tensors for fake ones. Contenders share the memory that cold arguments cycle through."""

    def __init__(self, op: FusedOp, fakes: Arguments, varied: bool = False) -> None:
        """Those of the `fakes` for which the op has samples of its own get those.

        For a timing, masks hide nothing. For a comparison, they and the integers are `varied`.
        """
        self._limits = _integer_limits(op, fakes) if varied else None
        self._sampler = Sampler()
        self._cold: dict[Any, tuple[Tensor, Iterator[int]]] = {}
        self._supplied: dict[int, Tensor] = {}
        # A baseline has its own fakes, in its own shapes, and must meet the same routing.
        self._indices: dict[tuple[torch.dtype, int], Tensor] = {}
        if op.sample_function is not None:
            made_up = map_tensors(lambda x: next(self._copies(x, 0)), fakes)
            own = op.with_own_samples(made_up)
            for fake, was, now in zip(*map(tensors_in, (fakes, made_up, own)), strict=True):
                if now is not was:
                    self._supplied[id(fake)] = now
                    if not now.is_floating_point():
                        self._indices[now.dtype, now.numel()] = now

    def call(
        self, function: Any, args: list[Any], kwargs: dict[str, Any], cold: list[int]
    ) -> Cycling:
        sources = [self._source(x, size) for x, size in zip(args, cold, strict=True)]
        return Cycling(function, sources, map_tensors(lambda x: next(self._copies(x, 0)), kwargs))

    def _source(self, fake: Any, cold_bytes: int) -> Iterator[Any]:
        if isinstance(fake, list | tuple) and any(isinstance(x, Tensor) for x in fake):
            return zip(*(self._source(x, cold_bytes) for x in fake), strict=True)
        return (
            self._copies(fake, cold_bytes) if isinstance(fake, Tensor) else itertools.repeat(fake)
        )

    def _copies(self, fake: Tensor, cold_bytes: int) -> Iterator[Tensor]:
        span = 1 + sum(
            (size - 1) * step for size, step in zip(fake.shape, fake.stride(), strict=True)
        )
        span = -(-max(span, 1) // 64) * 64
        count = max(1, min(cold_bytes // (span * fake.element_size()), MOST_COPIES))
        supplied = self._supplied.get(id(fake), self._indices.get((fake.dtype, fake.numel())))
        key = span, count, fake.dtype, fake.device, id(supplied)
        if count == 1 or key not in self._cold:
            self._cold[key] = self._filled(span * count, fake), itertools.cycle(range(count))
        memory, turns = self._cold[key]
        views = [memory.as_strided(fake.shape, fake.stride(), span * i) for i in range(count)]
        if supplied is not None:
            for view in views:
                _store(supplied.reshape(view.shape), view)
        return (views[turn] for turn in turns)

    def _filled(self, count: int, like: Tensor) -> Tensor:
        values = self._drawn(min(count, _DRAWN), like.dtype).to(like.device, like.dtype)
        return values.repeat(-(-count // len(values)))[:count]

    def _drawn(self, count: int, dtype: torch.dtype) -> Tensor:
        sampler, shape = self._sampler, [count]
        if dtype.is_floating_point:
            # On this grid, sums of products are exact in any order, and so no tie falls apart.
            return ((sampler.normal(shape) * 64).floor() + 0.5) / 64
        if dtype == torch.int8:
            return sampler.codes(shape, dtype)
        if self._limits is None:
            return torch.full(shape, dtype == torch.bool)
        if dtype == torch.bool:
            return sampler.mask(shape)
        return sampler.below(shape, self._limits.get(dtype, 1))


def _integer_limits(op: FusedOp, fakes: Arguments) -> dict[torch.dtype, int]:
    """By dtype, a number that valid values stay below. Other integers are 0, which is an index."""
    if op.spec.namespace != catalog.BUILT_IN:
        shown = (x for example in op.examples() for x in tensors_in(example))
        largest = [int(x.max()) for x in shown if x.dtype == torch.uint8 and x.numel()]
        return {torch.uint8: max(largest, default=255) + 1}
    first, *others = (x for x in tensors_in(fakes) if x.is_floating_point() and x.ndim)
    classes = min(first.shape[-1], *(len(x) for x in others), 1 << 16)
    return {torch.uint8: 1 << 8, torch.int32: 1 << 32, torch.int64: max(classes, 1)}


def _store(values: Tensor, view: Tensor) -> None:
    """An expanded axis has room for the first of them only."""
    place = tuple(slice(1 if stride == 0 else None) for stride in view.stride())
    view[place] = values[place]
