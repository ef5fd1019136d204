"""`load_gguf` beside llama.cpp itself, and on files that it has quantised."""

import pytest
import torch

import mylib
from tests.integrations.gguf_models import MODELS, random_model, written
from tests.integrations.models import hf

pytestmark = pytest.mark.llama_cpp

LENGTH = 1500


def error(got, want):
    """Of the worst position."""
    return ((got - want).norm(dim=-1) / want.norm(dim=-1)).max()


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_each_architecture_on_a_long_prompt(name, tmp_path):
    """In float32 throughout, since llama.cpp would round the activations for blocks."""
    from benchmarks.llama_cpp_peer import Peer, llama_cpp

    source, tokens = random_model(name), torch.randint(300, (1, LENGTH))
    for path, weight in source.named_parameters():
        if path.endswith("mlp.gate.weight"):
            weight *= 100  # so that no token is near a tie between experts
    file, floats = written(tmp_path, source, "F32"), llama_cpp.GGML_TYPE_F32
    peer = Peer(file, 1, LENGTH, type_k=floats, type_v=floats, flash_attn_type=0)
    theirs, model = peer(tokens, 0, keep=LENGTH), mylib.load_gguf(file)
    assert error(model(tokens).logits, theirs) < 5e-3
    for buffer in model.model.rotary_emb.buffers():
        buffer *= 1.01
    assert error(model(tokens).logits, theirs) > 5e-2


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M"])
@torch.no_grad()
def test_smollm2_has_the_logits_of_transformers_expansion(kind):
    from benchmarks import gguf_models

    file = gguf_models.file("smollm2", kind)
    theirs = hf.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name)
    tokenizer = hf.AutoTokenizer.from_pretrained(file.parent, gguf_file=file.name)
    tokens = tokenizer("The printing press was invented by " * 9, return_tensors="pt").input_ids
    eager, model = theirs(tokens).logits, mylib.load_gguf(file)
    exact = theirs.double()(tokens).logits
    for logits in model(tokens).logits, mylib.compile(model)(tokens).logits:
        assert error(logits, exact) <= 2 * error(eager, exact)
