"""Whether other programs take the processor from our threads. Only Linux can tell."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch

from mylib.compile_backend import torch_private

_MOST_WAITING = 0.25  # of the time that passed. One busy loop beside our threads causes twice that
_PROBE_SECONDS = 0.05
_PATIENCE = 6  # probes, with pauses between
_PAUSE_SECONDS = 0.25


class Disturbed(Exception):
    """A timing would say nothing of a quiet machine."""


def watch() -> Callable[[], bool]:
    """Gives a function that says whether our threads were kept waiting since."""
    start, before = time.perf_counter(), _waits()

    def is_disturbed() -> bool:
        waited = sum(seconds - before.get(thread, 0) for thread, seconds in _waits().items())
        return waited > _MOST_WAITING * (time.perf_counter() - start)

    return is_disturbed


def is_busy() -> bool:
    with torch_private.outside_tracing():
        work = torch.zeros(torch.get_num_threads() << 17, device="cpu")
        is_disturbed, end = watch(), time.perf_counter() + _PROBE_SECONDS
        while time.perf_counter() < end:
            work.sigmoid_()
        return is_disturbed()


def stays_quiet() -> bool:
    """A loaded machine has quiet moments too."""
    return not any(is_busy() for _ in range(_PATIENCE))


def calms_down() -> bool:
    for _ in range(_PATIENCE):
        time.sleep(_PAUSE_SECONDS)
        if not is_busy():
            return True
    return False


def _waits() -> dict[Path, float]:
    """For how many seconds each thread has been ready to run, with no core to run on."""
    found = {}
    if os.environ.get("MYLIB_TRUST_TIMINGS") != "1":
        for file in Path("/proc/self/task").glob("*/schedstat"):
            with contextlib.suppress(OSError):  # the thread has ended
                found[file] = int(file.read_text().split()[1]) / 1e9
    return found
