"""A line on the terminal while a long compile runs. A log gets none."""

from __future__ import annotations

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Iterator

from mylib.registry.text import printable

_SECONDS = 1.0
_ERASE = "\x1b[K"


@contextlib.contextmanager
def shown(task: str) -> Iterator[None]:
    terminal = sys.stderr
    if terminal is None or not terminal.isatty():
        yield
        return
    start, done = time.monotonic(), threading.Event()

    def tick() -> None:
        line = ""
        while not done.wait(_SECONDS):
            line = printable(f"mylib: {task} ({time.monotonic() - start:.0f} s)")
            # The cursor waits at the start, so that other output takes the line's place.
            width = shutil.get_terminal_size().columns - 1
            print(line[:width], _ERASE, sep="", end="\r", file=terminal, flush=True)
        if line:
            print(_ERASE, end="", file=terminal, flush=True)

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
