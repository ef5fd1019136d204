"""Tokens a second of quantised language models, beside llama.cpp."""

import argparse
import copy
import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

from benchmarks import ceilings
from benchmarks.gguf_models import BILLION
from benchmarks.models import SMOL
from benchmarks.quantised import quantised
from benchmarks.results import merge_row
from mylib.tools.bench.race import race
from mylib.tools.models import workloads

STEPS = 8
ALLOWING = ", int8 activations"


def peer_of(weights: str) -> str:
    """llama.cpp's type of about as many bytes."""
    kinds = {"float32": "F32", "int8": "Q8_0", "int4-bytes": "Q8_0", "int4": "Q4_0"}
    return kinds[weights.removesuffix(ALLOWING)]


def smollm2() -> Any:
    return workloads.pretrained(SMOL, 1, 1, torch.float32).model


def billion() -> Any:
    return LlamaForCausalLM(LlamaConfig(**BILLION)).eval()


@dataclass(frozen=True)
class Workload:
    """STEPS steps after a prompt, or if `prefill` the prompt alone."""

    weights: tuple[str, ...]
    model: Callable[[], Any] = smollm2
    batch: int = 1
    prompt: int = 64
    cache: int = 128
    prefill: bool = False

    @property
    def tokens(self) -> int:
        return self.batch * (self.prompt if self.prefill else STEPS)


WORKLOADS = {
    "decode": Workload(("float32", "int8", "int4-bytes", "int4", "int4" + ALLOWING)),
    "decode-2048": Workload(("int8",), prompt=2048 - STEPS, cache=2048),
    "decode-batch-8": Workload(("int8", "int4" + ALLOWING), batch=8),
    "decode-1b": Workload(("int8", "int4" + ALLOWING), billion),
    "prefill": Workload(
        ("float32", "int8", "int8" + ALLOWING, "int4", "int4" + ALLOWING),
        prompt=256,
        cache=256,
        prefill=True,
    ),
}


def _logits(model: Any, tokens: Tensor, cache: Any) -> Tensor:
    return model(tokens, past_key_values=cache, logits_to_keep=1).logits


def _compiled(allowing: bool) -> Callable[..., Tensor]:
    """With code of its own, so that it pays for no other contender's guards."""
    function = types.FunctionType(_logits.__code__.replace(), globals())
    options = {"mylib.activations": "int8"} if allowing else None
    return torch.compile(function, backend="mylib", options=options, dynamic=False)


def _bytes_read(model: Any) -> int:
    """Of the products' weights, with their scales."""
    weights = [layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    return sum(
        sum(getattr(w, name).nbytes for name in w.__tensor_flatten__()[0])
        if hasattr(w, "__tensor_flatten__")
        else w.nbytes
        for w in weights
    )


def run(name: str, seconds: float) -> dict[str, Any]:
    from benchmarks.llama_cpp_peer import Peer, peer_for

    torch.compiler.reset()
    torch.manual_seed(0)
    work, plain = WORKLOADS[name], WORKLOADS[name].model()
    tokens = torch.randint(plain.config.vocab_size, (work.batch, work.prompt + STEPS))
    prompt = tokens[:, : work.prompt].contiguous()
    start = 0 if work.prefill else work.prompt
    steps = [prompt] if work.prefill else [x.contiguous() for x in tokens[:, start:].split(1, 1)]
    filled = StaticCache(config=plain.config, max_cache_len=work.cache)
    _logits(plain, prompt, filled)

    def ours(function: Callable[..., Tensor], model: Any) -> Tensor:
        for layer in filled.layers:
            layer.cumulative_length.fill_(start)
        return [function(model, step, filled) for step in steps][-1]

    def theirs(peer: Peer) -> Tensor:
        peer.forget_from(start)
        return [peer(step, start + index) for index, step in enumerate(steps)][-1]

    @functools.cache
    def with_weights(kind: str) -> tuple[Any, Tensor]:
        model = plain if kind == "float32" else quantised(copy.deepcopy(plain), kind)
        return model, ours(_logits, model)

    calls: dict[str, Callable[[], Any]] = {}
    errors, sizes = {}, {}
    for who in work.weights:
        kind = who.removesuffix(ALLOWING)
        (model, eagers), peers = with_weights(kind), peer_of(kind)
        calls[who] = functools.partial(ours, _compiled(who != kind), model)
        errors[who], sizes[who] = _error(calls[who](), eagers), _bytes_read(model)
        if errors[who] > (1e-3 if who == kind else 0.2):
            raise RuntimeError(f"{who}: the logits are {errors[who]:.2g} of their size off eager's")
        if peers not in calls:
            peer = peer_for(plain, peers, work.batch, work.cache)
            peer(prompt, 0)
            calls[peers] = functools.partial(theirs, peer)
            errors[peers] = _error(calls[peers](), eagers)

    result = race(name, calls | ceilings.contenders(with_memory=True), seconds, pause=0.05)
    limits = ceilings.take_from(result.timings)
    rates = {who: 1e3 * work.tokens / timing.median_ms for who, timing in result.timings.items()}
    for who, rate in rates.items():
        print(f"{name}, {who}: {rate:.1f} tokens a second; {errors[who]:.2g} off eager's logits")
    shares = {
        who: len(steps) * size / (1e6 * result.timings[who].median_ms * limits["gbytes"])
        for who, size in sizes.items()
        if not work.prefill
    }
    print(f"ceilings: {limits}; shares of the read ceiling: {shares}", flush=True)
    return {"tokens_a_second": rates, "shares": shares, "errors": errors, "ceilings": limits}


def _error(got: Tensor, want: Tensor) -> float:
    return ((got - want).norm() / want.norm()).item()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tokens", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=20.0, help="how long to time each")
    parser.add_argument("--json", type=Path, help="the file to merge the rows into")
    arguments = parser.parse_args()
    for name in arguments.workloads:
        with torch.no_grad():
            row = run(name, arguments.seconds)
        if arguments.json:
            merge_row(arguments.json, name, row)


if __name__ == "__main__":
    main()
