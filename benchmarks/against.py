"""Times cases under this checkout and under another, in two processes that take turns."""

import argparse
import itertools
import multiprocessing
import statistics
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

TURN, PAUSE = 0.1, 0.03  # seconds. In the pause, the other process's threads stop spinning.


def serve(root: Path, threads: int | None, pipe: Connection) -> None:
    """Builds the case that is named, or with no name times it, from the checkout at `root`."""
    sys.path.insert(0, str(root))
    for name in [name for name in sys.modules if name.partition(".")[0] == "benchmarks"]:
        del sys.modules[name]
    import torch

    from benchmarks import experts_and_state, models, ops, training

    torch.set_grad_enabled(False)
    torch.set_num_threads(threads or torch.get_num_threads())
    while (name := pipe.recv()) is not None:
        if name:
            torch.compiler.reset()
            torch.manual_seed(0)
            case = (ops.CASES | models.CASES | training.CASES | experts_and_state.CASES)[name]()
            compiled = torch.compile(case.function, backend="mylib", dynamic=False)
            call = case.extras.get("discounted") or case.driver(compiled, case.args)
            call()
        times: list[float] = []
        while sum(times) < TURN:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        pipe.send(statistics.median(times))


def compare(name: str, sides: list[list[Connection]], seconds: float) -> str:
    """A side's processes are timed together."""

    def ask(pipes: list[Connection], message: str) -> float:
        time.sleep(PAUSE)
        for pipe in pipes:
            pipe.send(message)
        return statistics.mean(pipe.recv() for pipe in pipes)

    for pipe in itertools.chain(*sides):  # one after the other, since selection times kernels
        ask([pipe], name)
    rounds: list[list[float]] = []
    deadline = time.monotonic() + seconds
    while len(rounds) < 5 or time.monotonic() < deadline:
        order = 1 if len(rounds) % 2 else -1
        rounds.append([ask(side, "") for side in sides[::order]][::order])
    here, there = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
    low, middle, high = statistics.quantiles(other / own for own, other in rounds)
    return f"{name}: {here:.4g} ms here, {there:.4g} there, {middle:.2f}x ({low:.2f} to {high:.2f})"


def start(root: Path, threads: int | None) -> Connection:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=(root, threads, theirs), daemon=True).start()
    theirs.close()
    return ours


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    parser.add_argument("checkout", type=Path, help="as `git worktree add` makes one")
    parser.add_argument("cases", nargs="+", metavar="CASE", help="those that both have")
    parser.add_argument("--seconds", type=float, default=10.0, help="how long to time each case")
    parser.add_argument("--threads", type=int, help="for each process")
    parser.add_argument("--copies", type=int, default=1, help="processes that share the cores")
    arguments = parser.parse_args()
    if not (arguments.checkout / "benchmarks").is_dir():
        parser.error(f"{arguments.checkout} is not a checkout of mylib")
    roots = Path(__file__).parents[1], arguments.checkout.resolve()
    sides = [[start(root, arguments.threads) for _ in range(arguments.copies)] for root in roots]
    for name in arguments.cases:
        print(compare(name, sides, arguments.seconds), flush=True)
    for pipe in itertools.chain(*sides):
        pipe.send(None)


if __name__ == "__main__":
    main()
