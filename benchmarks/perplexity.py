"""What `mylib.activations="int8"` costs SmolLM2 in perplexity, on Python's language reference."""

from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.models import SMOL
from benchmarks.quantised import quantised
from mylib.compile_backend.recorder import Recorder

PIECES, LENGTH = 8, 512


def pieces() -> Tensor:
    text = "\n".join(topics[name] for name in sorted(topics))[:40_000]
    tokens = AutoTokenizer.from_pretrained(SMOL)(text, return_tensors="pt").input_ids
    return tokens[0, : PIECES * LENGTH].view(PIECES, 1, LENGTH)


def with_activations(model: Any, activations: str) -> Callable[[Tensor], Tensor]:
    options = {"mylib.select": "rules", "mylib.activations": activations}
    compiled = torch.compile(model, backend=Recorder(), options=options)
    return lambda tokens: compiled(tokens, use_cache=False).logits


def scored(logits_of: Callable[[Tensor], Tensor], texts: Tensor) -> tuple[float, Tensor]:
    """The perplexity, and the top choice for each token."""
    losses, chosen = [], []
    for piece in texts:
        logits = logits_of(piece)[0, :-1]
        losses.append(F.cross_entropy(logits, piece[0, 1:]))
        chosen.append(logits.argmax(-1))
    return torch.stack(losses).mean().exp().item(), torch.cat(chosen)


@torch.no_grad()
def main() -> None:
    for weights in ("int8", "int4"):
        model = quantised(AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), weights)
        results = {x: scored(with_activations(model, x), pieces()) for x in ("float", "int8")}
        for activations, (perplexity, chosen) in results.items():
            agreement = (chosen == results["float"][1]).double().mean()
            print(
                f"{weights} weights, {activations} activations: perplexity "
                f"{perplexity:.3f}, the same top token {agreement:.1%}"
            )


if __name__ == "__main__":
    main()
