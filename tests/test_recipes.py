"""The blocks of docs/recipes.md, on small models."""

import copy
import os
import re
from pathlib import Path

import pytest
import torch
from torch import nn, randn

import mylib
from tests.helpers import kernels_that_run
from tests.integrations.models import hf, llama, prompt, saved_bert
from tests.integrations.test_training import SETTINGS, padded, rows

PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text()


def section(title):
    return PAGE.partition(f"\n## {title}")[2].partition("\n## ")[0]


def blocks(title):
    return re.findall(r"```python\n(.*?)```", section(title), re.DOTALL)


def follow(title, **names):
    """Gives the block's variables, and the ops that were fused."""
    (block,) = blocks(title)
    model = names.get("model", names.get("pipeline"))
    exec(block, names := names | {"mylib": mylib})
    status = mylib.status(model)
    if "At most" in section(title):
        assert len(status.graphs) <= most_graphs(title)
    return names, {name.removeprefix("mylib::") for name in status.counts()}


def most_graphs(title):
    return int(re.search(r"At most (\d) graphs", section(title))[1])


@pytest.mark.slow
def test_embeddings(no_codegen, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer(saved_bert(hf.BertModel, tmp_path), device="cpu")
    sentences = ["a b " * n for n in (*range(20, 84), *[9] * 32, 3)]
    expected = model.encode(sentences)
    names, fused = follow("Embeddings", model=model, sentences=sentences)
    torch.testing.assert_close(names["embeddings"], expected)
    assert {"attention", "linear"} <= fused


@pytest.mark.slow
def test_chat(verdict_folder):
    """Through Inductor, with enough layers to share code."""
    model, prompts = llama(num_hidden_layers=4), [prompt(1, 9), prompt(1, 21), prompt(2, 11, 3)]
    expected = [model.generate(**inputs, max_new_tokens=8) for inputs in prompts]
    names, fused = follow("Chat", model=model, prompts=prompts)
    assert all(map(torch.equal, names["replies"], expected)) and "attention" in fused
    assert {graph.parts for graph in mylib.status(model).graphs} == {6}


@pytest.mark.slow
def test_trainer(verdict_folder, tmp_path):
    """Through Inductor, with enough layers to share code."""
    model = llama(num_hidden_layers=4)
    arguments = hf.TrainingArguments(tmp_path, **SETTINGS, gradient_checkpointing=True)
    first, twin = copy.deepcopy(model), copy.deepcopy(model)
    hf.Trainer(twin, arguments, padded, rows()).train()
    _, fused = follow(
        "Fine-tuning", model=model, arguments=arguments, collator=padded, dataset=rows()
    )
    start, ours, eager = (
        nn.utils.parameters_to_vector(x.parameters()) for x in (first, model, twin)
    )
    assert (ours - eager).norm() < 1e-3 * (eager - start).norm()
    assert {"attention_backward", "linear_cross_entropy"} <= fused
    assert mylib.status(model).graphs[0].parts > 3


@pytest.mark.slow
def test_diffusion(no_codegen):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"block_out_channels": (16,), "norm_num_groups": 4, "layers_per_block": 1}
    kinds = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(8, **sizes, **kinds).eval()
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())
    torch.manual_seed(1)
    expected = pipeline(num_inference_steps=2, output_type="np").images
    torch.manual_seed(1)
    names, fused = follow("Diffusion", pipeline=pipeline)
    torch.testing.assert_close(names["images"], expected, atol=1e-3, rtol=0)
    assert "conv" in fused


def test_the_page_quotes_accelerates_error(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))  # it sets variables
    with pytest.raises(ValueError, match="DynamoBackend") as problem:
        hf.Trainer(
            llama(), hf.TrainingArguments(tmp_path, **SETTINGS, torch_compile_backend="mylib")
        )
    assert f"`{problem.value}`" in PAGE


@pytest.mark.slow
def test_images(no_codegen):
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


def test_several_processes(no_codegen, tmp_path):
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
    assert ("mylib::linear" in ran, len(mylib.status(model).graphs)) == (True, 1)
