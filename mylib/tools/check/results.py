"""What a check found."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, computed_field

from mylib.registry.errors import BuildError
from mylib.registry.text import printable, printable_lines

Kind = Literal[
    "raises",
    "wrong shape",
    "wrong dtype",
    "wrong strides",
    "mutated input",
    "aliased output",
    "wrong value",
    "ignored scalar",
    "lost precision",
    "lost NaN",
    "assumed contiguity",
    "wrong backward",
    "not found",
    "never ran",
]


class Declined(Exception):
    """The reference or the kernel does not take this input, so it makes no trial."""


class Fault(Exception):
    """Ends one trial."""

    def __init__(self, kind: Kind, cause: str) -> None:
        super().__init__(cause)
        self.kind, self.cause = kind, cause


class Failure(BaseModel):
    op: str
    subject: str
    """A kernel, the backward, a pattern, or a feature of PyTorch."""
    kind: Kind
    input: str
    cause: str
    count: int = 1
    """On how many inputs the subject has this kind of fault. The first is shown."""

    def __str__(self) -> str:
        more = f" (and on {self.count - 1} more)" if self.count > 1 else ""
        lines = f"{self.subject}: {self.kind}", f"input: {self.input}{more}"
        cause = printable_lines(f"cause: {self.cause}", indent=" " * 8)
        return "\n    ".join([*map(printable, lines), cause])


class Checked(BaseModel):
    """One op. True if nothing failed."""

    op: str
    trials: dict[str, int] = {}
    """For each subject, on how many inputs it ran."""
    skipped: list[str] = []
    failures: list[Failure] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "ok" if self.ok else f"{len(self.failures)} FAILED"
        lines = [f"{self.op}: {verdict}, in {sum(self.trials.values())} trials"]
        lines += [*map(str, self.failures), *(f"skipped {printable(x)}" for x in self.skipped)]
        return "\n  ".join(lines)

    __repr__ = __str__

    def fail(self, subject: str, kind: Kind, given: str, cause: str) -> None:
        for failure in self.failures:
            if (failure.subject, failure.kind) == (subject, kind):
                failure.count += 1
                return
        self.failures.append(
            Failure(op=self.op, subject=subject, kind=kind, input=given, cause=cause)
        )


class CheckedOps(BaseModel):
    format: Literal[1] = 1
    ops: list[Checked]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return all(self.ops)

    def __str__(self) -> str:
        return "\n".join(map(str, self.ops))


def summary(problem: BaseException) -> str:
    """One line, but for a compiler's message."""
    if isinstance(problem, BuildError) or type(problem).__name__ == "CompilationError":  # Triton's
        return f"{type(problem).__name__}: {problem}"
    return f"{type(problem).__name__}: {' '.join(str(problem).split())[:400]}"
