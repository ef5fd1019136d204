"""Remembering what was measured.

One small JSON file per measurement, named by everything that it rests on. The first file to be
written stands, so processes that measure at the same time still all make one choice.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mylib.compile_backend import torch_private
from mylib.registry.fingerprint import digest
from mylib.registry.host import cache, machine

UNWRITABLE = "unwritable"
MARGIN = 0.98  # a tie goes to Inductor, which can also fuse the site with its neighbours
_LARGEST_FILE = 1 << 16


class Verdict(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, str_max_length=1 << 20)

    format: Literal[1] = 1
    key: str
    """A digest of the site and of the op's sources."""
    op: str
    kernel: str
    site: str
    machine: tuple[str, ...] = Field(fail_fast=True)  # an error for each item could fill memory
    correct: bool
    kernel_seconds: float = Field(ge=0)
    inductor_seconds: float = Field(ge=0)
    """Of the baseline."""

    @property
    def wins(self) -> bool:
        return self.correct and self.kernel_seconds < MARGIN * self.inductor_seconds

    @property
    def gain(self) -> float:
        return self.inductor_seconds - self.kernel_seconds

    def __str__(self) -> str:
        return self.beside("the baseline")

    def beside(self, baseline: str) -> str:
        if not self.correct:
            return "gave a wrong result when it was timed"
        ours, theirs = 1e3 * self.kernel_seconds, 1e3 * self.inductor_seconds
        return f"took {ours:.3g} ms, {baseline} {theirs:.3g} ms"


def epoch() -> str:
    """Names the present set of verdicts. Deleting their folder starts a new one.

    The first that Inductor's cache meets has no name, so that equal machines can share graphs.
    """
    try:
        name = _write_once(_folder() / "epoch", os.urandom(8).hex()).decode(errors="replace")
        first = _write_once(torch_private.inductor_cache_folder() / "mylib" / "first_epoch", name)
    except OSError:
        return UNWRITABLE
    return "" if first == name.encode() else name


def note(name: str) -> bool:
    """Leaves an empty file among the verdicts. False if that cannot be done."""
    try:
        _write_once(_folder() / "notes" / name, "")
    except OSError:
        return False
    return True


def is_noted(name: str) -> bool:
    return os.path.exists(_folder() / "notes" / name)


def recall_or_measure(key: str, measure: Callable[[], Verdict]) -> Verdict:
    if verdict := _recall(_file(key, machine.identity())):
        return verdict
    verdict = measure()
    with contextlib.suppress(OSError):  # a read-only cache only costs time
        return store(verdict)
    return verdict


def store(verdict: Verdict) -> Verdict:
    """Gives the verdict that stands: this one, or an earlier one for the same site and machine."""
    file = _file(verdict.key, verdict.machine)
    if earlier := _recall(file):
        return earlier
    _write_once(file, verdict.model_dump_json())
    return _recall(file) or verdict


def stored() -> list[Verdict]:
    return list(filter(None, map(_parse, sorted(_folder().glob("*.json")))))


def clear() -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(_folder())


def _file(key: str, identity: tuple[str, ...]) -> Path:
    return _folder() / f"{digest(key, identity)}.json"


def _recall(file: Path) -> Verdict | None:
    """A damaged file is removed, so that a new one can be written."""
    if not os.path.exists(file):
        return None
    if (verdict := _parse(file)) is None:
        with contextlib.suppress(OSError):
            file.unlink()
    return verdict


def _parse(file: Path) -> Verdict | None:
    try:
        return Verdict.model_validate_json(_read(file)) if cache.may_read(file) else None
    except (OSError, ValidationError):
        return None


def _folder() -> Path:
    return cache.folder("verdicts")


def _read(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(_LARGEST_FILE)


def _write_once(file: Path, text: str) -> bytes:
    """What the file holds afterwards: `text`, or what another process wrote first."""
    if not file.exists():
        cache.make_folder(file.parent)
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            draft = Path(folder, "draft")
            draft.write_text(text, "utf-8")
            cache.protect(draft)
            try:
                os.link(draft, file)  # atomic, and unlike a rename it never overwrites
            except FileExistsError:
                pass
            except OSError:  # a file system without hard links
                draft.replace(file)
    return _read(file)
