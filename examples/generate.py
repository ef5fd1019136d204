"""Greedy generation for a padded batch, with tokens per second. Needs the extra `bench`."""

import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mylib

NAME, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 48

tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
prompts = ["The capital of France is", "A compiler is a program that turns source code into"]
inputs = tokenizer(prompts, return_tensors="pt", padding=True)


def generate(label: str) -> torch.Tensor:
    length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    for _ in range(2):  # the first round compiles
        start = time.perf_counter()
        tokens = model.generate(**inputs, **length, do_sample=False)
    rate = len(prompts) * NEW_TOKENS / (time.perf_counter() - start)
    print(f"{label}: {rate:.1f} tokens per second", flush=True)
    return tokens


expected = generate("eager")
mylib.compile(model)
assert torch.equal(generate("mylib"), expected)
print(mylib.status(model))
print(*tokenizer.batch_decode(expected, skip_special_tokens=True), sep="\n---\n")
