"""The ways in which a call can need only some tokens. Each marks them in a [batch, length] mask."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, fx

Values: TypeAlias = Callable[[Any], Any]
"""Gives an argument with this call's values in place of its nodes."""

_ERASING = 1e8
"""A key whose mask lies so far under the row's highest has no weight, whatever sane scores are."""


@dataclass(frozen=True)
class Index:
    """The same token of each sequence, as a classifier's first."""

    index: int

    def sources(self) -> list[fx.Node]:
        return []

    def mark(self, live: Tensor, values: Values) -> None:
        live[:, self.index] = True


@dataclass(frozen=True)
class Picked:
    """Those that a call gathers from its first argument, as each sequence's last real one."""

    call: fx.Node
    features: Any

    def sources(self) -> list[fx.Node]:
        found: list[fx.Node] = []
        fx.map_arg((self.call.args[1:], self.call.kwargs), found.append)
        return found

    def mark(self, live: Tensor, values: Values) -> None:
        numbers = torch.arange(live.numel(), device="cpu").view(*live.shape, 1)
        target = self.call.target
        pick = getattr(Tensor, target) if isinstance(target, str) else target
        args, kwargs = values((self.call.args[1:], self.call.kwargs))
        live.view(-1)[pick(numbers.expand(-1, -1, self.features), *args, **kwargs)] = True


@dataclass(frozen=True)
class Weighted:
    """Those for which a pooling's mask is not zero, or with `is_inverted` is zero."""

    mask: fx.Node
    is_inverted: bool = False

    def sources(self) -> list[fx.Node]:
        return [self.mask]

    def mark(self, live: Tensor, values: Values) -> None:
        live |= ((values(self.mask) == 0) == self.is_inverted).any(-1)


class Mask(NamedTuple):
    """With no `fill` it is added to the scores. Else they are filled where it is `hidden`."""

    node: fx.Node
    fill: float | None = None
    hidden: bool = True


@dataclass(frozen=True)
class Visible:
    """The keys that some query attends to."""

    masks: tuple[Mask, ...]
    """In the order in which they are applied."""

    def sources(self) -> list[fx.Node]:
        return [mask.node for mask in self.masks]

    def mark(self, live: Tensor, values: Values) -> None:
        first, *others = self.masks
        if not others and first.fill == -torch.inf:
            # A row without a key gives zeros or NaN, whatever the keys are.
            seen = ~values(first.node) if first.hidden else values(first.node)
        else:
            total = self._total(values)
            seen = ~(total.amax(-1, keepdim=True) - total >= _ERASING)
        seen = seen[(None,) * (4 - seen.ndim)]
        live |= seen.view(torch.uint8).amax((1, 2)).bool()

    def _total(self, values: Values) -> Tensor:
        total = torch.zeros(1, dtype=torch.float32, device="cpu")
        for node, fill, hidden in self.masks:
            mask = values(node)
            if fill is not None:
                total = torch.where(mask == hidden, fill, total)
            elif not mask.abs().max() < _ERASING / 100:  # a bias by position decides nothing
                total = total + mask
        return total


Condition: TypeAlias = Index | Picked | Weighted | Visible
