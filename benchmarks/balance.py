"""How evenly the kernels' tasks would fill many cores. It is simulated, from each task's time."""

import argparse
import ctypes
import heapq
import os
import re
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

import mylib
from benchmarks import gguf_files, gguf_models, models, training
from benchmarks.quantised import quantised
from benchmarks.results import merge_row
from mylib.registry.cpp.source import source_digest

SCHEDULER = Path(__file__).with_suffix(".h")
REPEATS = 5
RULES, INT8 = {"mylib.select": "rules"}, {"mylib.activations": "int8"}
PROMPT = torch.arange(100, 116)[None]
Call = Callable[[], Any]


class Step(NamedTuple):
    name: str
    threads: int
    tasks: np.ndarray
    """Nanoseconds."""

    def longest_share(self) -> int:
        """As `run_tasks` deals them: a thread runs its own stretch, and then helps the next."""
        count, threads = len(self.tasks), self.threads
        ends = [count * (thread + 1) // threads for thread in range(threads)]
        cursors, longest = [0, *ends[:-1]], 0
        free = [(0, thread, 0) for thread in range(threads)]
        for _ in range(count):
            now, thread, turn = heapq.heappop(free)
            while cursors[owner := (thread + turn) % threads] == ends[owner]:
                turn += 1
            now += int(self.tasks[cursors[owner]])
            cursors[owner] += 1
            longest = max(longest, now)
            heapq.heappush(free, (now, thread, turn))
        return longest


class Log:
    """What balance.h writes to. Kernels that are built from now on use it."""

    def __init__(self) -> None:
        self._words = np.zeros(1 << 26, np.int64)
        os.environ["MYLIB_TASK_LOG"] = str(self._words.ctypes.data)
        # The digest puts the header into the builds' key.
        flags = f"-include {SCHEDULER} -DMYLIB_SCHEDULER={source_digest(SCHEDULER)}"
        os.environ["MYLIB_CXXFLAGS"] = flags

    def record(self, call: Call, threads: int) -> tuple[list[Step], float]:
        """Each task's least time of several calls, and the nanoseconds outside all steps."""
        times: dict[tuple[int, ...], list[np.ndarray]] = defaultdict(list)
        outside = []
        for turn in range(REPEATS):
            self._words[:4] = threads, turn, False, 0
            start = time.perf_counter_ns()
            call()
            outside.append(time.perf_counter_ns() - start)
            seen: Counter[tuple[int, ...]] = Counter()
            for entry in _entries(self._words[4 : 4 + self._words[3]].copy()):
                name, own_threads, whole, count = entry[:4].tolist()
                seen[kind := (name, own_threads, count)] += 1
                times[(*kind, seen[kind])].append(entry[4:])
                outside[-1] -= whole
        self._words[0] = 0
        # Some steps, such as mapping pages, are not in every call.
        usual = {key: np.min(own, 0) for key, own in times.items() if len(own) == REPEATS}
        return [Step(_name(key[0]), key[1], tasks) for key, tasks in usual.items()], min(outside)


def _entries(words: np.ndarray) -> Iterator[np.ndarray]:
    while len(words):
        entry, words = np.split(words, [4 + words[3]])
        yield entry


@cache
def _name(address: int) -> str:
    """The function that made the tasks."""
    body = ctypes.string_at(address).decode().partition("Body = ")[2]
    names = re.findall(r"([A-Za-z_][\w:]*)\(", re.sub(r"<[^()<>]*>", "", body))
    own = (name.removeprefix("mylib::") for name in names)
    return next((name for name in own if name not in ("run_ranges", "lambda")), "run_ranges")


def summary(steps: list[Step], outside: float, threads: int) -> dict[str, Any]:
    work = sum(int(step.tasks.sum()) for step in steps)
    full_work = full_longest = longest = 0
    idle: Counter[str] = Counter()
    for step in steps:
        own, share = int(step.tasks.sum()), step.longest_share()
        longest += share
        idle[f"{step.name}, {len(step.tasks)} tasks"] += share * threads - own
        if step.threads == threads:
            full_work, full_longest = full_work + own, full_longest + share
    return {
        "in_full_steps": full_work / work,
        "longest_share": full_longest * threads / full_work if full_work else None,
        "work_ms": work / 1e6,
        "longest_ms": longest / 1e6,
        "outside_ms": outside / 1e6,
        "most_idle": {name: round(ns / longest / threads, 2) for name, ns in idle.most_common(4)},
    }


def one_call(name: str) -> Call:
    case = (models.CASES | training.CASES)[name]()
    compiled = torch.compile(case.function, backend="mylib", dynamic=False, options=RULES)
    return case.driver(compiled, case.args)


def reply(model: Any, options: dict[str, str] | None = None, **inputs: Any) -> Call:
    mylib.compile(model, options=RULES | (options or {}))
    lengths = {"min_new_tokens": 24, "max_new_tokens": 24}
    return lambda: model.generate(**inputs, **lengths, do_sample=False, num_beams=1)


def chat(weights: str) -> Call:
    dtype = torch.bfloat16 if weights == "bfloat16" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(models.SMOL, dtype=dtype)
    if weights == "Q4_0":
        return from_file(model)
    model = quantised(model, weights) if "int" in weights else model
    return reply(model, INT8 if weights == "int4" else {}, input_ids=PROMPT)


def from_file(model: Any) -> Call:
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        gguf_files.write(model, Path(file.name), gguf_files.as_type("Q4_0"))
        return reply(mylib.load_gguf(file.name), INT8, input_ids=PROMPT)


def billion() -> Call:
    """A quarter of its layers, and of its words."""
    sizes = gguf_models.BILLION | {"num_hidden_layers": 4, "vocab_size": 8000}
    return from_file(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)))


def translation() -> Call:
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    return reply(model, input_ids=torch.arange(100, 124)[None])


def transcription() -> Call:
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    return reply(model, input_features=torch.randn(1, 80, 3000), language="en", task="transcribe")


_CALLS = (
    "minilm-query",
    "bert",
    "reranker",
    "resnet50",
    "mobilenetv3",
    "vocoder",
    "diffusion",
    "vae",
)
CASES: dict[str, Callable[[], Call]] = {
    **{f"smollm2-{x}": partial(chat, x) for x in ("float32", "bfloat16", "int8", "int4", "Q4_0")},
    "billion-Q4_0": billion,
    "t5-small": translation,
    "whisper-tiny": transcription,
    **{name: partial(one_call, name) for name in (*_CALLS, "distilbert-step")},
}


@torch.no_grad()
def run(name: str, log: Log, counts: list[int]) -> dict[str, Any]:
    torch.compiler.reset()
    torch.manual_seed(0)
    call, row = CASES[name](), {}
    call(), call()
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})  # the simulated threads inherit it
    for threads in counts:
        row[str(threads)] = own = summary(*log.record(call, threads), threads)
        share = f"{own['longest_share']:.2f}x" if own["longest_share"] else "none"
        print(
            f"{name}, {threads} threads: {own['in_full_steps']:.0%} of the work gives each a task;"
            f" longest share {share}; ms: {own['work_ms']:.1f} of work in {own['longest_ms']:.2f},"
            f" {own['outside_ms']:.1f} outside. Idle: {own['most_idle']}",
            flush=True,
        )
    os.sched_setaffinity(0, cores)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.balance", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--threads", type=int, nargs="+", default=[8, 32, 64])
    parser.add_argument("--json", type=Path, help="the file to merge the rows into")
    arguments = parser.parse_args()
    for name in set(arguments.cases) - CASES.keys():
        parser.error(f"there is no case {name!r}")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    log = Log()
    for name in arguments.cases or CASES:
        row = run(name, log, arguments.threads)
        if arguments.json:
            merge_row(arguments.json, name, row)


if __name__ == "__main__":
    main()
