"""Running the samples of one entry, and counting."""

import logging
import os
import warnings
from collections import Counter

import torch

from benchmarks.samples.entries import ENTRIES
from benchmarks.samples.judge import judge


def try_entry(name: str, dtype: str, limit: int | None, inductor: bool) -> int:
    """Prints each failure and the entry's counts, and gives the number of failed samples."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    logging.disable(logging.ERROR)  # torch logs the errors that samples ask for
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or each profile prints two lines
    warnings.filterwarnings("ignore", "enable_nested_tensor|linear_cross_entropy: ")
    samples = list(ENTRIES[name](getattr(torch, dtype)))
    count = min(limit or len(samples), len(samples))
    counts: Counter[str] = Counter()
    for index in (step * len(samples) // count for step in range(count)):
        sample = samples[index]
        modes = {"inference": False}
        if any(x.requires_grad for x in sample.tensors.values()):
            modes["training"] = True
        outcomes = {mode: judge(sample, trains, inductor) for mode, trains in modes.items()}
        faults = {mode: o.fault for mode, o in outcomes.items() if o.fault and not o.inherited}
        for mode, fault in faults.items():
            print(f"FAILED {name} #{index}, {mode}: {sample.description}\n    {fault}", flush=True)
        counts["fused"] += any(outcome.fused for outcome in outcomes.values())
        counts["failed"] += bool(faults)
        counts["inherited"] += any(outcome.inherited for outcome in outcomes.values())
    cells = (f"{counts[key]:4} {key}" for key in ("fused", "failed", "inherited"))
    print(f"{name:34}{count:4} of {len(samples):4} ran", *cells, sep=", ", flush=True)
    return counts["failed"]
