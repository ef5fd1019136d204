"""Greedy generation for a padded batch, with tokens per second. Needs the extra `bench`."""

import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 48

tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
prompts = ["The capital of France is", "A compiler is a program that turns source code into"]
inputs = tokenizer(prompts, return_tensors="pt", padding=True)


def generate(label: str, cache: str) -> torch.Tensor:
    length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    for _ in range(2):  # the first round compiles
        start = time.perf_counter()
        tokens = model.generate(**inputs, **length, do_sample=False, cache_implementation=cache)
    rate = len(prompts) * NEW_TOKENS / (time.perf_counter() - start)
    print(f"{label}, {cache} cache: {rate:.1f} tokens per second", flush=True)
    return tokens


expected = {cache: generate("eager", cache) for cache in ("static", "dynamic")}
# `generate` calls the model itself, so torch.compile(model).generate would compile nothing.
model.forward = torch.compile(model.forward, backend="mylib")
for cache, tokens in expected.items():
    assert torch.equal(generate("mylib", cache), tokens)
print(*tokenizer.batch_decode(tokens, skip_special_tokens=True), sep="\n---\n")
