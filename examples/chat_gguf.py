"""Chats with the model in a GGUF file, and streams its replies. Needs the extra `gguf`."""

import argparse
import sys
from pathlib import Path

from transformers import AutoTokenizer, TextStreamer

import mylib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path)
parser.add_argument("--tokens", type=int, default=512, help="the most in one reply")
arguments = parser.parse_args()

model = mylib.load_gguf(arguments.file)
tokenizer = AutoTokenizer.from_pretrained(arguments.file.parent, gguf_file=arguments.file.name)
mylib.compile(model, options={"mylib.activations": "int8"})  # as llama.cpp rounds them
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

print("Type a message, or Ctrl-D to end. The first reply compiles the model.", file=sys.stderr)
messages = []
for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(**inputs, max_new_tokens=arguments.tokens, streamer=streamer)
    reply = tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    messages.append({"role": "assistant", "content": reply})
