"""Runs PyTorch's OpInfo and ModuleInfo samples with every kernel forced, against eager.

Each sample runs without gradients and with them. One that eager refuses must raise the same type.
A fault is inherited, and no failure, if no kernel of ours ran and PyTorch's own backend has it too.
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from benchmarks.samples.entries import ENTRIES
from benchmarks.samples.tally import try_entry


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.samples", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(ENTRIES)}")
    parser.add_argument("--inductor", action="store_true", help="with Inductor's code generation")
    parser.add_argument("--limit", type=positive, help="samples per entry, evenly spread")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--jobs", type=positive, default=1, help="entries that run at once")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in ENTRIES]:
        parser.error(f"unknown entry {unknown[0]!r}; --help lists them")
    names = arguments.names or list(ENTRIES)
    run = partial(
        try_entry, dtype=arguments.dtype, limit=arguments.limit, inductor=arguments.inductor
    )
    if arguments.jobs == 1:
        failures = list(map(run, names))
    else:
        with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
            failures = list(pool.map(run, names))
    if failed := [name for name, count in zip(names, failures, strict=True) if count]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
