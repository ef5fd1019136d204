"""Everything that needs a GPU: a short run of tests, whole models, single ops, and all the tests.

Run `python -m benchmarks.gpu --json FILE`. Each row is written as it ends, and a second run takes
up what is missing. With `--tiny` it runs in Triton's interpreter, which shows that the command
works and says nothing about speed.
"""

import argparse
import functools
import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import gpu_workers
from benchmarks.gpu_cases import Suite
from benchmarks.gpu_measure import prepare

ROOT = Path(__file__).parents[1]
# pytest's keywords. The first has each op and each format once, and `mylib.compile`.
TESTS = {
    "quick-tests": "test_every_choice or test_the_kernels_at_extreme_scales or test_on_cuda"
    " or test_few_rows_and_many or test_reduce_overhead",
    "tests": "",
}


def run_tests(name: str, tiny: bool, jobs: int, deadline: float) -> dict[str, Any] | None:
    """None if the time ran out."""
    own = ["-n", str(jobs), "--dist", "worksteal", "-k", TESTS[name]]
    own = ["tests/kernels/test_matrix.py", "-k", "test_every_choice and glu"] if tiny else own
    command = [sys.executable, "-m", "pytest", "-q", "-m", "triton", "--tb=short", *own]
    environment = {name: value for name, value in os.environ.items() if name != "MYLIB_INTERPRET"}
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as tests:
        try:
            output = tests.communicate(timeout=gpu_workers.seconds_until(deadline))[0]
        except subprocess.TimeoutExpired:
            return None
        finally:
            gpu_workers.end(tests.pid)
    print(output, flush=True)
    return {"passed": tests.returncode == 0, "summary": output.splitlines()[-1]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "only",
        nargs="*",
        help="quick-tests, models, ops, tests, or cases, which run even if recorded",
    )
    parser.add_argument("--json", type=Path, required=True, help="the file to merge the rows into")
    parser.add_argument("--minutes", type=float, default=math.inf, help="when to stop")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="cases compiled at once")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, in Triton's interpreter")
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * arguments.minutes
    if arguments.tiny:  # for the workers
        os.environ |= {"TRITON_INTERPRET": "1", "MYLIB_INTERPRET": "1"}
    elif not torch.cuda.is_available():
        sys.exit("There is no GPU. With --tiny the command runs in Triton's interpreter.")
    import triton

    file, suite, only = arguments.json, Suite(arguments.tiny), set(arguments.only)
    groups = {"quick-tests": ["quick-tests"], "models": [*suite.models()], "ops": [*suite.ops()]}
    groups["tests"] = ["tests"]
    for word in only.difference(groups, *groups.values()):
        parser.error(f"there is no case {word!r}")
    machine = {
        "device": "interpreter" if arguments.tiny else torch.cuda.get_device_name(),
        "versions": {"torch": torch.__version__, "triton": triton.__version__},
    }
    data = json.loads(file.read_text()) if file.exists() else {"format": 1, "rows": {}} | machine
    if any(data.get(key) != value for key, value in machine.items()):
        sys.exit(f"{file} has the rows of another device or version. Name another file.")
    done = {name for name, row in data["rows"].items() if row.get("passed", True)}
    wanted = [
        name
        for group, names in groups.items()
        for name in names
        if name in only or (name not in done and (not only or group in only))
    ]
    ended: dict[str, bool] = {}

    def record(name: str, row: dict[str, Any]) -> None:
        data["rows"][name], ended[name] = row, row.get("passed", True)
        draft = file.with_name(f"{file.name}.draft")
        draft.write_text(json.dumps(data, indent=1) + "\n")
        draft.replace(file)

    def test(name: str) -> None:
        if name in wanted and (row := run_tests(name, arguments.tiny, arguments.jobs, deadline)):
            record(name, row)

    test("quick-tests")
    cases, work = [x for x in wanted if x not in TESTS], functools.partial(prepare, arguments.tiny)
    gpu_workers.run(work, cases, arguments.jobs, deadline, record)
    test("tests")
    if left := [name for name in wanted if name not in ended]:
        print(f"The time is up. The same command goes on with: {', '.join(left)}")
    failed = [name for name, passed in ended.items() if not passed]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
