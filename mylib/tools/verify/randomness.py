"""Giving every run the same random numbers, and leaving the user's generators as they were."""

from __future__ import annotations

import collections
import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mylib.compile_backend import torch_private


class Generators:
    def __init__(self, objects: Iterable[Any]) -> None:
        """The global generators, and those among `objects`."""
        self._torchs = [torch.default_generator, *torch.cuda.default_generators]
        self._others: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
            (random.getstate, random.setstate),
            (np.random.get_state, np.random.set_state),
        ]
        for value in objects:
            if isinstance(value, torch.Generator):
                self._torchs.append(value)
            elif type(value) is random.Random:
                self._others.append((value.getstate, value.setstate))
        self.were_used = False
        """Whether a run has drawn from one of torch's."""

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        torchs = [(generator, generator.get_state()) for generator in self._torchs]
        others = [(put, get()) for get, put in self._others]
        try:
            yield
        finally:
            for generator, state in torchs:
                self.were_used |= not torch.equal(generator.get_state(), state)
                generator.set_state(state)
            for put, state in others:
                put(state)


class Draws:
    """A generator gives other numbers in float64, so that run gets the ones that eager drew."""

    def __init__(self) -> None:
        self._drawn: collections.deque[Tensor] = collections.deque()

    def recording(self) -> Any:
        self._drawn.clear()
        return torch_private.observing_ops(self._record)

    def replaying(self) -> Any:
        return torch_private.observing_ops(self._replay)

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        if (draw := _draw_in(op, result)) is not None:
            self._drawn.append(draw.clone())
        return result

    def _replay(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        draw = _draw_in(op, result)
        if draw is not None and self._drawn and self._drawn[0].shape == draw.shape:
            draw.copy_(self._drawn.popleft())
            if draw is not result and args[1] < 1 and args[2] is not False:
                result[0].copy_(args[0] * draw / (1 - args[1]))
        return result


def _draw_in(op: Any, result: Any) -> Tensor | None:
    if op is torch.ops.aten.native_dropout.default:
        return result[1]
    is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    return result if is_random and isinstance(result, Tensor) else None
