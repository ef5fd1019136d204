"""Judging a function's results: the accuracy rule, with eager and float64 run for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from mylib.numerics.accuracy import Rule
from mylib.numerics.float64 import NoNarrowing, widened
from mylib.numerics.measures import largest, same
from mylib.numerics.samples import Sampler
from mylib.registry.definition.examples import converted
from mylib.registry.schema.signature import Arguments, map_tensors
from mylib.tools.check.results import Declined

Function = Callable[[Arguments], Sequence[Tensor]]


class Oracle(Rule):
    """Raises `Declined` if `function` does not take the arguments."""

    def __init__(self, function: Function, arguments: Arguments, neighbours: int = 6) -> None:
        self._function, self._arguments, self._neighbours = function, arguments, neighbours
        self._nearby: dict[tuple[int, bool], list[float]] = {}
        try:
            self.eager = function(arguments)
        except Exception as problem:
            raise Declined from problem
        try:
            exact = self._in_float64(arguments)
        except RuntimeError:  # the reference holds float32 constants, so it is its own oracle
            exact = self.eager
        super().__init__(self.eager, exact)

    def _is_excused(self, got: Tensor, eager: Tensor, exact: Tensor) -> Tensor:
        """Where eager overflows or has no value, either answer is right."""
        return same(got, eager)

    def _scale(self, index: int) -> float:
        # A gradient that cancels to zeros is judged at the size of the other results.
        return largest(self._exact[index]) or max(map(largest, self._exact))

    def _eagers_errors(self, index: int) -> Iterator[float]:
        """Eager can be lucky on a few values, so it gets further tries on inputs nearby."""
        [worst] = super()._eagers_errors(index)
        yield worst
        for seed in range(self._neighbours):
            key = seed, self._is_own_oracle(index)
            if key not in self._nearby:
                self._nearby[key] = self._errors_nearby(*key)
            worst = max(worst, self._nearby[key][index])
            yield worst

    def _is_own_oracle(self, index: int) -> bool:
        return self.eager[index].dtype == torch.float64

    def _errors_nearby(self, seed: int, in_float32: bool) -> list[float]:
        sampler = Sampler(seed)

        def nudge(x: Tensor) -> Tensor:
            shrink = 1 - sampler.uniform(x.shape).to(x.device) / 32
            return (x * shrink).to(x.dtype) if x.is_floating_point() else x

        try:
            nearby, ratio = map_tensors(nudge, self._arguments), 1.0
            if in_float32:  # which stands in where float64 is eager's own dtype
                nearby = converted(nearby, torch.float32)
                ratio = 2 * torch.finfo(torch.float64).eps / torch.finfo(torch.float32).eps
            pairs = zip(self._function(nearby), self._in_float64(nearby), strict=True)
            return [ratio * self._error(eager, exact) for eager, exact in pairs]
        except Exception:
            return [0.0] * len(self.eager)

    def _in_float64(self, arguments: Arguments) -> Sequence[Tensor]:
        with NoNarrowing():
            return self._function(widened(arguments))
