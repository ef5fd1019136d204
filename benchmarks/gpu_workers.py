"""Compiling cases side by side, and timing each one while all other workers stand still."""

import contextlib
import math
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from filelock import FileLock

Row = dict[str, Any]
Prepare = Callable[[str, FileLock], Callable[[], Row]]
"""Compiles a case, holding the lock for any timing on the way. What it gives times the case."""


def run(
    prepare: Prepare,
    names: Sequence[str],
    jobs: int,
    deadline: float,
    record: Callable[[str, Row], None],
) -> None:
    """Until all have ended, or the deadline on the monotonic clock has passed."""
    context, waiting = multiprocessing.get_context("spawn"), list(reversed(names))
    workers: dict[Any, Any] = {}
    busy: dict[Any, str] = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback(lambda: [_dismiss(worker) for worker in workers.values()])
        while (waiting or busy) and time.monotonic() < deadline:
            while waiting and len(busy) < jobs:
                pipe = next((pipe for pipe in workers if pipe not in busy), None)
                if pipe is None:
                    pipe, theirs = context.Pipe()
                    workers[pipe] = context.Process(target=_work, args=(prepare, theirs, folder))
                    workers[pipe].start()
                    theirs.close()
                busy[pipe] = waiting.pop()
                pipe.send(busy[pipe])
            for pipe in wait(list(busy), seconds_until(deadline))[:1]:
                row = _finish(pipe, [x.pid for other, x in workers.items() if other is not pipe])
                record(busy.pop(pipe), row)
                if not (row.get("passed", True) and waiting):  # a fault may have spoilt the device
                    _dismiss(workers.pop(pipe))


def seconds_until(deadline: float) -> float | None:
    return None if deadline == math.inf else max(deadline - time.monotonic(), 0)


def end(group: int) -> None:
    _signal([group], signal.SIGKILL)


def _dismiss(worker: Any) -> None:
    end(worker.pid)
    worker.kill()  # it may have no group yet
    worker.join()


def _signal(groups: Sequence[int], number: int) -> None:
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, number)


def _finish(pipe: Any, others: Sequence[int]) -> Row:
    try:
        pipe.recv()
        _signal(others, signal.SIGSTOP)
        pipe.send("go")
        return pipe.recv()
    except EOFError:  # the other rows are still worth the machine's time
        return {"passed": False}
    finally:
        _signal(others, signal.SIGCONT)


def _work(prepare: Prepare, pipe: Connection, folder: str) -> None:
    os.setpgid(0, 0)  # so that its compilers stop with it
    lock = FileLock(Path(folder, "device"))
    while True:
        name, start = pipe.recv(), time.monotonic()
        try:
            measure = prepare(name, lock)
            with lock:
                pipe.send("ready")
                pipe.recv()
                pipe.send(measure() | {"seconds": round(time.monotonic() - start)})
            del measure
        except Exception:
            print(f"{name} failed:\n{traceback.format_exc(limit=-8)}", flush=True)
            pipe.close()
            return
