"""Runs cases of the suite, and merges their rows into a JSON file."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import ceilings, experts_and_state, models, ops, training
from benchmarks.memory import peak_bytes
from benchmarks.peers import PEERS
from benchmarks.results import merge_row
from mylib.tools.bench.race import race

GROUPS = {
    "ops": ops.CASES,
    "models": models.CASES,
    "families": models.FAMILIES,
    "training": training.CASES,
    "experts-and-state": experts_and_state.CASES,
}
CASES = {name: case for cases in GROUPS.values() for name, case in cases.items()}


def _without_result(call: Callable[[], Any]) -> Callable[[], None]:
    def run() -> None:
        call()

    return run


def run(name: str, peers: list[str], seconds: float) -> dict[str, Any]:
    torch.compiler.reset()
    torch.manual_seed(0)
    case = CASES[name]()
    functions = {
        "eager": case.function,
        "inductor": torch.compile(case.function, dynamic=False),
        "mylib": torch.compile(case.function, backend="mylib", dynamic=False),
    }
    calls = {who: case.driver(f, case.args) for who, f in functions.items()} | case.extras
    for peer in peers:
        try:
            if peer == "zentorch":
                for call in calls.values():
                    call()
            call = case.driver(PEERS[peer](case), case.args)
            call()
            calls[peer] = call
        except Exception as problem:
            print(f"{peer} is left out: {' '.join(str(problem).split())[:200]}", file=sys.stderr)
    has_own_threads = calls.keys() & {"onnxruntime", "openvino"}
    measured = dict(calls) if case.trains or case.counts_memory else {}
    if case.is_random:
        calls = {who: _without_result(call) for who, call in calls.items()}
    calls |= ceilings.contenders(with_memory=case.weight_bytes > 0)
    result = race(name, calls, seconds, pause=0.05 if has_own_threads else 0.0)
    limits = ceilings.take_from(result.timings)
    limit_ms = 1e-6 * (case.weight_bytes / limits.get("gbytes", 1) or case.flops / limits["gflops"])
    share = f", {limit_ms / result.timings['mylib'].median_ms:.0%} of the limit" if limit_ms else ""
    rates = ", ".join(f"{rate:.1f} {unit}" for unit, rate in limits.items())
    print(result, f"ceilings: {rates}{share}", sep="\n", flush=True)
    row = result.model_dump() | {"ceilings": limits, "limit_ms": limit_ms}
    if case.is_random:
        print("no error was measured, since each contender draws its own masks")
        for timing in row["timings"].values():
            timing["error"] = None
    if measured:
        row["peak_mb"] = {who: round(peak_bytes(call) / 1e6) for who, call in measured.items()}
        print(f"peak MB beyond inputs and gradients: {row['peak_mb']}", flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "cases",
        nargs="+",
        choices=[*GROUPS, *CASES],
        metavar="CASE",
        help=", ".join([*GROUPS, *CASES]),
    )
    parser.add_argument(
        "--peers", nargs="*", choices=list(PEERS), help="with no names: all of them"
    )
    parser.add_argument("--seconds", type=float, default=10.0, help="how long to time each case")
    parser.add_argument("--json", type=Path, help="the file to merge the rows into")
    arguments = parser.parse_args()
    peers = [] if arguments.peers is None else [p for p in PEERS if p in (arguments.peers or PEERS)]
    for name in (name for word in arguments.cases for name in GROUPS.get(word, [word])):
        with torch.no_grad():
            row = run(name, peers, arguments.seconds)
        if arguments.json:
            merge_row(arguments.json, name, row)


main()
