"""What a GGUF file costs in memory, and its perplexity beside llama.cpp's."""

import argparse
import re
import tempfile
import time
from pathlib import Path

import torch

import mylib
from benchmarks import gguf_models, processes
from benchmarks.perplexity import pieces, scored, with_activations
from benchmarks.results import merge_row
from mylib.registry.host import cache


def reply(file: str) -> dict[str, float]:
    start, prompt = time.perf_counter(), torch.arange(100, 116)[None]
    model = mylib.compile(mylib.load_gguf(file))
    model.generate(prompt, min_new_tokens=16, max_new_tokens=16)
    status = Path("/proc/self/status").read_text()
    sizes = {name: int(kb) * 1024 for name, kb in re.findall(r"Vm(RSS|HWM):\s*(\d+)", status)}
    return {"after": sizes["RSS"], "peak": sizes["HWM"], "seconds": time.perf_counter() - start}


def memory(kind: str) -> dict[str, float]:
    """Resident, after loading, compiling and one reply. Each run has no cached graph."""
    files = [gguf_models.file(name, kind) for name in ("tiny", "billion")]
    runs = []
    for file in files:
        with tempfile.TemporaryDirectory() as folder:
            caches = cache.configured(), Path(folder)
            runs.append(processes.measure("benchmarks.gguf_costs", *caches, "reply", str(file)))
    size, (tiny, large) = files[1].stat().st_size, runs
    growth = {name: (large[name] - tiny[name]) / size for name in ("after", "peak")}
    return growth | {"file_mb": size / 1e6, "seconds": large["seconds"]}


@torch.no_grad()
def perplexity(kind: str) -> dict[str, float]:
    from benchmarks.llama_cpp_peer import Peer

    file, texts = gguf_models.file("smollm2", kind), pieces()
    model, peer = mylib.load_gguf(file), Peer(file, 1, texts.shape[-1])

    def theirs(tokens: torch.Tensor) -> torch.Tensor:
        peer.forget_from(0)
        return peer(tokens, 0, keep=tokens.shape[1])

    contenders = {name: with_activations(model, name) for name in ("float", "int8")}
    return {who: scored(run, texts)[0] for who, run in (contenders | {"peer": theirs}).items()}


def main() -> None:
    measures = {"memory": memory, "perplexity": perplexity}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gguf_costs", description=__doc__)
    parser.add_argument("measure", choices=list(measures))
    parser.add_argument("--kinds", nargs="+", choices=gguf_models.KINDS, default=gguf_models.KINDS)
    parser.add_argument("--json", type=Path, help="the file to merge the rows into")
    arguments = parser.parse_args()
    for kind in arguments.kinds:
        row = measures[arguments.measure](kind)
        print(kind, {name: round(value, 3) for name, value in row.items()}, flush=True)
        if arguments.json:
            merge_row(arguments.json, f"{arguments.measure} {kind}", row)


if __name__ == "__main__":
    processes.run(main, {"reply": reply})
