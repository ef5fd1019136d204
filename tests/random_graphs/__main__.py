"""Holds random programs around the built-in ops against eager PyTorch."""

import argparse
import functools
import itertools
import logging
import math
import os
import sys
import time
from pathlib import Path

import torch

from tests.random_graphs.judging import judge
from tests.random_graphs.running import verdict_of, verdicts, warm_up
from tests.random_graphs.summary import Summary


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.random_graphs", description=__doc__)
    parser.add_argument("--programs", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="worker processes, of one thread each")
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no program later")
    parser.add_argument("--inductor", action="store_true", help="generate code too, which is slow")
    parser.add_argument("--file", type=Path, help="judge this program, printed earlier and edited")
    args = parser.parse_args()
    if args.jobs < 1 or args.programs < 1:
        parser.error("--jobs and --programs must be at least 1")

    sys.stdout.reconfigure(line_buffering=True)
    logging.disable(logging.ERROR)  # torch logs the errors that it then raises
    os.environ["KINETO_LOG_LEVEL"] = "6"  # or the profiler prints each start and stop
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1  # a pool of compilers would not survive the fork
    if args.file:
        verdict = judge(args.file.read_text(), args.inductor)
        print(verdict)
        return bool(verdict.findings or verdict.skipped)

    deadline = time.monotonic() + 60 * args.minutes
    seeds = range(args.seed, args.seed + args.programs)
    in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, seeds)
    work = functools.partial(verdict_of, inductor=args.inductor)
    summary = Summary()
    warm_up(args.inductor)
    for seed, verdict in verdicts(in_time, work, args.jobs):
        summary.add(seed, verdict)
        for kind, detail in verdict.findings.items():
            print(f"# Finding at seed {seed}, {kind}: {detail}")
        if args.programs == 1:
            for kind, detail in verdict.inductors_own.items():
                print(f"# Inductor's own, {kind}: {detail}")
        # Building it here would run a backward pass, after which no forked worker could run one.
        if args.programs == 1 or verdict.findings:
            print(verdict.source)
        if summary.programs % 100 == 0:
            print(summary.progress())
    print(summary)
    return bool(summary.findings)


if __name__ == "__main__":
    sys.exit(main())
