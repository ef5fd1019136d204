"""What a hand-written matcher sees and returns. The backend implements `Term`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch

if TYPE_CHECKING:
    from typing_extensions import Self


class Term(ABC):
    """One value of a graph in normal form.

    `op` names the operation, `args` holds its tensors (and, for `add`, `mul` and `where`, its
    numbers), and `attrs` its other arguments by ATen's names. A symbolic size in `shape` is a SymPy
    expression, so comparing shapes adds no guard. A number that changes from call to call is a
    float that stays dynamic through `+`, `-`, `*`, `/` and `**`, but not through `float()`.
    """

    op: str
    args: tuple[Any, ...]
    attrs: dict[str, Any]
    shape: tuple[Any, ...]
    dtype: torch.dtype
    users: Sequence[Term]
    before_tie: bool

    def other(self, arg: Term) -> Any:
        """The operand of a binary term that is not `arg`."""
        first, second = self.args
        return second if first is arg else first

    @property
    def mT(self) -> Self:
        rank = len(self.shape)
        return self.permute([*range(rank - 2), rank - 1, rank - 2])

    @abstractmethod
    def permute(self, dims: Sequence[int]) -> Self:
        """A view of this value. The graph gains a node for it only if a match is taken."""

    @abstractmethod
    def reshape(self, shape: Sequence[Any]) -> Term:
        """As `permute`. A symbolic size must come from the shape of some term."""

    @abstractmethod
    def expand(self, shape: Sequence[Any]) -> Term:
        """As `reshape`."""

    @abstractmethod
    def narrow(self, dim: int, start: Any, length: Any) -> Term:
        """As `reshape`."""

    @abstractmethod
    def cast(self, dtype: torch.dtype) -> Term:
        """A conversion that is computed before the op, if a match is taken."""

    @abstractmethod
    def __invert__(self) -> Term:
        """The negation of a boolean value."""

    @abstractmethod
    def __add__(self, other: Term) -> Term:
        """A sum that is computed before the op, if a match is taken."""

    @abstractmethod
    def __mul__(self, factor: float) -> Term:
        """As `__add__`."""

    @abstractmethod
    def then(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Term | None:
        """The term that holds `function(self)`, however the graph spells it.

        `function` is elementwise. Casts on the way count for nothing unless they lose precision.
        """

    @abstractmethod
    def equals(self, function: Callable[..., torch.Tensor], *args: Any) -> bool:
        """Whether this term is `function(*args)`, however the graph spells it.

        `args` are terms and plain values. Casts count as in `then`, from the first term's dtype.
        """

    @abstractmethod
    def cuts(self, second: Term | None = None) -> list[Cut]:
        """Each way to take elementwise work after this term, as steps of `x`. Shortest first.

        With `second`, a term of the same shape, they are steps of that too, as `y`.
        """

    @abstractmethod
    def as_steps(self, shape: Sequence[Any]) -> Cut | None:
        """This term as steps of positions and operands, where it is broadcast to `shape`."""


class Cut(NamedTuple):
    out: Term
    """It has the elements and the last axis of `x`, but may group the other axes differently."""
    steps: str
    operands: list[Term]
    """They broadcast to `out`."""


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of the float type `narrow` is a value of `wide`."""
    if not (wide.is_floating_point and narrow.is_floating_point):
        return False
    return wide == narrow or wide.itemsize > narrow.itemsize > 1


class Found:
    """The op, called with `arguments`, gives `outputs`. Tensor arguments are terms.

    The last outputs may be left out, where the graph does not have them.
    """

    def __init__(self, *outputs: Term, **arguments: Any) -> None:
        self.outputs = outputs
        self.arguments = arguments


class Guess(Found):
    """One that only confirming can tell from a lookalike. No warning follows if it is wrong."""


Matcher: TypeAlias = Callable[[Term], Iterable[Found | str] | Found | str | None]
"""Gets an anchor. Gives each way in which the op fits there, or a reason why it nearly does."""


@dataclass(frozen=True)
class Walk:
    """A matcher as it was declared."""

    anchor: str
    matcher: Matcher
    if_returned: str
    yields: bool
    traced: bool
