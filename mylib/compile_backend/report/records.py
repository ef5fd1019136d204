"""The decisions on a graph, kept for `mylib.status`.

No pass runs where Inductor's cache has the graph, so they are stored in that cache's folder.
"""

from __future__ import annotations

import contextlib
import logging
import os
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal, NamedTuple

from pydantic import BaseModel

from mylib.compile_backend import torch_private
from mylib.compile_backend.report.decisions import Decision, Place
from mylib.compile_backend.report.journal import Journal

_collected: ContextVar[list[Use] | None] = ContextVar("collected", default=None)


class _Stored(BaseModel):
    format: Literal[1] = 1
    places: list[Place]
    decisions: list[Decision]


class Record:
    def __init__(
        self, key: str, places: list[Place], journal: Journal, without_plan: list[str]
    ) -> None:
        self.without_plan = without_plan
        """Why its graphs run in Python. It is filled by their first call."""
        self.notes: list[str] = []
        self._file = torch_private.inductor_cache_folder() / "mylib" / f"{key}.json"
        self._places, self._journal = places, journal
        self._earlier = self._load()

    def decisions(self) -> list[Decision] | None:
        """Of a forward and a backward graph, the cache may have had only one."""
        if self._earlier is None and not self._journal.snapshots:
            return None
        stages = {decision.stage for decision in self._journal.decisions}
        return [
            *(x for x in self._earlier or () if x.stage not in stages),
            *self._journal.decisions,
        ]

    def save(self) -> None:
        if (decisions := self.decisions()) is None:
            return
        draft = self._file.with_name(uuid.uuid4().hex)
        with contextlib.suppress(OSError):  # the cache may be read-only
            self._file.parent.mkdir(exist_ok=True)
            stored = _Stored(places=self._places, decisions=decisions)
            draft.write_text(stored.model_dump_json(), "utf-8")
            os.replace(draft, self._file)

    def _load(self) -> list[Decision] | None:
        """They may be from an equal part of another model."""
        with contextlib.suppress(OSError, ValueError):
            stored = _Stored.model_validate_json(self._file.read_bytes())
            moved = dict(zip(stored.places, self._places, strict=True))
            return [decision.moved(moved) for decision in stored.decisions]
        return None


class Use(NamedTuple):
    """A part of a graph, which may run the code of an equal one."""

    record: Record
    moved: dict[Place, Place]

    def decisions(self) -> list[Decision] | None:
        found = self.record.decisions()
        return found and [decision.moved(self.moved) for decision in found]


@contextlib.contextmanager
def collecting() -> Iterator[list[Use]]:
    """The parts that are compiled or reused meanwhile, in this thread."""
    uses: list[Use] = []
    token = _collected.set(uses)
    try:
        yield uses
    finally:
        _collected.reset(token)


def are_wanted() -> bool:
    return _collected.get() is not None


def remark(notes: list[str]) -> None:
    """About the graph of the part that was compiled last."""
    for text in notes:
        logging.getLogger("mylib").info(text)
    if uses := _collected.get():
        uses[-1].record.notes = notes


def note(record: Record | None, moved: dict[Place, Place]) -> None:
    if record is not None and (uses := _collected.get()) is not None:
        uses.append(Use(record, moved))
