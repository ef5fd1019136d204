"""Many seeds, in worker processes that may crash, hang or leak."""

import gc
import multiprocessing
import multiprocessing.connection
import os
import random
import time
import traceback
from dataclasses import replace

import torch

from tests.random_graphs.building import plain, source_of
from tests.random_graphs.judging import Verdict, judge
from tests.random_graphs.spellings import OPS

# Dynamo leaks, but a new worker has to fill the cache of fake tensors again.
PROGRAMS_A_WORKER = 500
PATIENCE = 600  # seconds for one program, which may have to build a kernel


def warm_up(inductor):
    """Imports and traces once what each worker would otherwise, before they are forked."""
    judge(plain(random.Random(0), "linear", OPS["linear"].spellings[0]).source(), inductor)
    gc.collect()
    gc.freeze()


def _cpu_seconds():
    """With the C++ compiler's."""
    return sum(os.times()[:4])


def verdict_of(seed, inductor=False):
    start = _cpu_seconds()
    source = source_of(seed)
    return replace(judge(source, inductor), seconds=_cpu_seconds() - start, source=source)


# CPython maps and unmaps its stack of frames in small chunks, thousands of times in a compile.
# One huge frame makes it take a chunk with room for all the others.
verdict_of.__code__ = verdict_of.__code__.replace(co_stacksize=1 << 17)


def verdicts(seeds, work, jobs):
    """Yields each seed with `work(seed)`, as they finish."""
    idle, busy = [], {}
    seeds = iter(seeds)
    try:
        while True:
            while len(busy) < jobs and (seed := next(seeds, None)) is not None:
                worker = idle.pop() if idle else Worker(work)
                worker.start(seed)
                busy[worker.pipe] = worker
            if not busy:
                return
            ready = multiprocessing.connection.wait(list(busy), timeout=1)
            for worker in [w for pipe, w in busy.items() if pipe in ready or w.is_overdue()]:
                del busy[worker.pipe]
                verdict = worker.finish()
                if worker.process.is_alive():
                    idle.append(worker)
                yield worker.seed, verdict
    finally:
        for worker in [*idle, *busy.values()]:
            worker.stop()


class Worker:
    def __init__(self, work):
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=self._serve, args=(theirs, work), daemon=True)
        self.process.start()
        theirs.close()
        self._programs = 0

    def start(self, seed):
        self.seed, self._deadline = seed, time.monotonic() + PATIENCE
        self._programs += 1
        self.pipe.send(seed)

    def is_overdue(self):
        return time.monotonic() > self._deadline

    def finish(self):
        if not self.pipe.poll():
            self.stop()
            return Verdict({"crash": f"no answer in {PATIENCE} s"})
        try:
            verdict = self.pipe.recv()
        except EOFError:
            self.process.join()
            return Verdict({"crash": f"the worker ended with status {self.process.exitcode}"})
        if self._programs == PROGRAMS_A_WORKER:
            self.stop()
        return verdict

    def stop(self):
        self.process.kill()
        self.process.join()

    def _serve(self, pipe, work):
        self.pipe.close()  # so that the worker ends if its parent is killed
        torch.set_num_threads(1)  # makes the pool anew, which autograd's threads would race to do
        while True:
            seed = pipe.recv()
            try:
                pipe.send(work(seed))
            except Exception:
                pipe.send(Verdict({"crash": traceback.format_exc()}))
