"""Times cases under this checkout and under another, in two processes that take turns."""

import argparse
import multiprocessing
import statistics
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

TURN, PAUSE = 0.1, 0.03  # seconds. In the pause, the other process's threads stop spinning.


def serve(root: Path, pipe: Connection) -> None:
    """Builds the case that is named, or with no name times it, from the checkout at `root`."""
    sys.path.insert(0, str(root))
    for name in [name for name in sys.modules if name.partition(".")[0] == "benchmarks"]:
        del sys.modules[name]
    import torch

    from benchmarks import experts_and_state, models, ops, training

    torch.set_grad_enabled(False)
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


def compare(name: str, pipes: list[Connection], seconds: float) -> str:
    def ask(pipe: Connection, message: str) -> float:
        time.sleep(PAUSE)
        pipe.send(message)
        return pipe.recv()

    for pipe in pipes:  # one after the other, since selection times kernels
        ask(pipe, name)
    rounds: list[list[float]] = []
    deadline = time.monotonic() + seconds
    while len(rounds) < 5 or time.monotonic() < deadline:
        order = 1 if len(rounds) % 2 else -1
        rounds.append([ask(pipe, "") for pipe in pipes[::order]][::order])
    here, there = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
    low, middle, high = statistics.quantiles(other / own for own, other in rounds)
    return f"{name}: {here:.4g} ms here, {there:.4g} there, {middle:.2f}x ({low:.2f} to {high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    parser.add_argument("checkout", type=Path, help="as `git worktree add` makes one")
    parser.add_argument("cases", nargs="+", metavar="CASE", help="those that both have")
    parser.add_argument("--seconds", type=float, default=10.0, help="how long to time each case")
    arguments = parser.parse_args()
    if not (arguments.checkout / "benchmarks").is_dir():
        parser.error(f"{arguments.checkout} is not a checkout of mylib")
    context, pipes = multiprocessing.get_context("spawn"), []
    for root in (Path(__file__).parents[1], arguments.checkout.resolve()):
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(root, theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    for name in arguments.cases:
        print(compare(name, pipes, arguments.seconds), flush=True)
    for pipe in pipes:
        pipe.send(None)


if __name__ == "__main__":
    main()
