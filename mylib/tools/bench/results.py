"""What a benchmark measured, as data and as a table."""

from __future__ import annotations

from typing import Literal

import torch
from pydantic import BaseModel, Field, computed_field

from mylib.registry.host import machine
from mylib.registry.text import printable, table

BUSY = "Other programs kept the processor busy, so these times say little."


class Timing(BaseModel):
    median_ms: float
    low_ms: float
    """The lower quartile."""
    high_ms: float
    first_call_s: float
    """With compiling, building and measuring, as far as no cache held them."""
    error: float
    """The largest difference from eager, as a share of the largest value."""


class Machine(BaseModel):
    processor: str = Field(default_factory=machine.processor)
    instruction_set: str = Field(default_factory=machine.instruction_set)
    threads: int = Field(default_factory=torch.get_num_threads)
    torch_version: str = str(torch.__version__)

    def __str__(self) -> str:
        hardware = f"{self.processor}, {self.instruction_set}, {self.threads} threads"
        return f"{hardware}, torch {self.torch_version}"


class Benchmark(BaseModel):
    format: Literal[1] = 1
    name: str
    machine: Machine = Field(default_factory=Machine)
    rounds: int
    timings: dict[str, Timing]
    was_busy: bool = False

    @computed_field  # type: ignore[prop-decorator]
    @property
    def speedup(self) -> float:
        """mylib's speed over Inductor's. Below 1 is a loss."""
        return self.timings["inductor"].median_ms / self.timings["mylib"].median_ms

    def __str__(self) -> str:
        baseline = self.timings["inductor"].median_ms
        rows = [("", "median", "quartiles", "vs Inductor", "first call", "error")]
        rows += [
            (
                who,
                f"{t.median_ms:.4g} ms",
                f"{t.low_ms:.4g} to {t.high_ms:.4g}",
                f"{baseline / t.median_ms:.2f}x",
                f"{t.first_call_s:.1f} s",
                f"{t.error:.1e}",
            )
            for who, t in self.timings.items()
        ]
        head = f"{printable(self.name)}: {self.rounds} rounds on {self.machine}"
        return "\n".join([head, table(rows), *[BUSY] * self.was_busy])
