"""The floats that a run compares or rounds. Samples seldom tie, but these show any change."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from mylib.compile_backend import torch_private
from mylib.compile_backend.form import ties
from mylib.registry.definition.matcher import holds


class Compared:
    """A context that collects them, as far as they follow from the given samples."""

    def __init__(self, samples: Iterable[Tensor]) -> None:
        self._from_samples = {id(x): x for x in samples}
        self._exact = set(self._from_samples)
        """The samples themselves, and integers as floats."""
        self._values: list[Tensor] = []
        self.watching = torch_private.observing_ops(self._observe)

    def is_within(self, other: Compared) -> bool:
        """Whether the other run compares each of these too, in whatever shape and dtype."""
        theirs = [_distinct(x) for x in other._values]
        ours = (_distinct(x) for x in self._values if id(x) not in self._exact)
        return all(any(torch.equal(x, y) for y in theirs) for x in ours)

    def _observe(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        read = [x for x in torch_private.tensors_within(args) if id(x) in self._from_samples]
        if read:
            self._from_samples |= {id(y): y for y in torch_private.tensors_within(result)}
            is_cast = ties.name_of(op) in ("_to_copy", "to", "convert_element_type")
            if is_cast and _keeps_values(read[0], result, self._exact):
                self._exact.add(id(result))
            elif ties.is_discontinuous(op, args, kwargs, result):
                self._values += [x for x in read if x.is_floating_point()]
        return result


def _keeps_values(source: Tensor, cast: Tensor, exact: set[int]) -> bool:
    is_wider = id(source) in exact and holds(cast.dtype, source.dtype)
    return is_wider or not source.is_floating_point()


def _distinct(x: Tensor) -> Tensor:
    return x.detach().double().nan_to_num().unique()
