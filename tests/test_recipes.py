"""The blocks of docs/recipes.md, on models of one layer."""

import copy
import os
import re
from pathlib import Path

import pytest
import torch
from torch import nn, randn

from mylib.compile_backend import torch_private
from mylib.compile_backend.entry import Backend
from mylib.compile_backend.select import timing
from tests.helpers import kernels_that_run

hf = pytest.importorskip("transformers")

PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text()
SIZES = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 96}
SIZES |= {"num_attention_heads": 4, "vocab_size": 300, "pad_token_id": 0}


def section(title):
    return PAGE.partition(f"\n## {title}")[2].partition("\n## ")[0]


def blocks(title):
    return re.findall(r"```python\n(.*?)```", section(title), re.DOTALL)


def follow(title, **names):
    """Gives the block's variables, and the ops that ran."""
    (block,) = blocks(title)
    with kernels_that_run() as ran:
        exec(block, names)
    return names, {name.removeprefix("mylib::") for name in ran}


def most_graphs(title):
    return int(re.search(r"At most (\d) graphs", section(title))[1])


@pytest.fixture
def graphs(monkeypatch, verdict_folder):
    """Those that reach the backend. It generates no code, and our kernels win every race."""
    seen, compile = [], Backend.compile

    def quickly(self, compilation, module, inputs, config):
        with torch_private.uncached():
            done = compile(self, compilation, module, inputs, config, torch_private.lower_to_python)
        seen.append(config)  # not before: Dynamo may start a graph again, to make a float constant
        return done

    monkeypatch.setattr(Backend, "compile", quickly)
    monkeypatch.setattr(timing, "race", lambda *_: [1, 2])
    with torch.fx.experimental._config.patch(use_duck_shape=True):  # which a recipe changes
        yield seen


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, num_key_value_heads=2, eos_token_id=None))


def prompts():
    def batch(count, length, padding=0):
        mask = torch.ones(count, length, dtype=torch.long)
        mask[0, :padding] = 0
        return {"input_ids": torch.randint(1, 300, mask.shape) * mask, "attention_mask": mask}

    singles = [batch(1, length) for length in (9, 21, 16, 64, 4)]
    return [*singles, batch(2, 11, 3), batch(3, 17, 5), batch(2, 13)]


def test_embeddings(graphs, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    hf.BertModel(hf.BertConfig(**SIZES)).save_pretrained(tmp_path)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    hf.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    model = library.SentenceTransformer(str(tmp_path), device="cpu")
    sentences = ["a b " * n for n in (*range(20, 84), *[9] * 32, 3)]
    expected = model.encode(sentences)
    names, ran = follow("Embeddings", model=model, sentences=sentences)
    torch.testing.assert_close(names["embeddings"], expected)
    assert {"attention", "linear"} <= ran
    assert len(graphs) <= most_graphs("Embeddings")


@pytest.mark.parametrize("where", ["the CPU", "CUDA"])
def test_chat(graphs, where, monkeypatch):
    monkeypatch.setattr(hf.CompileConfig, "_compile_all_devices", True)
    model, given = llama().eval(), prompts()
    expected = [model.generate(**inputs, max_new_tokens=8) for inputs in given]
    names, ran = follow(f"Chat on {where}", model=model, prompts=given)
    assert all(map(torch.equal, names["replies"], expected))
    assert {"attention", "gated_linear"} <= ran
    if where == "CUDA":
        assert [config["triton.cudagraphs"] for config in graphs] == [True] * 3
    else:
        assert len(graphs) <= most_graphs("Chat on the CPU")


def training_arguments(folder, **others):
    pytest.importorskip("accelerate")
    step = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "optim": "sgd"}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    return hf.TrainingArguments(
        str(folder), num_train_epochs=1, learning_rate=0.5, **step, **quiet, **others
    )


def padded(rows):
    tokens = nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels = tokens.masked_fill(tokens == 0, -100)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_trainer(graphs, lora, tmp_path):
    model, arguments = llama(), training_arguments(tmp_path)
    if lora:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    dataset = [{"input_ids": torch.randint(1, 300, (n,))} for n in (9, 40, 23, 70, 5, 31, 18, 55)]
    first, twin = copy.deepcopy(model), copy.deepcopy(model)
    hf.Trainer(twin, arguments, padded, dataset).train()
    given = {"arguments": arguments, "collator": padded, "dataset": dataset}
    _, ran = follow("Fine-tuning", model=model, **given)
    start, ours, eager = (
        nn.utils.parameters_to_vector(x.parameters()) for x in (first, model, twin)
    )
    assert (ours - eager).norm() < 1e-3 * (eager - start).norm()
    assert {"attention_backward", "linear_cross_entropy"} <= ran
    assert len(graphs) <= most_graphs("Fine-tuning")


def test_the_page_quotes_accelerates_error(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))  # it sets variables
    with pytest.raises(ValueError, match="DynamoBackend") as problem:
        hf.Trainer(llama(), training_arguments(tmp_path, torch_compile_backend="mylib"))
    assert f"`{problem.value}`" in PAGE


def test_images(graphs):
    timm = pytest.importorskip("timm")
    model = timm.create_model(
        "convnext_atto", depths=(1, 0, 0, 0), dims=(32,) * 4, num_classes=5
    ).eval()
    batches = [randn(count, 3, 32, 32) for count in (4, 4, 3, 2, 1)]
    with torch.no_grad():
        expected = list(map(model, batches))
    names, ran = follow("Images", model=model, batches=batches)
    torch.testing.assert_close(names["logits"], expected)
    assert "conv" in ran
    assert len(graphs) <= most_graphs("Images")


def test_several_processes(graphs, tmp_path):
    model, x = nn.Sequential(nn.Linear(256, 512), nn.GELU()), randn(40, 256)
    twin = copy.deepcopy(model)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = follow("Several processes", model=model)[0]["model"]
        with kernels_that_run() as ran:
            wrapped(x).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    twin(x).sum().backward()
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad, rtol=1e-4, atol=1e-4)
    assert ("mylib::linear" in ran, len(graphs)) == (True, 1)
