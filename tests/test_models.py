"""Unmodified transformers models, in small random configurations."""

import pytest
import torch
import transformers as hf
from helpers import ALWAYS, kernels_that_run

from mylib.compile_backend.recorder import Recorder

SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "intermediate_size": 96,
    "vocab_size": 99,
}
GROUPED = SIZES | {"num_key_value_heads": 2, "pad_token_id": 0}
# name: (configuration, sites of some ops)
MODELS = {
    "bert": (lambda: hf.BertConfig(**SIZES), {"qkv_linear": 2}),
    "gpt2": (lambda: hf.GPT2Config(n_layer=2, n_embd=64, n_head=4, vocab_size=99), {"linear": 8}),
    "llama": (lambda: hf.LlamaConfig(**GROUPED), {"gated_linear": 2, "rope": 4}),
    "gemma2": (lambda: hf.Gemma2Config(**GROUPED, head_dim=16), {"gated_linear": 2, "rope": 4}),
}


def padded_batch(padding):
    mask = torch.ones(2, 12, dtype=torch.long)
    mask[0, padding] = 0
    return {"input_ids": torch.randint(3, 99, (2, 12)) * mask, "attention_mask": mask}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("attention", [None, "eager"])
@torch.no_grad()
def test_model(name, attention):
    config, sites = MODELS[name]
    model = hf.AutoModel.from_config(config(), attn_implementation=attention).eval()
    inputs, recorder = padded_batch(slice(7, None)), Recorder()
    got = torch.compile(model, backend=recorder, options=ALWAYS)(**inputs)
    real = inputs["attention_mask"].bool()
    torch.testing.assert_close(got[0][real], model.double()(**inputs)[0][real].float())
    expected = {f"mylib::{op}": count for op, count in (sites | {"attention": 2}).items()}
    assert expected.items() <= recorder.report().counts().items(), recorder.report()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@torch.no_grad()
def test_generate_gives_eagers_tokens(cache):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**GROUPED, initializer_range=0.2)).eval()
    inputs = padded_batch(slice(5)) | {
        "max_new_tokens": 8,
        "min_new_tokens": 8,
        "cache_implementation": cache,
    }
    expected = model.generate(**inputs, do_sample=False)
    model.forward = torch.compile(model.forward, backend="mylib", options=ALWAYS)
    model.generate(**inputs, do_sample=False)
    with kernels_that_run() as ran:
        assert torch.equal(model.generate(**inputs, do_sample=False), expected)
    assert ran.count("mylib::attention") == 2 * 8
