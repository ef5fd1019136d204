"""Greedy generation from SmolLM2 with int8 weights, with tokens per second. Needs `bench`."""

import time

import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModelForCausalLM, AutoTokenizer

import mylib

NAME, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 64

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
quantize_(model, Int8WeightOnlyConfig())
inputs = tokenizer("A compiler is a program that", return_tensors="pt")


def generate(label: str) -> torch.Tensor:
    length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    start = time.perf_counter()
    tokens = model.generate(**inputs, **length, do_sample=False)
    print(f"{label}: {NEW_TOKENS / (time.perf_counter() - start):.1f} tokens per second")
    return tokens


expected = generate("eager")
mylib.compile(model)
generate("mylib, with compiling")
assert torch.equal(generate("mylib"), expected)
print(tokenizer.decode(expected[0], skip_special_tokens=True))
