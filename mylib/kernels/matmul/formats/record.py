"""What a weight format consists of."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from mylib.kernels.kit.formulas import wide
from mylib.kernels.kit.rules import FLOATS
from mylib.kernels.matmul.formats.reading import inputs_behind
from mylib.registry.cpp.parts import Part
from mylib.registry.cpp.source import beside_caller
from mylib.registry.definition.matcher import Term

Weight: TypeAlias = Sequence[Tensor]
"""The tensors that hold one matrix. The first has a row for each output feature, as a rule."""


class Layer(NamedTuple):
    """A matmul in a graph: `out` is what the format's `multiply` gives for `x` and the weight."""

    out: Term
    x: Term
    format: str
    parts: list[Term]
    bias: Term | None = None
    """A row that a library's call has added to that."""


class Format:
    """A way to store the weight of a matmul.

    `decode(tensors, dtype)` gives the [features, depth] matrix in plain PyTorch. `example()` gives
    the tensors of a small weight, and with it the format is found wherever a graph computes
    `decode`. `cpp` is a file with a `Weight` of <mylib/weight.h>, and `triton` names a module with
    `describe`, `values` and `scales`. `why_not(x, tensors)` is a reason to decline, or None.

    The other keywords serve the built-in formats. `multiply`, `find` and `shape` replace what
    `decode` implies. `calls` reads each library call that multiplies by such a weight, or says why
    not. With `is_by_row`, any run of rows of each tensor is a weight too. With `is_guessed`,
    `find` may give a lookalike.
    """

    def __init__(
        self,
        name: str,
        decode: Callable[[Weight, torch.dtype], Tensor],
        *,
        example: Callable[[], Weight] | None = None,
        cpp: str | PathLike[str] | Part | None = None,
        triton: str | None = None,
        why_not: Callable[[Tensor, Weight], str | None] | None = None,
        multiply: Callable[[Tensor, Weight], Tensor] | None = None,
        find: Callable[[Term], list[Term] | None] | None = None,
        shape: Callable[[Weight], Sequence[int]] | None = None,
        calls: Mapping[str, Callable[[Term], Layer | str | None]] | None = None,
        is_by_row: bool = False,
        is_guessed: bool = False,
    ) -> None:
        self.name, self.decode, self.example, self.triton = name, decode, example, triton
        self.cpp = cpp if cpp is None or isinstance(cpp, Part) else Part(beside_caller(cpp, 1))
        self.multiply = multiply or self._multiply_decoded
        self.find = find or self._find_decoding
        self.shape = shape or self._decoded_shape
        self.calls, self.is_by_row, self.is_guessed = calls or {}, is_by_row, is_guessed
        self.rule = why_not
        with torch.random.fork_rng([]):
            shown = example() if example else []
        self._kinds = [_kind(x) for x in shown]
        self._sizes = [n for x in shown for n in x.shape]

    def features(self, weight: Weight) -> int:
        return self.shape(weight)[0]

    def why_not(self, x: Tensor, weight: Weight) -> str | None:
        """Why the kernels do not take this input and weight."""
        return self._why_unlike_example(x, weight) or (self.rule(x, weight) if self.rule else None)

    def transposed(self) -> Format:
        """The format "name.T" gives `x @ weight`, as a frozen layer's backward pass needs."""

        def why_not(x: Tensor, weight: Weight) -> str | None:
            if not weight or weight[0].ndim != 2 or weight[0].shape[0] != x.shape[-1]:
                return "the weight is not a matrix with one row for each feature of the input"
            return self._why_unlike_example(None, weight) or self.why_not(
                x.new_empty((0, self.shape(weight)[1])), weight
            )

        return Format(
            f"{self.name}.T",
            lambda weight, dtype: self.decode(weight, dtype).T,
            cpp=self.cpp,
            triton=self.triton,
            why_not=why_not,
            find=lambda weight: self.find(weight.mT),
            shape=lambda weight: self.shape(weight)[::-1],
            is_guessed=self.is_guessed,
        )

    def _multiply_decoded(self, x: Tensor, weight: Weight) -> Tensor:
        return F.linear(wide(x), self.decode(weight, wide(x).dtype)).to(x.dtype)

    def _decoded_shape(self, weight: Weight) -> Sequence[int]:
        return self.decode(
            [torch.empty_like(x, device="meta") for x in weight], torch.float32
        ).shape

    def _why_unlike_example(self, x: Tensor | None, weight: Weight) -> str | None:
        if not self._kinds:
            return None
        if [_kind(part) for part in weight] != self._kinds:
            return f"the tensors are not of the dtypes and ranks that {self.name} has"
        try:
            features, depth = self.shape(weight)
        except (RuntimeError, ValueError):
            return "the weight's tensors do not fit together"
        if features != weight[0].shape[0]:
            return "the first tensor lacks the matrix's rows"
        # `decode` may broadcast an axis that a kernel would read to its full length.
        sizes = zip(self._sizes, (n for part in weight for n in part.shape), strict=True)
        if any(n == 1 != shown for shown, n in sizes):
            return "an axis of the weight has one element, unlike the example's"
        return None if x is None or depth == x.shape[-1] else "the weight does not fit the input"

    def _find_decoding(self, weight: Term) -> list[Term] | None:
        inputs = inputs_behind(weight) if self._kinds else []
        if not inputs or len(inputs) != len(self._kinds):
            return None
        for parts in itertools.permutations(inputs):
            is_alike = [_kind(part) for part in parts] == self._kinds
            if is_alike and weight.equals(self._decode_spread, weight.dtype, *parts):
                return list(parts)
        return None

    def _decode_spread(self, dtype: torch.dtype, *weight: Tensor) -> Tensor:
        return self.decode(weight, dtype)


def _kind(part: Any) -> tuple[Any, int]:
    """Of a tensor or a term. A scale may be of any float type."""
    return FLOATS if part.dtype in FLOATS else part.dtype, len(part.shape)
