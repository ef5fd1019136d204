"""Unmodified transformers models, in small random configurations."""

import copy

import pytest
import torch
import transformers as hf

from benchmarks.architectures import GENERATORS
from benchmarks.memory import peak_bytes
from mylib.compile_backend.recorder import Recorder
from tests.helpers import ALWAYS, kernels_that_run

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


@pytest.mark.parametrize("cache", [pytest.param("dynamic", marks=pytest.mark.slow), "static"])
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


OWN_OPS = {"mamba2": {"state_space"}, "qwen3_next": {"experts", "gated_delta"}}


@pytest.mark.parametrize(
    "name", [x if x in OWN_OPS else pytest.param(x, marks=pytest.mark.slow) for x in GENERATORS]
)
@torch.no_grad()
def test_experts_and_state_generate_eagers_tokens(name):
    model, inputs = GENERATORS[name]()
    how = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False, "use_cache": True}
    how |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.eval().generate(inputs["input_ids"], **how)
    recorder, ops = Recorder(), OWN_OPS.get(name, {"experts"})
    model.forward = torch.compile(model.forward, backend=recorder, options=ALWAYS, dynamic=False)
    got = model.generate(inputs["input_ids"], **how)
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(got.logits, expected.logits)
    assert all(recorder.report().counts()[f"mylib::{op}"] >= 2 for op in ops)  # prompt and step


@pytest.fixture(autouse=True)
def checkpoints_compile():
    """With the package `kernels` installed, transformers' layers set a variable on the way."""
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        yield


def small_llama(checkpointed):
    sizes = GROUPED | {"vocab_size": 2048, "tie_word_embeddings": True, "use_cache": False}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes)).train()
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def loss_of(model, autocast):
    def loss(tokens):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return model(input_ids=tokens, labels=tokens).loss

    return loss


def loss_curve(model, loss, batches):
    # At higher rates the run is chaotic: eager's own curves for two dtypes part ways.
    optimizer, curve = torch.optim.AdamW(model.parameters(), 5e-4), []
    for step in range(50):
        optimizer.zero_grad()
        curve.append(loss(batches[step % len(batches)]))
        curve[-1].backward()
        optimizer.step()
    return torch.stack(curve).detach()


@pytest.mark.parametrize(
    ("autocast", "checkpointed"),
    [(False, False)]
    + [
        pytest.param(*x, marks=pytest.mark.slow)
        for x in ((False, True), (True, False), (True, True))
    ],
)
def test_training_follows_eagers_loss_curve(autocast, checkpointed):
    """With every kernel forced. One of the four runs goes through Inductor's code generation."""
    model, batches = small_llama(checkpointed), torch.randint(3, 2048, (4, 2, 24))
    twin = copy.deepcopy(model)
    backend = "mylib" if autocast and checkpointed else Recorder()
    loss = torch.compile(loss_of(model, autocast), backend=backend, options=ALWAYS, fullgraph=True)
    got, expected = (
        loss_curve(model, loss, batches),
        loss_curve(twin, loss_of(twin, autocast), batches),
    )
    assert expected[-1] < expected[0] - 1.5
    torch.testing.assert_close(got, expected, rtol=2e-3 if autocast else 1e-4, atol=0)
    with kernels_that_run() as ran:
        loss(batches[0]).backward()
    for op in ("attention", "linear_cross_entropy", "gated_linear", "rope"):
        assert f"mylib::{op}_backward" in ran
    assert ran.count("mylib::attention") == (4 if checkpointed else 2)


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
def test_training_takes_no_more_memory_than_inductor(checkpointed):
    model, tokens = small_llama(checkpointed), torch.randint(3, 2048, (4, 128))
    peaks = {}
    for backend, options in (("inductor", None), ("mylib", {"mylib.select": "rules"})):
        loss = torch.compile(loss_of(model, False), backend=backend, options=options)

        def step(loss=loss):
            return torch.autograd.grad(loss(tokens), list(model.parameters()))

        step()
        peaks[backend] = peak_bytes(step)
    assert 0 < peaks["mylib"] <= peaks["inductor"]
