"""Seconds to the first result, beside Inductor: with no cached graph, and after a restart."""

import argparse
import functools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import mylib
from benchmarks import models, processes, training
from benchmarks.quantised import quantised
from mylib.compile_backend.entry import Backend
from mylib.registry.host import cache
from mylib.tools.models import demo

Figures = dict[str, float]
measure = functools.partial(processes.measure, "benchmarks.first_result")


def timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def first_and_steady(compile: Callable[[], Any], call: Callable[[], Any]) -> Figures:
    first = timed(compile) + timed(call)
    return {"first": first, "steady": statistics.median(timed(call) for _ in range(5))}


def chat(backend: str, weights: str = "float32") -> Figures:
    """48 tokens. Inductor gets the settings with which it needs the fewest graphs."""
    model = transformers.AutoModelForCausalLM.from_pretrained(models.SMOL, dtype=torch.float32)
    model = model if weights == "float32" else quantised(model, weights)
    prompt = torch.arange(100, 132)[None]
    settings = {"attention_mask": torch.ones_like(prompt), "do_sample": False}
    settings |= {"min_new_tokens": 48, "max_new_tokens": 48}

    def compile() -> None:
        if backend == "mylib":
            mylib.compile(model)
        else:
            torch.fx.experimental._config.use_duck_shape = False
            model.generation_config.cache_implementation = "static"
            model.compile(backend=backend, dynamic=True)

    return first_and_steady(compile, lambda: model.generate(prompt, **settings))


def bert(backend: str) -> Figures:
    case = models.CASES["bert"]()
    compile = functools.partial(case.function.compile, backend=backend)
    return first_and_steady(compile, lambda: case.function(*case.args))


def distilbert_training(backend: str) -> Figures:
    name, tokens = "distilbert/distilbert-base-uncased", torch.randint(1000, (8, 128))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).train()
    labels = torch.randint(2, (8,))
    step = training.step(list(model.parameters()), lambda x: model(x, labels=labels).loss, [tokens])
    return first_and_steady(lambda: model.compile(backend=backend), step)


def reranker(backend: str) -> Figures:
    name, tokens = "cross-encoder/ms-marco-MiniLM-L6-v2", torch.randint(1000, (16, 256))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    mask = (torch.arange(256) < torch.randint(20, 150, (16, 1))).long()
    return first_and_steady(lambda: model.compile(backend=backend), lambda: model(tokens, mask))


def llama(layers: str) -> Figures:
    """The time within our backend, without Dynamo's."""
    sizes = {"hidden_size": 256, "intermediate_size": 688, "vocab_size": 1000}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_hidden_layers=int(layers))
    model, backend, seconds = transformers.LlamaForCausalLM(config).eval(), Backend(), []

    def timed_backend(*graph: Any) -> Any:
        start = time.perf_counter()
        compiled = backend(*graph)
        seconds.append(time.perf_counter() - start)
        return compiled

    torch.compile(model, backend=timed_backend)(torch.arange(32)[None])
    return {"first": sum(seconds)}


def new_machine(backend: str) -> Figures:
    model, args = demo.transformer()
    return {"first": timed(lambda: torch.compile(model, backend=backend)(*args))}


BOTH = "inductor", "mylib"
JOBS = {
    "chat": [("chat", backend) for backend in BOTH],
    "chat-int4": [("chat", "mylib", "int4")],
    "bert": [("bert", backend) for backend in BOTH],
    "distilbert-training": [("distilbert_training", backend) for backend in BOTH],
    "reranker": [("reranker", backend) for backend in BOTH],
    "depth": [("llama", "6"), ("llama", "60")],
    "new-machine": [("new_machine", backend) for backend in BOTH],
}


def compare(job: str, primed: Path, restarts: bool) -> None:
    """Each contender starts with no verdict and no graph."""
    for words in JOBS[job]:
        with tempfile.TemporaryDirectory() as folder:
            ours, inductors = Path(folder, "mylib"), Path(folder, "inductor")
            # Inductor keeps its precompiled header in the temporary folder, whatever its cache is.
            environment = {"TMPDIR": folder} if job == "new-machine" else {}
            if job != "new-machine":
                ours.mkdir()
                os.symlink(cache.folder("builds"), ours / "builds")
                shutil.copytree(primed, inductors)
            for state in ("no cache", "restart") if restarts else ("no cache",):
                figures = measure(ours, inductors, *words, **environment)
                print(f"{' '.join(words)}, {state}: {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_result", description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=JOBS, help="run `mylib build` first")
    parser.add_argument("--restart", action="store_true", help="also time a second process")
    arguments = parser.parse_args()
    processes.keep_bytecode()
    with tempfile.TemporaryDirectory() as folder:
        primed = Path(folder, "primed")
        measure(Path(folder, "unused"), primed, "prime")
        for job in arguments.jobs:
            compare(job, primed, arguments.restart)


if __name__ == "__main__":
    processes.run(main, globals())
