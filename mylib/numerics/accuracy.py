"""The rule for values: against float64, a kernel may err twice as much as eager, plus 2 ulp."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mylib.numerics.measures import computable, difference, is_inexact, largest, same


def allowed_error(eagers_error: float, slack: float) -> float:
    return 2 * eagers_error + slack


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


class Rule:
    """In its strictest form: eager's error is the one that it made on these very inputs."""

    def __init__(self, eager: Sequence[Tensor], exact: Sequence[Tensor]) -> None:
        self.eager, self._exact = eager, exact

    def difference(self, outputs: Sequence[Tensor]) -> Difference | None:
        """The worst place in the first output that is too far off."""
        return next(self.differences(outputs), None)

    def differences(self, outputs: Sequence[Tensor]) -> Iterator[Difference]:
        for index, (output, exact) in enumerate(zip(outputs, self._exact, strict=True)):
            got = computable(output.detach().to(exact.device))
            eager = computable(self.eager[index])
            wrong = ~(same(got, exact) | self._is_excused(got, eager, exact))
            special = wrong & ~(exact.isfinite() & got.isfinite())
            scale = self._scale(index)
            errors, allowed = special.double(), 0.0
            if wrong.any() and not special.any():
                errors = torch.where(wrong, difference(got, exact).abs(), 0)
                allowed = self._allowed(index, largest(errors), scale)
            if largest(errors) > allowed:
                place = torch.unravel_index(errors.argmax(), errors.shape) if errors.ndim else ()
                pair = got[place].item(), exact[place].item()
                yield Difference(index, list(map(int, place)), *pair, allowed, scale)

    def _is_excused(self, got: Tensor, eager: Tensor, exact: Tensor) -> Tensor:
        """Where eager overflows, we may."""
        return (got == eager) & exact.isfinite()

    def _scale(self, index: int) -> float:
        return largest(self._exact[index])

    def _allowed(self, index: int, error: float, scale: float) -> float:
        eager = self.eager[index]
        if not is_inexact(eager):
            return 0.0
        return self._bound(index, error, self._slack(eager.dtype, scale))

    def _slack(self, dtype: torch.dtype, scale: float) -> float:
        return 2 * torch.finfo(dtype).eps * scale

    def _bound(self, index: int, error: float, slack: float) -> float:
        for own in self._eagers_errors(index):
            bound = allowed_error(own, slack)
            if error <= bound:
                break
        return bound

    def _eagers_errors(self, index: int) -> Iterator[float]:
        """The worst so far, after each of eager's tries."""
        yield self._error(self.eager[index], self._exact[index])

    @staticmethod
    def _error(got: Tensor, exact: Tensor) -> float:
        """For integers, how many of them differ."""
        if is_inexact(got):
            return largest(difference(got, exact))
        return float((got != exact).sum())
