"""What a kernel's rule says of a site, before anything is timed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Take:
    """The kernel is expected to be faster."""


@dataclass(frozen=True)
class Skip:
    reason: str


@dataclass(frozen=True)
class Measure:
    """A timing decides, even in training, and even where the site has no library call."""

    otherwise: Take | Skip
    """What holds where nothing can be timed."""


Advice: TypeAlias = Take | Skip | Measure
