"""Carrying verdicts from one machine to others."""

from __future__ import annotations

import http.client
import json
import re
import shutil
import textwrap
import threading
import urllib.request
from collections import defaultdict
from concurrent import futures
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from mylib.compile_backend.select import verdicts
from mylib.compile_backend.select.verdicts import Verdict
from mylib.registry.host import machine
from mylib.registry.text import printable, table
from mylib.tools.errors import BadInput

COLUMNS = ("op", "kernel", "choice", "result", "site", "machine")
_SHORT_COLUMNS = ("op", "kernel", "choice", "ms", "baseline", "operands")
_TENSOR = re.compile(r"torch\.(\w+\[[\d, ]*\])")
LARGEST = 16 << 20
_LARGEST_VERDICT = 1 << 15
_MOST_BRACKETS = LARGEST // 16  # parsed, each takes up to 200 bytes; exports have 1 in 40 bytes
_SECONDS = 20
_WEB = ("http://", "https://")


class Bundle(BaseModel):
    """What `mylib verdicts export` writes."""

    format: Literal[1]
    verdicts: list[Verdict] = Field(fail_fast=True)

    def rows(self) -> list[tuple[str, ...]]:
        return [
            (
                v.op,
                v.kernel,
                "taken" if v.wins else "declined",
                str(v),
                v.site,
                ", ".join(v.machine),
            )
            for v in self.verdicts
        ]

    def __str__(self) -> str:
        """A table for each machine, cut to the terminal's width."""
        rows: dict[tuple[str, ...], list[Any]] = defaultdict(lambda: [_SHORT_COLUMNS])
        for v in sorted(self.verdicts, key=lambda v: (v.op, v.site)):
            choice = "taken" if v.wins else "declined" if v.correct else "wrong"
            times = (f"{1e3 * t:.3g}" for t in (v.kernel_seconds, v.inductor_seconds))
            shapes = " ".join(_TENSOR.findall(v.site)).replace(", ", ",")
            rows[v.machine].append((v.op, v.kernel, choice, *times, shapes or v.site))
        width, lines = shutil.get_terminal_size().columns, []
        for identity, own in rows.items():
            lines += ["", *textwrap.wrap(printable(f"On {', '.join(identity)}:"), width)]
            lines += [
                x if len(x) <= width else f"{x[: width - 1]}…" for x in table(own).split("\n")
            ]
        return "\n".join(lines[1:]) or "Nothing has been measured."


class Imported(BaseModel):
    format: Literal[1] = 1
    added: int
    kept: int
    """Sites that had a verdict already, which stands."""
    for_other_machines: int

    def __str__(self) -> str:
        text = f"Added {self.added} verdict(s). {self.kept} site(s) had one already, and keep it."
        if self.for_other_machines:
            here = ", ".join(machine.identity())
            text += f"\n{self.for_other_machines} will not apply on this machine: {here}."
        return text


def export() -> Bundle:
    return Bundle(format=1, verdicts=verdicts.stored())


def import_from(source: str) -> Imported:
    """Nothing is stored unless all of the file or URL is valid."""
    incoming = _parse(source, _fetch(source)).verdicts
    before = len(verdicts.stored())
    for verdict in incoming:
        verdicts.store(verdict)
    added, here = len(verdicts.stored()) - before, machine.identity()
    foreign = sum(verdict.machine[: len(here)] != here for verdict in incoming)
    return Imported(added=added, kept=len(incoming) - added, for_other_machines=foreign)


def _fetch(source: str) -> bytes:
    """In a thread, since a socket's timeout starts anew with every byte of a header or a body."""
    answer: futures.Future[bytes] = futures.Future()

    def work() -> None:
        try:
            answer.set_result(_read(source))
        except Exception as problem:
            answer.set_exception(problem)

    threading.Thread(target=work, daemon=True).start()
    if not futures.wait([answer], _SECONDS).done:
        raise BadInput(f"{source} did not arrive within {_SECONDS} s.")
    return answer.result()


def _read(source: str) -> bytes:
    if "://" in source and not source.lower().startswith(_WEB):
        raise BadInput(f"Cannot read {source}: give a file, or an http or https URL.")
    data = bytearray()
    try:
        with _open(source) as stream:
            while len(data) <= LARGEST and (chunk := stream.read1(1 << 16)):
                data += chunk
    except (OSError, ValueError, http.client.HTTPException) as problem:
        raise BadInput(f"Cannot read {source}: {' '.join(str(problem).split())}.") from None
    if len(data) > LARGEST:
        raise BadInput(f"{source} is larger than {LARGEST >> 20} MiB, the limit.")
    return bytes(data)


def _open(source: str) -> Any:
    if "://" in source:
        return urllib.request.build_opener(_Redirects).open(source, timeout=2 * _SECONDS)
    return Path(source).open("rb")


class _Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, request: Any, answer: Any, *details: Any) -> Any:
        answer.close()  # urllib would read its body, however long
        if not details[-1].lower().startswith(_WEB):
            raise OSError("it redirects to a URL that is neither http nor https")
        return super().redirect_request(request, answer, *details)


def _parse(source: str, data: bytes) -> Bundle:
    if data.count(b"[") + data.count(b"{") > _MOST_BRACKETS:
        raise BadInput(f"{source} is no verdict file: it has over {_MOST_BRACKETS:,} brackets.")
    try:
        content = json.loads(data)  # which knows byte-order marks
    except (ValueError, RecursionError) as problem:
        raise BadInput(f"{source} is not valid JSON: {problem}.") from None
    if not isinstance(content, dict):
        raise BadInput(f"{source} is no verdict file: it does not hold a JSON object.")
    if isinstance(version := content.get("format"), int) and version > 1:
        raise BadInput(f"{source} has the newer format {version}. Upgrade mylib, which reads 1.")
    try:
        bundle = Bundle.model_validate(content)
    except ValidationError as problem:
        error = problem.errors()[0]
        place = ".".join(map(str, error["loc"]))
        raise BadInput(f"{source} is no valid verdict file: {place}: {error['msg']}.") from None
    for index, verdict in enumerate(bundle.verdicts):
        if len(json.dumps(verdict.model_dump())) > _LARGEST_VERDICT:
            raise BadInput(f"{source}: verdict {index} is over {_LARGEST_VERDICT >> 10} KiB.")
    return bundle
