"""Chats with the model in a GGUF file, and streams its replies. Needs the extra `gguf`."""

import argparse
import sys
from pathlib import Path

from transformers import PreTrainedTokenizerFast, TextStreamer

import mylib


class Streamer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        """A model's text must not steer the terminal."""
        shown = "".join(c for c in text if c.isprintable() or c in "\n\t")
        super().on_finalized_text(shown, stream_end)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path)
parser.add_argument("--tokens", type=int, default=512, help="the most in one reply")
arguments = parser.parse_args()

model = mylib.load_gguf(arguments.file)
tokenizer = PreTrainedTokenizerFast.from_pretrained(
    arguments.file.parent, gguf_file=arguments.file.name
)
mylib.compile(model, options={"mylib.activations": "int8"})  # as llama.cpp rounds them
streamer = Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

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
