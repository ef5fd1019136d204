"""Fine-tunes an unmodified language model. Needs transformers, and downloads 270 MB."""

import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mylib

NAME = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "A fused op reads its inputs once and keeps what lies between them in registers. " * 16

model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train()
tokens = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)


def loss_of(tokens: torch.Tensor) -> torch.Tensor:
    """Returns the loss alone. The model's own output has the logits, which would then exist."""
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


print(mylib.explain(loss_of, tokens).counts())
compiled = torch.compile(loss_of, backend="mylib")
for step in range(5):
    start = time.perf_counter()
    loss = compiled(tokens)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.4f} in {time.perf_counter() - start:.2f} s")
