"""The oracle's rule, applied to all the results of a whole model."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mylib.numerics.measures import is_inexact, largest
from mylib.numerics.samples import Sampler
from mylib.registry.definition.kernel import dtype_name
from mylib.registry.schema.signature import Arguments, map_tensors, tensors_in
from mylib.tools.check.oracle import Oracle
from mylib.tools.check.results import Declined, summary
from mylib.tools.errors import BadInput
from mylib.tools.verify.call import GRADIENT, MUTATED, OUTPUT, Call, Results
from mylib.tools.verify.modes import References, eagerly, new_tensors_in_float64
from mylib.tools.verify.randomness import Draws

_MASKED = 1e30  # beyond it a value is `finfo.min` or the like, which is another in each dtype
_CANCELLED = 2**-40  # of the largest gradient: what is left of a zero in float64
_LOOSE = 1 / 4  # of the largest value: such an error of eager's hides most faults


class Judge(Oracle):
    """An error of the eager run is the user's, and passes through."""

    def __init__(self, call: Call) -> None:
        self._call, self._draws = call, Draws()
        self._is_widened = False
        self.notes: list[str] = []
        self._lacks_float64 = False
        first = call.run(call.memory, lambda model: eagerly(model, References()))
        self._plain = {n: x for n, x in first.values.items() if not isinstance(x, Tensor)}
        self.names = [name for name in first.values if name not in self._plain]
        self._like = {
            name: (first.values[name].shape, first.values[name].dtype) for name in self.names
        }
        try:
            super().__init__(self._eagerly, call.memory)
        except Declined as problem:
            raise _unrepeatable(summary(problem.__cause__ or problem)) from problem.__cause__
        self._sizes = list(map(largest, self._exact))
        for name, again, exact, size in zip(
            self.names, self.eager, self._exact, self._sizes, strict=True
        ):
            if name.startswith(OUTPUT) and is_inexact(again):
                if largest(_unmasked(first.values[name]) - again) > size / 64:
                    raise _unrepeatable(f"{name} changes")
                if (error := largest(again - exact)) > _LOOSE * size:
                    self.notes.append(
                        f"Eager's own {name} is off by {error:.2g} at values of up to {size:.2g}, "
                        "so only a larger error would show there."
                    )

    def plain_outputs(self) -> int:
        return len(self._plain)

    def objections(self, results: Results) -> Iterator[str]:
        """How these results differ. Nothing, if they are as good as eager's."""
        if problems := list(self._mismatches(results, dtypes=True)):
            yield from problems
            return
        for name, want in self._plain.items():
            if (got := results.values.get(name, ...)) != want or isinstance(got, Tensor):
                shown = "missing" if got is ... else repr(got)
                yield f"{name} is {shown} where eager gives {want!r}"
        for name in results.values:
            if name not in self._like and name not in self._plain and _matters(name, results):
                yield f"{name} is there, and not in eager"
        outputs = self._in_order(results)
        for found in self.differences(outputs):
            index = found.output
            if not is_inexact(outputs[index]):  # a near tie, as in an argmax, may fall either way
                wrong = self._error(outputs[index], self._exact[index])
                if wrong <= self._bound(index, wrong, 0):
                    continue
            text = found.describe(self.names[index])
            yield text.replace(" where float64 ", " where eager ") if self._lacks_float64 else text

    def _mismatches(self, results: Results, dtypes: bool) -> Iterator[str]:
        for name, (shape, dtype) in self._like.items():
            got = results.values.get(name, results.unchanged.get(name))
            if not isinstance(got, Tensor):
                if not name.startswith(GRADIENT):
                    yield f"{name} is no tensor, as it is in eager"
            elif got.shape != shape or (dtypes and got.dtype != dtype):
                ours, theirs = _layout(got.shape, got.dtype), _layout(shape, dtype)
                yield f"{name} is {ours} where eager gives {theirs}"

    def _in_order(self, results: Results) -> list[Tensor]:
        found = results.unchanged | results.values
        return [
            _unmasked(found[name]) if name in found else torch.zeros(shape, dtype=dtype)
            for name, (shape, dtype) in self._like.items()
        ]

    def _eagerly(self, memory: Arguments) -> Sequence[Tensor]:
        modes = [References()]
        if self._call.generators.were_used:
            modes.append(self._draws.replaying() if self._is_widened else self._draws.recording())
        results = self._call.run(memory, lambda model: eagerly(model, *modes))
        if problem := next(self._mismatches(results, dtypes=False), None):
            raise RuntimeError(problem)
        return self._in_order(results)

    def _in_float64(self, arguments: Arguments) -> Sequence[Tensor]:
        if self._lacks_float64:
            return self._eagerly(_rounded_otherwise(arguments))
        try:
            with self._widening():
                return super()._in_float64(arguments)
        except Exception as problem:
            if arguments is not self._arguments:
                raise
            self._lacks_float64 = True
            self.notes.append(
                f"The model does not run in float64 ({summary(problem)}). Eager is the standard, "
                "and its error is taken to be the change that 1 ulp in the inputs makes."
            )
            return self.eager

    @contextlib.contextmanager
    def _widening(self) -> Iterator[None]:
        self._is_widened = True
        try:
            with new_tensors_in_float64():
                yield
        finally:
            self._is_widened = False

    def _is_own_oracle(self, index: int) -> bool:
        floats = [x for x in tensors_in(self._arguments) if x.is_floating_point()]
        return super()._is_own_oracle(index) and all(x.dtype == torch.float64 for x in floats)

    def _scale(self, index: int) -> float:
        """A gradient that cancels, as a key bias's does, is judged at the size of the others."""
        size = self._sizes[index]
        cancels = size <= _CANCELLED * self._largest_gradient
        return (
            self._largest_gradient if cancels and self.names[index].startswith(GRADIENT) else size
        )

    @functools.cached_property
    def _largest_gradient(self) -> float:
        pairs = zip(self.names, self._sizes, strict=True)
        return max((size for name, size in pairs if name.startswith(GRADIENT)), default=0.0)


def _matters(name: str, results: Results) -> bool:
    """A compiled graph may give zeros for no gradient, and write a tensor's own values back."""
    value = results.values[name]
    if name.startswith(MUTATED) and (start := results.unchanged.get(name)) is not None:
        return value.shape != start.shape or not torch.allclose(value, start, 0, 0, equal_nan=True)
    return not name.startswith(GRADIENT) or bool(value.any())


def _unmasked(x: Tensor) -> Tensor:
    if x.is_floating_point() and x.element_size() == 1:  # float8 has no arithmetic
        return x.half()
    if x.is_floating_point() and largest(x) > _MASKED:
        return torch.where(x.abs() > _MASKED, x * math.inf, x)
    return x


def _rounded_otherwise(memory: Arguments) -> Arguments:
    sampler = Sampler()

    def shift(x: Any) -> Tensor:
        if not x.is_floating_point() or type(x) is not Tensor or x.element_size() == 1:
            return x
        steps = sampler.below(x.shape, 3).to(x.device) - 1
        return x + x * steps * torch.finfo(x.dtype).eps

    return map_tensors(shift, memory)


def _layout(shape: Sequence[int], dtype: torch.dtype) -> str:
    return f"{dtype_name(dtype)}{list(shape)}"


def _unrepeatable(cause: str) -> BadInput:
    return BadInput(
        f"Two eager calls disagree ({cause}), so there is nothing to compare with. "
        "Draw random numbers from torch's generators, and keep state in the model or its inputs."
    )
