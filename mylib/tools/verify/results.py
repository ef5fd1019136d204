"""What `mylib.verify` found."""

from __future__ import annotations

import json
from typing import Literal

from pydantic import BaseModel, computed_field

from mylib.registry.text import printable

_SHOWN = 3


class Fault(BaseModel):
    """A site with which the model differs, and without which it did not."""

    op: str
    file: str
    line: int
    source: str
    module: str
    stage: str
    """A stage as in `explain`, or "eager" for a direct call that no compiled graph can avoid."""
    site: int
    """Which of the op's `sites` on that line it is, from 1."""
    sites: int
    difference: str
    disable: str | None
    """The entry of `mylib.disable` that turns it off."""

    def lines(self) -> list[str]:
        facts = [
            self.stage,
            self.module,
            f"site {self.site} of {self.sites} on that line" * (self.sites > 1),
        ]
        remedy = (
            f'turn it off with "{self.disable}" in mylib.disable'
            if self.disable
            else "no option reaches this direct call: call the op's `.reference` there"
        )
        head = f"at fault: {self.op} at {self.file}:{self.line} ({', '.join(filter(None, facts))})"
        return [
            printable(head),
            *(f"  {printable(x)}" for x in (self.source, self.difference, remedy) if x),
        ]


class Verification(BaseModel):
    """True if the compiled model agrees with eager."""

    format: Literal[1] = 1
    outputs: int
    mutated: int
    gradients: int
    """How many of each were compared."""
    counts: dict[str, int]
    """How many sites each op took, as in `explain`."""
    differences: list[str] = []
    faults: list[Fault] = []
    remedy: dict[str, list[str]] | None = None
    """Options with which the model was run again, and agreed."""
    inductor_differs: bool | None = None
    """Whether plain Inductor differs too. It is run only if no site is to blame."""
    compiles: int = 1
    notes: list[str] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        head = (
            f"{'ok' if self.ok else 'DIFFERS from eager'}: compared {self.outputs} output(s), "
            f"{self.mutated} mutated tensor(s) and {self.gradients} gradient(s), "
            f"with {sum(self.counts.values())} fused site(s)"
        )
        lines = list(map(printable, self.differences[:_SHOWN]))
        if len(self.differences) > _SHOWN:
            lines.append(f"and {len(self.differences) - _SHOWN} more")
        lines += [line for fault in self.faults for line in fault.lines()]
        lines += map(printable, [*self._conclusion(), *(f"note: {note}" for note in self.notes)])
        return "\n  ".join([head, *lines])

    __repr__ = __str__

    def _conclusion(self) -> list[str]:
        if self.remedy:
            return [f"It agrees with eager under options={json.dumps(self.remedy)}"]
        if self.inductor_differs:
            return ["Plain Inductor differs too, so turning sites off will not help."]
        if self.inductor_differs is not None:
            return ['No site is at fault, but backend="inductor" agrees with eager: use that.']
        return ["There may be further faults."] if self.faults else []
