"""What `mylib.activations="int8"` costs SmolLM2 in perplexity, on Python's language reference."""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.models import SMOL
from benchmarks.quantised import quantised
from mylib.compile_backend.recorder import Recorder

PIECES, LENGTH = 8, 512


@torch.no_grad()
def main() -> None:
    text = "\n".join(topics[name] for name in sorted(topics))[:40_000]
    tokens = AutoTokenizer.from_pretrained(SMOL)(text, return_tensors="pt").input_ids
    pieces = tokens[0, : PIECES * LENGTH].view(PIECES, 1, LENGTH)
    for weights in ("int8", "int4"):
        model = quantised(AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), weights)
        choices = []
        for activations in ("float", "int8"):
            options = {"mylib.select": "rules", "mylib.activations": activations}
            compiled = torch.compile(model, backend=Recorder(), options=options)
            losses, chosen = [], []
            for piece in pieces:
                logits = compiled(piece, use_cache=False).logits[0, :-1]
                losses.append(F.cross_entropy(logits, piece[0, 1:]))
                chosen.append(logits.argmax(-1))
            choices.append(torch.cat(chosen))
            agreement = (choices[0] == choices[-1]).double().mean()
            print(
                f"{weights} weights, {activations} activations: perplexity "
                f"{torch.stack(losses).mean().exp():.3f}, the same top token {agreement:.1%}"
            )


main()
