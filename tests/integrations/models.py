"""Real architectures at small sizes, with random weights."""

import pytest
import torch

hf = pytest.importorskip("transformers")

SIZES = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 96}
SIZES |= {"num_attention_heads": 4, "vocab_size": 300, "pad_token_id": 0}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]


def llama(**sizes):
    config = hf.LlamaConfig(**SIZES | sizes, num_key_value_heads=2, eos_token_id=None)
    return hf.LlamaForCausalLM(config).eval()


def tokenizer():
    return hf.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)})


def saved_bert(kind, folder, **settings):
    kind(hf.BertConfig(**SIZES, **settings)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def prompt(count, length, padding=0):
    mask = torch.ones(count, length, dtype=torch.long)
    mask[0, :padding] = 0
    return {"input_ids": torch.randint(1, 300, mask.shape) * mask, "attention_mask": mask}
