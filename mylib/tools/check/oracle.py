"""Judging values: against float64, a kernel may err twice as much as eager does, plus 2 ulp."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mylib.registry.examples import converted
from mylib.registry.signature import Arguments, map_tensors
from mylib.tools.check.results import Declined

Function = Callable[[Arguments], Sequence[Tensor]]

_NEIGHBOURS = 6
NARROW = (torch.float16, torch.bfloat16, torch.float32)
_CASTS = (Tensor.half, Tensor.bfloat16, Tensor.float)


@dataclass(frozen=True)
class Difference:
    output: int
    place: list[int]
    got: float
    expected: float
    allowed: float
    scale: float
    """The largest finite value of this output."""

    def describe(self, name: str) -> str:
        values = f"{self.got:.8g} where float64 gives {self.expected:.8g}"
        allowed = f", and an error of {self.allowed:.2g} is allowed" if self.allowed else ""
        return f"{name} at {self.place} is {values}{allowed}"


class Oracle:
    """Raises `Declined` if `function` does not take the arguments."""

    def __init__(self, function: Function, arguments: Arguments) -> None:
        self._function, self._arguments = function, arguments
        self._nearby: dict[tuple[int, bool], list[float]] = {}
        try:
            self.eager = function(arguments)
        except Exception as problem:
            raise Declined from problem
        try:
            self._exact = self._in_float64(arguments)
        except RuntimeError:  # the reference holds float32 constants, so it is its own oracle
            self._exact = self.eager

    def difference(self, outputs: Sequence[Tensor]) -> Difference | None:
        """The worst place in the first output that is too far off."""
        return next(self.differences(outputs), None)

    def differences(self, outputs: Sequence[Tensor]) -> Iterator[Difference]:
        for index, (output, exact) in enumerate(zip(outputs, self._exact, strict=True)):
            got, eager = output.detach().to(exact.device), self.eager[index]
            # Where eager overflows or has no value, either answer is right.
            wrong = ~(_same(got, exact) | _same(got, eager))
            special = wrong & ~(exact.isfinite() & got.isfinite())
            scale = self._scale(index)
            errors, allowed = special.double(), 0.0
            if wrong.any() and not special.any():
                errors = torch.where(wrong, _distance(got, exact), 0)
                allowed = self._allowed(index, largest(errors), scale)
            if largest(errors) > allowed:
                place = torch.unravel_index(errors.argmax(), errors.shape) if errors.ndim else ()
                pair = got[place].item(), exact[place].item()
                yield Difference(index, list(map(int, place)), *pair, allowed, scale)

    def _scale(self, index: int) -> float:
        # A gradient that cancels to zeros is judged at the size of the other results.
        return largest(self._exact[index]) or max(map(largest, self._exact))

    def _allowed(self, index: int, error: float, scale: float) -> float:
        eager = self.eager[index]
        if not is_inexact(eager):
            return 0.0
        return self._bound(index, error, 2 * torch.finfo(eager.dtype).eps * scale)

    def _bound(self, index: int, error: float, ulps: float) -> float:
        own = self._error(self.eager[index], self._exact[index])
        # Eager can be lucky on a few values, so it gets further tries on inputs nearby.
        for seed in range(_NEIGHBOURS):
            if error > 2 * own + ulps:
                key = seed, self._is_own_oracle(index)
                if key not in self._nearby:
                    self._nearby[key] = self._errors_nearby(*key)
                own = max(own, self._nearby[key][index])
        return 2 * own + ulps

    def _is_own_oracle(self, index: int) -> bool:
        return self.eager[index].dtype == torch.float64

    @staticmethod
    def _error(got: Tensor, exact: Tensor) -> float:
        """For integers, how many of them differ."""
        return largest(got - exact) if is_inexact(got) else float((got != exact).sum())

    def _errors_nearby(self, seed: int, in_float32: bool) -> list[float]:
        generator = torch.Generator().manual_seed(seed)

        def nudge(x: Tensor) -> Tensor:
            shrink = 1 - torch.rand(x.shape, generator=generator, device="cpu").to(x.device) / 32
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
        with _NoNarrowing():
            return self._function(converted(arguments, torch.float64))


class _NoNarrowing(TorchFunctionMode):
    """A reference that calls `x.float()` is still computed in float64."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            return torch.float64 if isinstance(value, torch.dtype) and value in NARROW else value

        if func is Tensor.view:  # which reinterprets bits
            return func(*args, **(kwargs or {}))
        keywords = {name: widen(value) for name, value in (kwargs or {}).items()}
        return (Tensor.double if func in _CASTS else func)(*map(widen, args), **keywords)


def is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def _distance(a: Tensor, b: Tensor) -> Tensor:
    return (a != b).double() if a.dtype == torch.bool else (a - b).abs().double()


def largest(x: Tensor) -> float:
    magnitudes = x.abs() if x.is_complex() else x.double().abs()
    return magnitudes.detach().nan_to_num(0, 0, 0).max().item() if x.numel() else 0.0
