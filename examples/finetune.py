"""Fine-tunes an unmodified language model. Needs transformers and accelerate; downloads 270 MB."""

import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import mylib

NAME = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "A fused op reads its inputs once and keeps what lies between them in registers. " * 16

model = mylib.compile(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32))
tokens = AutoTokenizer.from_pretrained(NAME)(TEXT).input_ids
rows = [{"input_ids": tokens, "labels": tokens}] * 5
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="no",
    )
    Trainer(model, arguments, train_dataset=rows).train()
print(mylib.status(model))
